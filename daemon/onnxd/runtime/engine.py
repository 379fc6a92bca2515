"""What `Model` needs of the library that computes its graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from .files import GraphFile
from .hardware import cpu_name

CPU = "CPUExecutionProvider"
# An artifact's `session` in the manifest: how its graphs are run.
SessionSettings = Mapping[str, Any]
_NUMPY_TYPES = {"float": "float32", "double": "float64", "string": "object"}
_NEEDS_GPU = "Device arrays and pinned memory need a GPU's artifact."


class UnavailableError(RuntimeError):
    """The artifact does not exist, or this machine cannot run it as it was verified."""

    def __reduce__(self) -> tuple[Any, ...]:
        # Another process cannot import a version's class, so it gets the base class.
        return RuntimeError, self.args


def numpy_type(onnx_type: str) -> str:
    """For example "float32" for "tensor(float)"."""
    element = onnx_type[len("tensor(") : -1]
    return _NUMPY_TYPES.get(element, element)


class Port(NamedTuple):
    """An input or output. `type` is ONNX's. A dimension is a size, a name, or None if unknown."""

    name: str
    type: str
    shape: list[Any]

    @property
    def dtype(self) -> str:
        return numpy_type(self.type)


class NodeRun(NamedTuple):
    """One execution of one node, in a profile."""

    operator: str
    provider: str
    node: str
    microseconds: int


@dataclass(frozen=True)
class OpenOptions:
    """What onnxd's own measurements ask of an engine. A published model is opened with none."""

    record_placement: bool = False
    # Where `end_profile` leaves the engine's own account of every run.
    profile_path: Path | None = None
    # The library's own options object, such as ONNX Runtime's SessionOptions.
    native: Any = None


class Cache(Protocol):
    """The keys and values of one sequence in a decoder. It holds `length` tokens."""

    length: int

    def feed(self, ids: Sequence[int], keep: int = 1) -> Any:
        """Add these tokens, and return the logits that follow each of the last `keep`."""

    def forget(self, count: int) -> None:
        """Take back the last `count` tokens."""


class Engine(ABC):
    """One graph on one provider. `engines.py` names the subclass for each provider.

    Creating an engine opens nothing. `start` opens the graph from its path. If it is first used
    without `start`, or in a forked process, the engine opens the graph from `graph.contents`.
    """

    def __init__(
        self, graph: GraphFile, settings: SessionSettings, options: OpenOptions | None = None
    ) -> None:
        self.graph, self.settings, self.options = graph, settings, options or OpenOptions()
        # The task methods make smaller batches for a processor, so that they fit its caches.
        self.on_cpu: bool = settings["provider"] == CPU

    @classmethod
    def hardware_name(cls, settings: SessionSettings) -> str:
        return cpu_name()

    @abstractmethod
    def start(self) -> None:
        """Open the graph, or raise UnavailableError. An engine never falls back to another."""

    @abstractmethod
    def input_ports(self) -> list[Port]: ...

    @abstractmethod
    def output_ports(self) -> list[Port]: ...

    @abstractmethod
    def metadata(self) -> dict[str, str]: ...

    @abstractmethod
    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Outputs by name, as host arrays. Any thread may call it."""

    @abstractmethod
    def bare_call(self) -> Callable[[Mapping[str, Any]], Any]:
        """The library's own call, as a baseline times it. It returns the outputs in order."""

    @abstractmethod
    def placement(self) -> dict[str, int]:
        """How many nodes each provider took. It needs `OpenOptions.record_placement`."""

    @abstractmethod
    def end_profile(self) -> list[NodeRun]:
        """Every node's runs so far. It needs `OpenOptions.profile_path`."""

    def for_pieces(self, cores: int) -> "Engine":
        """An unopened twin that `cores` threads can call at once, each computing on one core."""
        return type(self)(self.graph, {**self.settings, "threads": 1})

    def open_cache(self, capacity: int, encoded: Mapping[str, Any]) -> Cache:
        """Of a decoder: room for `capacity` tokens. `encoded` are its encoder's outputs."""
        raise UnavailableError(f"{self.settings['provider']} cannot run a decoder.")

    def run_on_device(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """As `run`, with outputs that stay on the GPU."""
        raise UnavailableError(_NEEDS_GPU)

    def pinned(self, shape: Sequence[int], dtype: Any) -> Any:
        raise UnavailableError(_NEEDS_GPU)

    def to_device(self, array: Any) -> Any:
        raise UnavailableError(_NEEDS_GPU)
