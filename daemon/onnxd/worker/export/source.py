"""What every format gives to export: ways to write the model as ONNX, and its own answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxd.messages import StageError
from onnxd.worker.reference.probes import Run
from onnxd.worker.values import Values

Strategy = tuple[str, Callable[[Path], None]]
# The output of a classifier whose last layer was left out.
FEATURES = "embedding"


@dataclass
class Hints:
    """What a format knows beyond the graph."""

    examples: Values = field(default_factory=dict)
    # Default sizes of dynamic dimensions, and sizes at which the export may change its behaviour.
    sizes: dict[str, int] = field(default_factory=dict)
    edges: list[dict[str, int]] = field(default_factory=list)
    # The sizes from which the graph refuses to run, and what fills each optional input.
    limits: dict[str, int] = field(default_factory=dict)
    defaults: dict[str, int] = field(default_factory=dict)
    classifier: bool = False
    # The task that its metadata or its class states.
    task: str = ""
    label_names: Sequence[str] = ()
    image_defaults: dict[str, Any] = field(default_factory=dict)
    # timm's or torchvision's own way from a Pillow image to a tensor, and its name and version.
    image_transform: Callable[[Any], Any] | None = None
    image_library: str = ""
    # Its class is a Hugging Face folder's own, which the export was allowed to run.
    has_own_class: bool = False
    kv_cache: bool | None = None
    libraries: tuple[str, ...] = ()
    # To publish as config.json, if the drop's own does not describe what was exported.
    model_config: dict[str, Any] | None = None
    versions: dict[str, str] = field(default_factory=dict)
    # Why no method can be offered, as the end of a sentence: a part of the drop was left out.
    obstacle: str | None = None
    # For a model of tables, the TableLibrary that its method is compared with.
    table_library: Any = None


def ultralytics_images(
    task: str, height: int, width: int, stride: int | None = None
) -> dict[str, Any]:
    """With a `stride`, a graph that takes any size gets only the padding that the stride needs."""
    defaults = {"crop": (height, width), "bgr_arrays": True}
    if task == "classify":
        return defaults | {"resize": (min(height, width),) if height == width else (height, width)}
    return defaults | {"resize": (height, width), "letterbox": True, "stride": stride}


class Source(ABC):
    def __init__(self, format: str, name: str) -> None:
        self.format, self.name = format, name
        self.hints = Hints()
        # Notes on the source, and notes on the graph that was last written.
        self.notes: list[str] = []
        self.export_notes: list[str] = []

    @property
    def is_converted(self) -> bool:
        """Whether an exporter writes its graph, which was not ONNX to begin with."""
        return self.format != "onnx"

    @abstractmethod
    def strategies(self) -> Iterator[Strategy]:
        """Ways to write the model to a path, in order. Export keeps the first that verifies."""

    @abstractmethod
    def run(self, feeds: Values) -> Values:
        """The answers that everything is compared with."""

    def try_inputs(self, feeds: Values) -> Values:
        """As `run`, for made-up inputs: raising means that they are not valid."""
        return self.run(feeds)

    def made_up_feeds(self) -> list[Values]:
        """If the source knows its valid inputs: those to verify on, with the one to time first."""
        return []

    def awkward_feeds(self) -> Iterator[tuple[str, Values]]:
        """Further inputs that its conversion may get wrong, each with what is special about it."""
        return iter(())

    def feeds_for_candidates(self) -> Iterator[tuple[str, Values]]:
        """Awkward inputs on which an optimized graph may also go wrong."""
        return iter(())

    def harmless_variant(self) -> tuple[str, Run] | None:
        """A run that differs from `run` only in its rounding, and when that happens, in words."""
        return None

    @abstractmethod
    def failure(self, errors: dict[str, str]) -> StageError:
        """The failure to report when every strategy has failed with these errors."""
