"""The graph under construction, and the features that flow from a table's columns through it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxd.messages import StageError
from onnxd.runtime.dtypes import DTYPES, Dtype
from onnxd.worker.values import Array

NUMBERS, STRINGS = "numbers", "strings"
GAP_TEXT = "<NA>"
ML = "ai.onnx.ml"
OPSETS = {"": 20, ML: 4}
_IR_VERSION = 9
# A feature's dtype is the highest of these: those of the caller's columns at these positions, and
# those in the graph's values of these names. None if it is always float64.
DtypeSources = frozenset[int | str] | None
# Of flags and small codes, which leave an array of float32 as it is.
NEVER_WIDER: DtypeSources = frozenset()


def no_converter(step: Any, detail: str = "") -> StageError:
    return StageError(
        "no-converter",
        f"onnxd has no converter for the step {type(step).__name__}{detail}.",
        "Replace that step with another. Or leave it out of the model, and apply it to the rows "
        "before predict().",
    )


@dataclass(eq=False)
class RawColumn:
    """A column as the caller gives it. The steps that read it reveal what it holds."""

    name: str
    # NUMBERS or STRINGS. Empty while no step has read it.
    input: str = ""
    categories: list[Any] = field(default_factory=list)
    # Whether an unseen category is refused, whatever the library answers to one.
    is_closed: bool = False
    # How the library wants it: as a pandas category or as objects, and with None or NaN for a gap.
    is_pandas_category: bool = False
    holds_objects: bool = False
    gap: Any = np.nan
    # What the library is given while no step reads the column. It may still check the cell.
    filler: Any = 0.0
    # Values like those that it was fitted on, from each step that has kept some.
    fitted_cells: list[Array] = field(default_factory=list)
    # Whether a scaler has moved its usual values around zero.
    is_centred: bool = False
    needs_float64: bool = False

    def read_as(self, input_name: str) -> None:
        if self.input not in ("", input_name):
            message = f"The model reads the column {self.name!r} both as text and as a number."
            raise StageError("no-converter", message, "Give it that column twice, under two names.")
        self.input = input_name


@dataclass(frozen=True)
class Origin:
    """The one column that a feature is computed from, and the way back to that column's values."""

    column: RawColumn
    to_raw: Callable[[Array], Array] = np.asarray
    # Whether the graph gives the library's number to the last bit.
    is_exact: bool = True

    def then(self, inverse: Callable[[Array], Array], is_exact: bool = True) -> "Origin":
        return Origin(self.column, lambda x: self.to_raw(inverse(x)), self.is_exact and is_exact)


@dataclass(frozen=True)
class Feature:
    """A column of a matrix of doubles, or without a `matrix` the raw column of its `origin`."""

    origin: Origin | None
    matrix: str = ""
    index: int = 0
    # Texts that an imputer has replaced. The encoder that reads the column applies these.
    replaced: dict[str, str] = field(default_factory=dict)
    dtype_sources: DtypeSources = None

    @property
    def raw_column(self) -> RawColumn | None:
        return self.origin.column if self.origin and not self.matrix else None


@dataclass(frozen=True)
class Features:
    """What a step takes or gives."""

    items: list[Feature]
    # XGBoost takes the zeros of a sparse matrix for gaps.
    is_sparse: bool = False


class Graph:
    def __init__(self, names: Sequence[str], follows_dtypes: bool) -> None:
        self._follows, self.reads_dtypes = follows_dtypes, False
        # Such a step does not follow the caller's dtypes.
        self.has_skl2onnx_step = False
        self.has_binarizer = False
        self.columns = [RawColumn(name) for name in names]
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self._widths: dict[str, int] = {}
        # An input's layout is known only at the end, so its columns are gathered then.
        self._raw_reads: dict[str, RawColumn | list[RawColumn]] = {}
        self._counter = itertools.count()

    def raw_features(self) -> Features:
        return Features(
            [
                Feature(Origin(column), dtype_sources=frozenset([place]) if self._follows else None)
                for place, column in enumerate(self.columns)
            ]
        )

    def new_name(self, stem: str) -> str:
        return f"{stem.lower()}_{next(self._counter)}"

    def add(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node, and return its output. An input is a value's name, or a constant."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = self.new_name(operator)
        self.nodes.append(helper.make_node(operator, names, [output], output, **attributes))
        return output

    def _constant(self, value: Any) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(value), self.new_name("constant")))
        return self.weights[-1].name

    def to_double(self, value: str) -> str:
        return self.add("Cast", value, to=TensorProto.DOUBLE)

    def features_of(
        self, matrix: str, origins: Sequence[Origin | None], dtype: DtypeSources = None
    ) -> list[Feature]:
        self._widths[matrix] = len(origins)
        return [
            Feature(origin, matrix, index, dtype_sources=dtype)
            for index, origin in enumerate(origins)
        ]

    def vector(self, feature: Feature, input_name: str) -> str:
        """One feature, with one axis."""
        if not (column := feature.raw_column):
            return self.add("Gather", feature.matrix, feature.index, axis=1)
        column.read_as(input_name)
        self._raw_reads[name := self.new_name("column")] = column
        return name

    def matrix(self, features: Sequence[Feature]) -> str:
        """The features side by side, as doubles."""
        parts = []
        for matrix, group in itertools.groupby(features, lambda feature: feature.matrix):
            run = list(group)
            indices = [feature.index for feature in run]
            if not matrix:
                parts.append(self._raw_matrix(run))
            elif indices == [*range(self._widths[matrix])]:
                parts.append(matrix)
            else:
                parts.append(self.add("Gather", matrix, indices, axis=1))
        return parts[0] if len(parts) == 1 else self.add("Concat", *parts, axis=1)

    def _raw_matrix(self, features: Sequence[Feature]) -> str:
        columns = [feature.raw_column for feature in features if feature.raw_column]
        for column in columns:
            column.read_as(NUMBERS)
        self._raw_reads[name := self.new_name("columns")] = columns
        return name

    def columns_of(self, input_name: str) -> list[RawColumn]:
        return [column for column in self.columns if column.input == input_name]

    def finish(self, outputs: dict[str, onnx.ValueInfoProto]) -> onnx.ModelProto:
        """The model that gives these values, each as the output that is described beside it."""
        inputs = []
        places: dict[Any, Any] = {}
        for input_name, kind in ((NUMBERS, TensorProto.DOUBLE), (STRINGS, TensorProto.STRING)):
            if columns := self.columns_of(input_name):
                inputs.append(
                    helper.make_tensor_value_info(input_name, kind, ["batch", len(columns)])
                )
                places |= {column: place for place, column in enumerate(columns)}
        if self.reads_dtypes:
            # An input that has an initializer is optional.
            default = np.full((1, len(self.columns)), Dtype.FLOAT64, np.int32)
            self.weights.append(numpy_helper.from_array(default, DTYPES))
            shape = [None, len(self.columns)]
            inputs.append(helper.make_tensor_value_info(DTYPES, TensorProto.INT32, shape))
        gathers, renamed = [], {value: output.name for value, output in outputs.items()}
        for value, read in self._raw_reads.items():
            if read == self.columns_of(NUMBERS):
                renamed[value] = NUMBERS
                continue
            if isinstance(read, list):
                sources = [NUMBERS, self._constant([places[column] for column in read])]
            else:
                sources = [read.input, self._constant(places[read])]
            gathers.append(helper.make_node("Gather", sources, [value], value, axis=1))
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [renamed.get(value, value) for value in names]
        graph = helper.make_graph(
            [*gathers, *self.nodes], "table", inputs, [*outputs.values()], self.weights
        )
        opsets = [helper.make_opsetid(*opset) for opset in OPSETS.items()]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="onnxd"
        )
