"""What a decoder's graph looks like, and how one sequence begins in it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .engine import Cache

if TYPE_CHECKING:
    from .session import Model

PAST, PRESENT, KEEP = "past_key_values.", "present.", "logits_from"
# In the ONNX metadata of a decoder that writes its present into the buffers of its past.
IN_PLACE = "onnxd.cache_in_place"


def encode_prompt(model: "Model", prompt: Any) -> dict[str, Any]:
    """What every step of an encoder-decoder reads: the keys and values of its cross-attention."""
    encoder = model.graph("encoder")
    outputs = encoder.engine.bare_call()({"prompt": prompt})
    return dict(zip(encoder.outputs, outputs, strict=True))


def open_cache(model: "Model", capacity: int, encoded: Mapping[str, Any]) -> Cache:
    return model.graph("decoder").engine.open_cache(capacity, encoded)
