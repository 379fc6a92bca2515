"""A model on disk, and how to run it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

CPU = "CPUExecutionProvider"
MAIN, DECODER, ENCODER = "model.onnx", "decoder.onnx", "encoder.onnx"
Level = Literal["disabled", "basic", "extended", "all"]


@dataclass(frozen=True)
class Bundle:
    """A model's graphs in one folder, each named by its role, with the main one first.

    Beside a graph may lie its weights, as <graph>.data, and what a provider has compiled.
    """

    folder: str
    graphs: tuple[str, ...] = (MAIN,)

    @property
    def paths(self) -> list[Path]:
        return [Path(self.folder, graph) for graph in self.graphs]

    @property
    def main(self) -> Path:
        return self.paths[0]

    @property
    def cache(self) -> Path:
        return Path(self.folder, "cache")

    @property
    def generates(self) -> bool:
        """Then all graphs share one weights file, and model.onnx is only carried along."""
        return self.graphs[0] == DECODER and MAIN in self.graphs

    def at(self, folder: str) -> Self:
        return replace(self, folder=folder)

    def in_ort_format(self) -> Self:
        paths = [Path(MAIN)] if self.generates else self.paths  # Each would hold the weights again.
        return replace(self, graphs=tuple(f"{path.stem}.ort" for path in paths))

    def files(self) -> list[Path]:
        """The graphs and weights that are on disk."""
        return [path for path in sorted(Path(self.folder).iterdir()) if self.holds(path)]

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files())

    def holds(self, file: str | Path) -> bool:
        """Whether that is one of its graphs, their weights, or in its cache."""
        graph = Path(str(file).removesuffix(".data"))
        return graph in self.paths or self.cache in graph.parents


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension is a size or a name; `shape` is None if unknown."""

    name: str
    type: str
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class ShapeRange:
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


@dataclass(frozen=True)
class Session:
    """How to run a graph: what run.py applies, and the manifest records."""

    provider: str = CPU
    provider_options: dict[str, str] = field(default_factory=dict)
    config: dict[str, str] = field(default_factory=dict)
    threads: int = 0
    optimization: Level = "all"
    pinned: bool = False
    # The provider option that names its folder of compiled code, which lies beside the model.
    cache_option: str = ""
    requires: dict[str, Any] = field(default_factory=dict)
    libraries: tuple[str, ...] = ()
    # A large batch is cut into pieces with this many numbers of the first input, one to a core.
    piece: int = 0


@dataclass(frozen=True)
class Runnable:
    """A bundle with the settings that run it.

    It is called as run.py would; through the bare "session", as a baseline is; or "adapted" to
    inputs that were made for another model.
    """

    bundle: Bundle
    session: Session
    call: Literal["run.py", "session", "adapted"] = "run.py"
