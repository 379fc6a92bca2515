"""Text samples, through the model's own tokenizer."""

import math
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import StageError
from onnxd.runtime.text import ids_input, padded
from onnxd.worker.errors import explained
from onnxd.worker.samples import labels, preprocessors, tables
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import (
    ASSETS,
    Context,
    has_tokenizer,
    lone_tokenizer_setting,
    model_config,
)
from onnxd.worker.samples.text_files import Row, read_rows
from onnxd.worker.samples.tokenization import tokenization
from onnxd.worker.values import Values

# Longer samples are cut here, since every candidate runs on them all.
_MAX_SAMPLE_TOKENS = 512
_PAD_TOKENS = ("[PAD]", "<pad>", "<PAD>")


def open_tokenizer() -> Any:
    """As transformers loads it. A lone tokenizer.json keeps its own limit, as in tokenizers."""
    import transformers

    if any(ASSETS.glob("*config.json")):
        return preprocessors.load("AutoTokenizer")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(ASSETS / "tokenizer.json"))
    if truncation := lone_tokenizer_setting("truncation"):
        tokenizer.model_max_length = truncation["max_length"]
    if tokenizer.pad_token is None:
        tokenizer.pad_token = next(
            (token for token in _PAD_TOKENS if token in tokenizer.vocab), None
        )
    return tokenizer


def load_tokenizer(name: str) -> Any:
    hint = "Drop a folder with the model and the files that tokenizer.save_pretrained() writes."
    if not has_tokenizer():
        raise StageError("samples", f"{name} holds text, but there is no tokenizer.", hint)
    with explained("samples", "The tokenizer does not load", hint):
        tokenizer = open_tokenizer()
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    tokenizer.padding_side = "right"
    return tokenizer


def read_text(files: list[Path], context: Context) -> Samples:
    def key(row: Row) -> tuple[bytes, Hashable]:
        is_class = len(row.texts) == 1 and isinstance(row.label, str)
        return row.texts[0].encode(errors="replace"), row.label if is_class else None

    names = [labels.plain(name) for name in labels.class_names(context.label_names)]
    every = (row for file in files for row in read_rows(file, names))
    if not (rows := tables.thinned(every, context.max_rows, key)):
        raise StageError("samples", f"{context.name} holds no text.", "Add text, or remove it.")
    given = labels.read_labels([row.label for row in rows], context)
    identities = [row.texts for row in rows]
    first = context.inputs[0]
    if first.type == "string":  # The graph holds its own tokenizer.
        shape = (-1, 1) if len(first.shape or ()) == 2 else (-1,)
        texts = np.array([row.texts[0] for row in rows], dtype=object).reshape(shape)
        return Samples(identities, lambda picked: {first.name: texts[picked]}, given)

    config, length = model_config(), (first.shape or ("?",))[-1]
    how = tokenization(load_tokenizer(context.name), context.task, first)
    limit = length if isinstance(length, int) else min(_MAX_SAMPLE_TOKENS, how.steps.length)

    def feeds(picked: list[int]) -> Values:
        encoded = [how.encode(rows[index].texts, limit) for index in picked]
        longest = max(len(row_ids) for row_ids, _ in encoded)
        ids, others = padded(encoded, limit if isinstance(length, int) else longest, how.steps)
        known = config.get("vocab_size") or math.inf
        if ids.max(initial=0) >= known:
            raise StageError(
                "samples",
                f"The tokenizer gives the id {ids.max()}, but the model has {known} tokens.",
                "Drop the model's own tokenizer. If you added tokens to it, call "
                "model.resize_token_embeddings(len(tokenizer)) before you train and save.",
            )
        start = np.full_like(ids[:, :1], config.get("decoder_start_token_id") or 0)
        # An encoder-decoder is taught to repeat its input.
        decoder_ids = np.concatenate([start, ids[:, :-1]], axis=1)
        return {
            ids_input([port.name for port in context.inputs]): ids,
            "decoder_input_ids": decoder_ids,
            **others,
        }

    return Samples(
        identities,
        feeds,
        given,
        groups=[row.texts[0] for row in rows] if len(rows[0].texts) > 1 else None,
        items=identities,
        lengths=[sum(map(len, row.texts)) for row in rows],
        one_at_a_time=len(context.inputs) == 1 and not isinstance(length, int),  # It has no mask.
    )
