"""Run a large batch as pieces, each on one core. A piece fits the caches, and no core waits."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from onnxd.runtime.session import CPU, DEVICES, Device, Model, Settings, open_session, usual_threads


def stream_count(settings: Settings) -> int:
    chosen = settings["threads"] or int(os.environ.get("ORT_INTRA_OP_NUM_THREADS") or 0)
    return chosen or usual_threads() or os.cpu_count() or 1


class CpuDevice(Device):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self._count = stream_count(settings) if settings.get("piece") else 1
        self._lone: tuple[Any, ThreadPoolExecutor] | None = None

    def _pieces(self, first: Any, inputs: Mapping[str, Any]) -> int:
        """A multiple of the cores, or 0 if that would leave some of them idle for long."""
        if not all(isinstance(own, np.ndarray) and own.ndim for own in [first, *inputs.values()]):
            return 0
        rows = len(first)
        if any(len(own) != rows for own in inputs.values()) or 0 < rows % self._count * 4 > rows:
            return 0
        return int(min(rows, first.size // self.settings["piece"]) // self._count * self._count)

    def run(self, model: Model, inputs: Mapping[str, Any], device_outputs: bool) -> dict[str, Any]:
        count = self._count > 1 and self._pieces(inputs.get(model.inputs[0]), inputs)
        if not count or device_outputs:
            return super().run(model, inputs, device_outputs)
        if self._lone is None:
            session = open_session(model.path, {**self.settings, "threads": 1})
            self._lone = session, ThreadPoolExecutor(self._count, "onnxd-stream")
        session, pool = self._lone
        pieces = zip(*(np.array_split(own, count) for own in inputs.values()), strict=True)
        feeds = (dict(zip(inputs, own, strict=True)) for own in pieces)
        outputs = zip(*pool.map(lambda own: session.run(None, own), feeds), strict=True)
        return dict(zip(model.outputs, map(np.concatenate, outputs), strict=True))


DEVICES[CPU] = CpuDevice
