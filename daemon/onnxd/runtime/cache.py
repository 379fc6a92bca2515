"""Step through one sequence with decoder.onnx, which keeps the keys and values of its past."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from onnxd.runtime.session import Model

PAST, PRESENT, KEEP = "past_key_values.", "present.", "logits_from"
# In the ONNX metadata of a decoder that writes its present into the buffers of its past.
IN_PLACE = "onnxd.cache_in_place"
# Attention's scratch memory grows with the tokens of one run.
_LONGEST_RUN = 512


def encode_prompt(model: Model, prompt: Any) -> dict[str, Any]:
    """What every step of an encoder-decoder reads: the keys and values of its cross-attention."""
    encoder = model.graph("encoder")
    return dict(zip(encoder.outputs, encoder.session.run(None, {"prompt": prompt}), strict=True))


class Cache:
    """It has room for `capacity` tokens, and holds `length`."""

    def __init__(self, model: Model, capacity: int, encoded: dict[str, Any]) -> None:
        self._decoder = decoder = model.graph("decoder")
        self._binding, self._encoded, self.length = decoder.session.io_binding(), encoded, 0
        self._in_place, self._place = IN_PLACE in decoder.metadata, decoder.device.place()
        self._words = decoder.session.get_outputs()[0].shape[-1]
        self._past: dict[str, Any] = {}
        self._plainly = ort.RunOptions()
        self._plainly.add_run_config_entry("gpu_graph_id", "-1")  # No CUDA graph.
        for name, array in encoded.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("logits")  # The first that is bound stays first.
        for port in (own for own in decoder.session.get_inputs() if own.name.startswith(PAST)):
            shape = 1, port.shape[1], capacity * self._in_place, port.shape[3]
            empty = np.zeros(shape, np.float16 if "float16" in port.type else np.float32)
            self._past[port.name] = own = ort.OrtValue.ortvalue_from_numpy(empty, *self._place)
            if self._in_place:
                self._binding.bind_ortvalue_input(port.name, own)
                self._binding.bind_ortvalue_output(port.name.replace(PAST, PRESENT), own)

    def feed(self, ids: Sequence[int], keep: int = 1) -> Any:
        """Add these tokens, and return the logits that follow each of the last `keep`."""
        while len(ids) - keep >= _LONGEST_RUN:
            self.feed(ids[:_LONGEST_RUN])
            ids = ids[_LONGEST_RUN:]
        binding, total = self._binding, self.length + len(ids)
        feeds = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(self.length, total, dtype=np.int64)[None],
            KEEP: np.array([-keep], np.int64),
        }
        for name in feeds.keys() & {*self._decoder.inputs, KEEP}:
            binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(feeds[name]))
        logits = np.empty((1, keep, self._words), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        for name, value in () if self._in_place else self._past.items():
            binding.bind_ortvalue_input(name, value)
            binding.bind_output(name.replace(PAST, PRESENT), *self._place)
        self._decoder.session.run_with_iobinding(binding, self._plainly)
        if not self._in_place:
            self._past = dict(zip(self._past, binding.get_outputs()[1:], strict=True))
        self.length = total
        return logits[0]

    def forget(self, count: int) -> None:
        """Take back the last tokens."""
        self.length -= count
        for name, value in self._past.items() if count and not self._in_place else ():
            kept = value.numpy()[:, :, : self.length].copy()
            self._past[name] = ort.OrtValue.ortvalue_from_numpy(kept, *self._place)


# By provider, what stands in for a plain cache.
CACHES: dict[str, Callable[[Model, int, dict[str, Any]], Cache]] = {}


def open_cache(model: Model, capacity: int, encoded: dict[str, Any]) -> Cache:
    return CACHES.get(model.settings["provider"], Cache)(model, capacity, encoded)
