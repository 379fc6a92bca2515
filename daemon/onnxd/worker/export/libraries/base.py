"""What each kind of item, and each library that a method is compared with, must provide."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxd.messages import SNAPSHOT, Export
from onnxd.runtime.settings import ItemSettings
from onnxd.worker.export.source import Source
from onnxd.worker.reference.probes import Run
from onnxd.worker.samples.context import Context
from onnxd.worker.values import Values


@dataclass(frozen=True)
class Subject:
    """The model whose method is being set up."""

    request: Export
    source: Source
    task: str
    context: Context
    # The source's forward pass, with any outputs that the graph has gained.
    run: Run
    # Inputs on which the source is known to run.
    example: Values
    # The drop's samples as raw items.
    samples: Sequence[Any] = ()
    # Whether a batch may be cut along its first axis, and keep its answers.
    is_separable: bool = False

    @property
    def folder(self) -> Path | None:
        """The dropped folder, if it is a Hugging Face or timm one."""
        drop = self.request.drop
        return Path(SNAPSHOT, drop.source).absolute() if drop.kind == "pretrained" else None


@dataclass(frozen=True)
class Item:
    # As a user would give it to the method.
    value: Any
    # For a note, such as "a text with spaces at either end". It never quotes a sample.
    about: str
    # Keyword arguments for both the method and the library, such as `prompt_name`.
    options: Mapping[str, Any] = field(default_factory=dict)
    # Running the model on it would take too long, so only the model's inputs are compared.
    inputs_only: bool = False


class Library(ABC):
    """It loads the drop by itself, and is given raw items and nothing that onnxd has prepared."""

    # The library's version and call, for `ChosenTask.compared_with`.
    name: str

    @abstractmethod
    def answer(self, item: Any, **options: Any) -> Any:
        """Its answer to one item, in the form that the task's `ask` gives."""

    def input_difference(self, item: Any, feeds: Values, **options: Any) -> str | None:
        """How the method's `feeds` for one item differ from those that the library prepares.

        A model may hardly react to a wrong input on one item, and react strongly on the next.
        """
        return None

    def tolerance(self, item: Any) -> float:
        """The error allowed even with an exact graph, if the item's inputs differ by rounding."""
        return 0


class ItemKind(ABC):
    """Texts, images or rows. Any exception from a method here withholds the task's method."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject

    @abstractmethod
    def fits(self) -> bool:
        """Whether the model takes this kind of item."""

    @abstractmethod
    def add_preparation(self, settings: ItemSettings) -> ItemSettings:
        """The task's settings, with how the method prepares such items."""

    @abstractmethod
    def proof_items(self, settings: ItemSettings) -> Any:
        """A few made-up items, on which each artifact's final proof repeats the method."""

    def open_library(self, settings: ItemSettings) -> Library | None:
        """None if no library says how this model's items are prepared."""
        return None

    def items(self, settings: ItemSettings) -> list[Item]:
        """Awkward items and some samples, on which the method must answer as the library does."""
        return []
