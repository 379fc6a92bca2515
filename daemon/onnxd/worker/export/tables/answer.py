"""What an estimator has become in the graph."""

from dataclasses import dataclass

from onnxd.worker.export.tables.forest import Splits
from onnxd.worker.export.tables.graph import Feature


@dataclass(frozen=True)
class Answer:
    # The name of its values or probabilities, or else of a one for the class that it picks.
    matrix: str
    # What its trees see, and where they split that.
    features: list[Feature]
    splits: Splits
    # The name of its classes, where they may not be those with the highest probability.
    label: str = ""
    is_by_skl2onnx: bool = False
