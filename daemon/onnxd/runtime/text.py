"""Texts and pairs of texts as inputs, through the model's own tokenizer."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .batches import Batch, batch_size
from .session import Model
from .settings import TextInput

# A processor is fastest while a batch fits its caches. A GPU needs far more tokens to be busy.
_CPU_TOKENS_PER_BATCH, _GPU_TOKENS_PER_BATCH = 512, 16_384


def encode(tokenizer: Any, items: Any) -> list[Any]:
    return list(tokenizer.encode_batch([_text_or_pair(item) for item in items]))


def _text_or_pair(item: Any) -> Any:
    if isinstance(item, Mapping):  # As transformers' pipelines take a pair.
        return (item["text"], item["text_pair"]) if "text_pair" in item else item["text"]
    return item if isinstance(item, str) else tuple(item)


def _padded(encodings: Sequence[Any], length: int, text: TextInput) -> tuple[Any, dict[str, Any]]:
    """The token ids, and by name the other inputs that a model may take."""
    ids, mask, type_ids = np.zeros((3, len(encodings), length), np.int64)
    ids += text.pad_id
    for row, encoding in enumerate(encodings):
        end = len(encoding)
        ids[row, :end] = encoding.ids
        mask[row, :end] = 1
        if text.has_type_ids:
            type_ids[row, :end] = encoding.type_ids
    position_ids = np.maximum(mask.cumsum(1) - 1, 0)
    return ids, {"attention_mask": mask, "position_ids": position_ids, "token_type_ids": type_ids}


def token_batches(model: Model, encodings: Sequence[Any]) -> Iterator[Batch]:
    """Texts of similar length go together, so that little is spent on padding."""
    longest_first = sorted(range(len(encodings)), key=lambda position: -len(encodings[position]))
    budget = _CPU_TOKENS_PER_BATCH if model.engine.on_cpu else _GPU_TOKENS_PER_BATCH
    graph_length = model.input_ports[0].shape[-1]
    start = 0
    while start < len(longest_first):
        if isinstance(graph_length, int):
            length = graph_length
        else:
            length = max(len(encodings[longest_first[start]]), 1)
        # Without a mask, padding would change the answers.
        preferred = max(budget // length, 1) if "attention_mask" in model.inputs else 1
        positions = longest_first[start : start + batch_size(model.settings, preferred)]
        start += len(positions)
        chosen = [encodings[position] for position in positions]
        ids, others = _padded(chosen, length, model.settings.text)
        yield Batch(positions, {**others, model.inputs[0]: ids}, chosen)
