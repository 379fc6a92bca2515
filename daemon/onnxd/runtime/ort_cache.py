"""Step through one sequence with decoder.onnx, which keeps the keys and values of its past."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from .cache import IN_PLACE, KEEP, PAST, PRESENT, ROPE_SWITCH
from .engine import numpy_type

# Its number in ONNX's TensorProto.DataType.
_BFLOAT16 = 16
# Attention's scratch memory grows with the tokens of one run.
_MAX_TOKENS_PER_RUN = 512


def writes_in_place(session: Any) -> bool:
    return IN_PLACE in session.get_modelmeta().custom_metadata_map


def _zeros(shape: Sequence[int], onnx_type: str, place: tuple[str, int]) -> Any:
    if onnx_type != "tensor(bfloat16)":
        return ort.OrtValue.ortvalue_from_numpy(np.zeros(shape, numpy_type(onnx_type)), *place)
    # numpy has no bfloat16.
    bits = np.zeros(shape, np.uint16)
    buffer = ort.OrtValue.ortvalue_from_shape_and_type(shape, _BFLOAT16, *place)
    buffer.update_inplace(ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, _BFLOAT16))
    return buffer


class OrtCache:
    """A `Cache` with room for `capacity` tokens, in the memory of the device at `place`."""

    def __init__(
        self, session: Any, place: tuple[str, int], capacity: int, encoded: Mapping[str, Any]
    ) -> None:
        self.length = 0
        self._session, self._place = session, place
        self._in_place = writes_in_place(session)
        # A run's last position picks its rotary frequencies, so the first run must pass the switch.
        rope_switch = int(session.get_modelmeta().custom_metadata_map.get(ROPE_SWITCH, 0))
        self._tokens_per_run = max(_MAX_TOKENS_PER_RUN, rope_switch + 1)
        self._input_names = {port.name for port in session.get_inputs()}
        self._vocabulary = session.get_outputs()[0].shape[-1]
        self._without_cuda_graph = ort.RunOptions()
        self._without_cuda_graph.add_run_config_entry("gpu_graph_id", "-1")
        self._binding = session.io_binding()
        self._encoded = encoded  # Kept, since the binding only points at these arrays.
        for name, array in encoded.items():
            self._binding.bind_cpu_input(name, array)
        self._binding.bind_output("logits")  # Bound first, so that it stays the first output.
        self._past: dict[str, Any] = {}
        for port in session.get_inputs():
            if port.name.startswith(PAST):
                self._add_past(port, capacity)

    def _add_past(self, port: Any, capacity: int) -> None:
        tokens = capacity if self._in_place else 0
        shape = (1, port.shape[1], tokens, port.shape[3])
        buffer = self._past[port.name] = _zeros(shape, port.type, self._place)
        if self._in_place:
            self._binding.bind_ortvalue_input(port.name, buffer)
            self._binding.bind_ortvalue_output(port.name.replace(PAST, PRESENT), buffer)

    def feed(self, ids: Sequence[int], keep: int = 1) -> Any:
        while len(ids) - keep >= self._tokens_per_run:
            self.feed(ids[: self._tokens_per_run])
            ids = ids[self._tokens_per_run :]
        binding, total = self._binding, self.length + len(ids)
        feeds = {
            "input_ids": np.array([ids], np.int64),
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(self.length, total, dtype=np.int64)[None],
            KEEP: np.array([-keep], np.int64),
        }
        for name, array in feeds.items():
            # KEEP has a default in the graph, so the session does not list it.
            if name in self._input_names or name == KEEP:
                binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array))
        logits = np.empty((1, keep, self._vocabulary), np.float32)
        binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        if not self._in_place:
            for name, buffer in self._past.items():
                binding.bind_ortvalue_input(name, buffer)
                binding.bind_output(name.replace(PAST, PRESENT), *self._place)
        self._session.run_with_iobinding(binding, self._without_cuda_graph)
        if not self._in_place:
            self._past = dict(zip(self._past, binding.get_outputs()[1:], strict=True))
        self.length = total
        return logits[0]

    def forget(self, count: int) -> None:
        self.length -= count
        if count and not self._in_place:
            for name, buffer in self._past.items():
                kept = buffer.numpy()[:, :, : self.length].copy()
                self._past[name] = ort.OrtValue.ortvalue_from_numpy(kept, *self._place)
