"""What a quantized recipe offers to the sensitivity routine."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxd.messages import MeasureSensitivity
from onnxd.worker.samples.batches import Batch

# Each group of layers costs a session, and a generator has over a hundred layers. So layers of
# one kind are grouped to give about this many groups.
TARGET_GROUP_COUNT = 16


@dataclass(frozen=True)
class Layer:
    """A part of a graph that mixed precision quantizes or keeps as a whole."""

    # Multiplications for each sample, or any number proportional to that.
    work: float
    # Layers of one kind in one graph may be measured together, and then split the error evenly.
    kind: Hashable
    worth_quantizing: bool = True
    # Convolutions must come after all other layers.
    is_convolution: bool = False


class Quantizer(ABC):
    def __init__(self, request: MeasureSensitivity) -> None:
        self.request = request

    @abstractmethod
    def prepare(self, model: ir.Model, path: Path) -> list[Layer]:
        """Make the recipe's exact rewrites in `model`, loaded from `path`, and list its layers.

        The order must be the one in which the recipe's `float_layers` setting numbers them.
        """

    @abstractmethod
    def quantize(self, model: ir.Model, graph: str, indices: Collection[int]) -> None:
        """Quantize these layers in `model`, a fresh copy of the prepared graph named `graph`."""

    @abstractmethod
    def batches(self) -> list[Batch]:
        """The tuning batches, in the order in which to use them."""

    @abstractmethod
    def has_enough_batches(self, run_seconds: Sequence[float], group_count: int) -> bool:
        """Whether to stop adding batches, given how long each so far took in float32.

        Every batch will run again for each of `group_count` groups of layers.
        """
