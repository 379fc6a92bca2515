"""What every format gives to export: ways to write the model as ONNX, and its own answers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxd.messages import StageError
from onnxd.worker.values import Values

Strategy = tuple[str, Callable[[Path], None]]


@dataclass
class Hints:
    """What a format knows beyond the graph."""

    examples: Values = field(default_factory=dict)
    # Default sizes of dynamic dimensions, and sizes at which the export may change its behaviour.
    sizes: dict[str, int] = field(default_factory=dict)
    edges: list[dict[str, int]] = field(default_factory=list)
    classifier: bool = False
    task: str = ""
    label_names: Sequence[str] = ()
    image_defaults: dict[str, Any] = field(default_factory=dict)
    kv_cache: bool | None = None
    libraries: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=dict)


class Source(ABC):
    def __init__(self, format: str, name: str) -> None:
        self.format, self.name = format, name
        self.hints = Hints()
        self.notes: list[str] = []

    @abstractmethod
    def strategies(self) -> Iterator[Strategy]:
        """Ways to write the model to a path, in order. Export keeps the first that verifies."""

    @abstractmethod
    def run(self, feeds: Values) -> Values:
        """The answers that everything is compared with."""

    def try_inputs(self, feeds: Values) -> Values:
        """As `run`, for made-up inputs: raising means that they are not valid."""
        return self.run(feeds)

    @abstractmethod
    def failure(self, errors: dict[str, str]) -> StageError:
        """The failure to report when every strategy has failed with these errors."""
