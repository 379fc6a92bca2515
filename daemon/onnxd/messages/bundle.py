"""A model on disk, and how to run it."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

CPU = "CPUExecutionProvider"
# OpenVINO's own runtime. Every other provider has ONNX Runtime's name for it.
OPENVINO = "OpenVINO"
MAIN, DECODER, ENCODER = "model.onnx", "decoder.onnx", "encoder.onnx"
Level = Literal["disabled", "basic", "extended", "all"]


def _ort_name(graph: str) -> str:
    return f"{Path(graph).stem}.ort"


@dataclass(frozen=True)
class Bundle:
    """A model's graphs in one folder, by file name.

    Beside a graph may lie its weights, as <graph>.data, and what a provider has compiled.
    """

    folder: str
    # The graph that is opened, verified and timed.
    entry: str = MAIN
    # Other graphs that a call of the entry graph needs, such as a decoder's encoder.
    companions: tuple[str, ...] = ()
    # Graphs that are published with the others, and that no recipe changes.
    carried: tuple[str, ...] = ()
    # Whether all graphs read their weights from one file, model.onnx.data.
    shares_weights: bool = False
    # The operator libraries that its graphs need.
    libraries: tuple[str, ...] = ()

    @property
    def rewritable(self) -> tuple[str, ...]:
        """The graphs that recipes rewrite, in the order in which their layers are numbered."""
        return (self.entry, *self.companions)

    @property
    def graphs(self) -> tuple[str, ...]:
        return (*self.rewritable, *self.carried)

    @property
    def paths(self) -> list[Path]:
        return [Path(self.folder, graph) for graph in self.graphs]

    @property
    def main(self) -> Path:
        """The path of the entry graph."""
        return Path(self.folder, self.entry)

    @property
    def cache(self) -> Path:
        return Path(self.folder, "cache")

    def at(self, folder: str) -> Self:
        return replace(self, folder=folder)

    def only(self, graph: str) -> Self:
        return replace(self, entry=graph, companions=(), carried=())

    def in_ort_format(self) -> Self:
        """Each .ort file holds its weights, so with shared weights only model.onnx is converted."""
        if self.shares_weights:
            return replace(self.only(_ort_name(MAIN)), shares_weights=False)
        return replace(
            self,
            entry=_ort_name(self.entry),
            companions=tuple(map(_ort_name, self.companions)),
            carried=tuple(map(_ort_name, self.carried)),
        )

    def files(self) -> list[Path]:
        """The graphs and weights that are on disk."""
        return [path for path in sorted(Path(self.folder).iterdir()) if self.holds(path)]

    def size(self) -> int:
        return sum(path.stat().st_size for path in self.files())

    def holds(self, file: str | Path) -> bool:
        """Whether the file is one of the graphs, their weights, or in the cache."""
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
    # A large batch is cut into pieces, of at least this many values of the first input.
    piece: int = 0


@dataclass(frozen=True)
class SessionChanges:
    """What a recipe changes in a Session. Dictionaries are merged, and None changes nothing."""

    provider_options: dict[str, str] = field(default_factory=dict)
    config: dict[str, str] = field(default_factory=dict)
    requires: dict[str, Any] = field(default_factory=dict)
    optimization: Level | None = None
    pinned: bool | None = None

    def then(self, later: "SessionChanges") -> "SessionChanges":
        return SessionChanges(
            self.provider_options | later.provider_options,
            self.config | later.config,
            self.requires | later.requires,
            later.optimization or self.optimization,
            self.pinned if later.pinned is None else later.pinned,
        )

    def applied_to(self, session: Session) -> Session:
        return replace(
            session,
            provider_options=session.provider_options | self.provider_options,
            config=session.config | self.config,
            requires=session.requires | self.requires,
            optimization=self.optimization or session.optimization,
            pinned=session.pinned if self.pinned is None else self.pinned,
        )


@dataclass(frozen=True)
class Runnable:
    """A bundle with the settings that run it.

    `call` says how: as "run.py" would; through the bare "session", as for a baseline; or "adapted"
    to inputs that were made for another model.
    """

    bundle: Bundle
    session: Session
    call: Literal["run.py", "session", "adapted"] = "run.py"
