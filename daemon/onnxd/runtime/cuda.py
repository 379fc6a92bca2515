"""The engine on ONNX Runtime's CUDA provider."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnxruntime as ort

from .cuda_cache import ReplayingCaches
from .cuda_driver import Gpu
from .cuda_transfers import Transfers, is_on_device
from .engine import Cache, OpenOptions, SessionSettings, UnavailableError
from .files import GraphFile
from .ort_engine import OrtEngine, Providers

CUDA = "CUDAExecutionProvider"
# A key of the session's config: the decoder, and no other graph, replays CUDA graphs.
REPLAY_STEPS = "onnxd.replay_steps"


def device_id(settings: SessionSettings) -> int:
    return int(settings["provider_options"].get("device_id", 0))


def is_right_padded(mask: Any) -> bool:
    """Whether each row is ones and then zeros, so that its length describes it."""
    if is_on_device(mask):
        return False
    mask = np.asarray(mask)
    lengths = np.maximum(mask.sum(1, keepdims=True), 1)
    return bool((mask == (np.arange(mask.shape[1]) < lengths)).all())


class CudaEngine(OrtEngine):
    def __init__(
        self, graph: GraphFile, settings: SessionSettings, options: OpenOptions | None = None
    ) -> None:
        super().__init__(graph, settings, options)
        self._transfers: Transfers | None = None
        self._replaying_caches = ReplayingCaches()
        self._fallback: CudaEngine | None = None
        # Held from now on, since the version may be gone when a mask first needs this graph.
        self._portable: GraphFile | None = None
        portable = graph.root / "portable/model.onnx"
        if "right_padded" in self._requires and portable.exists():
            self._portable = GraphFile(portable, graph.root)

    @classmethod
    def hardware_name(cls, settings: SessionSettings) -> str:
        return Gpu(device_id(settings)).name()

    def memory_place(self) -> tuple[str, int]:
        return "cuda", device_id(self.settings)

    def _open(self, from_path: bool = False) -> Any:
        if self._session.is_inherited():
            raise UnavailableError("CUDA does not survive a fork. Load the model in each worker.")
        return super()._open(from_path)

    def _providers(self) -> Providers:
        ((provider, options),) = super()._providers()
        if REPLAY_STEPS in self.settings["config"] and self.graph.path.stem == "decoder":
            options["enable_cuda_graph"] = "1"
        if self.settings["pinned"]:
            options["user_compute_stream"] = str(self.transfers.gpu.stream.value)
        ort.preload_dlls()  # Finds the CUDA and cuDNN libraries that pip installed.
        return [(provider, options)]

    @property
    def transfers(self) -> Transfers:
        if self._transfers is None:
            has_graphs = self.settings["provider_options"].get("enable_cuda_graph") == "1"
            gpu = Gpu(device_id(self.settings))
            self._transfers = Transfers(gpu, replay=has_graphs and self.settings["pinned"])
        return self._transfers

    def _fall_back(self, graph: GraphFile, inputs_in_words: str) -> "CudaEngine":
        """A plain session of that graph, for inputs that the artifact cannot take."""
        if self._fallback is None:
            text = f"{inputs_in_words} run on a plain CUDA session instead."
            warnings.warn(text, RuntimeWarning, stacklevel=5)
            plain = {
                "provider": CUDA,
                "provider_options": {"device_id": str(device_id(self.settings))},
                "requires": {},
                "optimization": "all",
                "cache_option": "",
                "pinned": False,
            }
            self._fallback = CudaEngine(graph, {**self.settings, **plain})
        return self._fallback

    def _engine_for(self, inputs: Mapping[str, Any]) -> "CudaEngine":
        """This engine, or its fallback."""
        mask = inputs.get(self._requires.get("right_padded", ""))
        if mask is None or is_right_padded(mask):
            return self
        masks = "Masks that are on the GPU, or not padded on the right,"
        if self._portable is None:
            raise UnavailableError(f"{masks} need the version's portable/model.onnx.")
        return self._fall_back(self._portable, masks)

    def _run_here(self, inputs: Mapping[str, Any], device_outputs: bool) -> dict[str, Any]:
        if device_outputs or self.settings["pinned"] or any(map(is_on_device, inputs.values())):
            session = self.session
            return self.transfers.run(session, inputs, device_outputs)
        return super().run(inputs)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._engine_for(inputs)._run_here(inputs, device_outputs=False)

    def run_on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._engine_for(inputs)._run_here(inputs, device_outputs=True)

    def pinned(self, shape: Sequence[int], dtype: Any) -> Any:
        return self.transfers.pinned(shape, dtype)

    def to_device(self, array: Any) -> Any:
        return self.transfers.to_device(array)

    def open_cache(self, capacity: int, encoded: Mapping[str, Any]) -> Cache:
        if REPLAY_STEPS in self.settings["config"]:
            return self._replaying_caches.open(self.session, self.memory_place(), capacity, encoded)
        return super().open_cache(capacity, encoded)

    def ports_on_host(self) -> list[str]:
        """The inputs and outputs that the runtime handles on the CPU."""
        session = self.session
        ports = [*session.get_inputs(), *session.get_outputs()]
        places = [*session.get_input_memory_infos(), *session.get_output_memory_infos()]
        pairs = zip(ports, places, strict=True)
        return [port.name for port, place in pairs if place.name.lower() == "cpu"]

    def has_failed_capture(self) -> bool:
        """Whether a shape or a step runs without the CUDA graph that the settings ask for."""
        if self._replaying_caches.capture_failed.is_set():
            return True
        return self._transfers is not None and None in self._transfers.graphs.values()
