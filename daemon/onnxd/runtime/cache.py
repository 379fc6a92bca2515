"""The names in a decoder's graph, and the cache of one sequence in it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .engine import Cache

if TYPE_CHECKING:
    from .session import Model

PAST, PRESENT, KEEP = "past_key_values.", "present.", "logits_from"
# In the ONNX metadata of a decoder that writes its present into the buffers of its past.
IN_PLACE = "onnxd.cache_in_place"
# In the ONNX metadata of a decoder whose rotary frequencies change past this many tokens.
ROPE_SWITCH = "onnxd.rope_switch"
# A cache starts with at most this much room beyond its prompt, however long the answer may get.
_SPARE_TOKENS = 1024


class RefillingCache:
    """A `Cache` that feeds its tokens to a new engine cache when the present one will not do.

    That happens when the sequence outgrows the buffers, and when its length crosses `rope_switch`,
    since the keys of all earlier tokens then change.
    """

    def __init__(self, create: Callable[[int], Cache], capacity: int, rope_switch: int) -> None:
        self.length = 0
        self._create, self._capacity, self._rope_switch = create, capacity, rope_switch
        self._tokens: list[int] = []
        self._cache: Cache | None = None
        self._room = 0

    def _crosses_switch(self, shorter: int, longer: int) -> bool:
        return self._rope_switch > 0 and shorter <= self._rope_switch < longer

    def feed(self, ids: Sequence[int], keep: int = 1) -> Any:
        total = self.length + len(ids)
        if self._crosses_switch(self.length, total):
            past_switch = total - self._rope_switch
            if keep > past_switch:  # Logits from before the switch need the old frequencies.
                before = self.feed(ids[:-past_switch], keep - past_switch)
                return np.concatenate([before, self.feed(ids[-past_switch:], past_switch)])
            self._cache = None
        elif total > self._room:
            self._cache = None
        self._tokens += ids
        self.length = total
        if self._cache is not None:
            return self._cache.feed(ids, keep)
        self._room = min(self._capacity, total + max(total, _SPARE_TOKENS))
        self._cache = self._create(self._room)
        return self._cache.feed(self._tokens, keep)

    def forget(self, count: int) -> None:
        if self._crosses_switch(self.length - count, self.length):
            self._cache = None
        elif self._cache is not None:
            self._cache.forget(count)
        self.length -= count
        del self._tokens[self.length :]


def encode_prompt(model: "Model", prompt: Any) -> dict[str, Any]:
    """What every step of an encoder-decoder reads: the keys and values of its cross-attention."""
    encoder = model.graph("encoder")
    outputs = encoder.engine.bare_call()({"prompt": prompt})
    return dict(zip(encoder.outputs, outputs, strict=True))


def open_cache(model: "Model", capacity: int, encoded: Mapping[str, Any]) -> Cache:
    """For a sequence of at most `capacity` tokens. It takes no memory until it is fed."""
    decoder = model.graph("decoder")
    create = functools.partial(decoder.engine.open_cache, encoded=encoded)
    return RefillingCache(create, capacity, int(decoder.metadata.get(ROPE_SWITCH, 0)))
