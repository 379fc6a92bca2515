"""Texts and pairs of texts as inputs, through the model's own tokenizer."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.runtime.methods import READERS, Prepared, TaskModel
from onnxd.runtime.session import CPU

# A processor is fastest while a batch fits its caches; a GPU needs far more to be busy.
_CPU_TOKENS, _GPU_TOKENS = 512, 16_384


@functools.lru_cache(maxsize=16)
def _tokenizer(path: Path, length: int, stride: int) -> Any:
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_padding()
    strategy = "only_second" if stride else "longest_first"
    tokenizer.enable_truncation(length, stride=stride, strategy=strategy)
    return tokenizer


def encode(model: TaskModel, items: Any, stride: int = 0) -> list[Any]:
    """With a `stride`, what a pair's second text has too much of goes into further windows."""
    tokenizer = _tokenizer(model.root / "portable/tokenizer.json", model.serving["length"], stride)
    return list(tokenizer.encode_batch(list(map(_texts, items))))


def _texts(item: Any) -> Any:
    if isinstance(item, Mapping):  # As transformers' pipelines take a pair.
        return (item["text"], item["text_pair"]) if "text_pair" in item else item["text"]
    return item if isinstance(item, str) else tuple(item)


def token_batches(model: TaskModel, encodings: Sequence[Any]) -> Iterator[Prepared]:
    """Texts of similar length go together, so that little is spent on padding."""
    order = sorted(range(len(encodings)), key=lambda place: -len(encodings[place]))
    budget = _CPU_TOKENS if model.settings["provider"] == CPU else _GPU_TOKENS
    fixed, masked = model.session.get_inputs()[0].shape[-1], "attention_mask" in model.inputs
    start = 0
    while start < len(order):
        length = fixed if isinstance(fixed, int) else max(len(encodings[order[start]]), 1)
        size = model.batch_size(max(budget // length, 1) if masked else 1)
        places, start = order[start : start + size], start + size
        own = [encodings[place] for place in places]
        ids, mask, types = np.zeros((3, len(own), length), np.int64)
        ids += model.serving["pad_id"]
        for row, found in enumerate(own):
            end = len(found)
            ids[row, :end], mask[row, :end], types[row, :end] = found.ids, 1, found.type_ids
        feeds = {"attention_mask": mask, "position_ids": np.maximum(mask.cumsum(1) - 1, 0)}
        feeds["token_type_ids"] = types * model.serving["has_type_ids"]
        yield places, feeds | {model.inputs[0]: ids}, own


READERS["text"] = lambda model, items: token_batches(model, encode(model, items))
