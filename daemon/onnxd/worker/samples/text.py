"""Text samples, through the model's own tokenizer."""

from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import StageError
from onnxd.worker.errors import explained
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import ASSETS, Context, model_config
from onnxd.worker.samples.text_files import read_rows
from onnxd.worker.values import Values

SUFFIXES = (".txt", ".tsv", ".csv", ".jsonl")
_MAX_TOKENS = 512
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.spm", "*.tiktoken")


def _tokenizer(context: Context) -> Any:
    hint = "Drop a folder with the model and the files that tokenizer.save_pretrained() writes."
    if not any(any(ASSETS.glob(pattern)) for pattern in _VOCABULARIES):
        raise StageError("samples", f"{context.name} holds text, but there is no tokenizer.", hint)
    with explained("samples", "The tokenizer does not load", hint):
        import transformers

        if any(ASSETS.glob("*config.json")):
            tokenizer = transformers.AutoTokenizer.from_pretrained(ASSETS, trust_remote_code=False)
        else:
            file = str(ASSETS / "tokenizer.json")
            tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
    tokenizer.padding_side = "right"
    return tokenizer


def read_text(files: list[Path], context: Context) -> Samples:
    rows = [row for file in files for row in read_rows(file)]
    if not rows:
        raise StageError("samples", f"{context.name} holds no text.", "Add text, or remove it.")
    unlabelled = sum(row.label is None for row in rows)
    if 0 < unlabelled < len(rows) and context.classes:
        context.notes.append(f"The labels were ignored, as {unlabelled} samples have none.")
    labels = None if unlabelled else context.labels([row.label for row in rows])
    identities = [row.texts for row in rows]
    first = context.inputs[0]
    if first.type == "string":  # The graph holds its own tokenizer.
        shape = (-1, 1) if len(first.shape or ()) == 2 else (-1,)
        texts = np.array([row.texts[0] for row in rows], dtype=object).reshape(shape)
        return Samples(identities, lambda picked: {first.name: texts[picked]}, labels)

    tokenizer, config = _tokenizer(context), model_config()
    length = (first.shape or ("?",))[-1]
    limits = (
        tokenizer.model_max_length,
        config.get("max_position_embeddings"),
        config.get("n_positions"),
    )
    limit = length if isinstance(length, int) else min(_MAX_TOKENS, *filter(None, limits))

    def feeds(picked: list[int]) -> Values:
        texts = [rows[i].texts if len(rows[i].texts) > 1 else rows[i].texts[0] for i in picked]
        encoded = tokenizer(
            texts,
            padding="max_length" if isinstance(length, int) else True,
            truncation=True,
            max_length=limit,
            return_attention_mask=True,
            return_tensors="np",
        )
        ids, mask = encoded["input_ids"], encoded["attention_mask"]
        start = np.full_like(ids[:, :1], config.get("decoder_start_token_id") or 0)
        derived = {
            first.name: ids,
            "token_type_ids": np.zeros_like(ids),
            "position_ids": np.maximum(mask.cumsum(1) - 1, 0),
            # An encoder-decoder is taught to repeat its input.
            "decoder_input_ids": np.concatenate([start, ids[:, :-1]], axis=1),
        }
        return derived | dict(encoded)

    return Samples(
        identities,
        feeds,
        labels,
        lengths=[sum(map(len, row.texts)) for row in rows],
        one_at_a_time=len(context.inputs) == 1 and not isinstance(length, int),  # It has no mask.
    )
