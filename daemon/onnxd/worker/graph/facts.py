"""Follow an input through the graph to the operators that give it a meaning."""

import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import NodeProto

from onnxd.messages import Port
from onnxd.runtime.session import DEFAULTS
from onnxd.runtime.table import Table
from onnxd.worker.graph import protos

# Keys of the ONNX metadata, under which a converted model of tables describes itself.
TABLE, CLASSES = "onnxd.table", "onnxd.classes"
# These pass on the numbers in their first input, rearranged or in another type.
_PASSES_FIRST_INPUT = {
    *("Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Expand", "Slice", "Gather", "Tile", "Split", "Pad"),
}
# These pass on the numbers in any of their inputs, at most with an offset.
_PASSES_ANY_INPUT = {"Concat", "Add", "Where"}
_MAX_VALUES_TO_FOLLOW = 200
_MAX_AXES = 8
LAYERS = {"Conv", "ConvTranspose", "MatMul", "Gemm"}
_ENDS_OF_PREPARATION = {*LAYERS, "Softmax", "Shape"}


@dataclass(frozen=True)
class Use:
    """A node that reads a value, and the index of that value among the node's inputs."""

    node: NodeProto
    index: int


def _passes_on(use: Use) -> bool:
    operator = use.node.op_type
    return (operator in _PASSES_FIRST_INPUT and use.index == 0) or operator in _PASSES_ANY_INPUT


def _is_padding_mask(port: Port) -> bool:
    name = port.name.lower()
    if "mask" not in name or len(port.shape or ()) != 2:
        return False
    if name == "mask":
        return port.type.startswith("int")
    return any(word in name for word in ("attention", "attn", "input"))


def read_table(metadata: Mapping[str, str]) -> Table | None:
    return Table.from_dict(json.loads(metadata[TABLE])) if TABLE in metadata else None


def _ml_classes(graph: onnx.GraphProto) -> list[Any]:
    """The labels in the graph's last classifier or ZipMap, if its first output is a label."""
    if not graph.output or "float" in protos.port(graph.output[0]).type:
        return []
    for node in reversed(graph.node):
        for attribute in node.attribute:
            if attribute.name.startswith("classlabels_"):
                return [text.decode(errors="replace") for text in attribute.strings] or [
                    *attribute.ints
                ]
    return []


class GraphFacts:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.input_types = {value.name: value.type for value in protos.graph_inputs(graph)}
        self.inputs = [protos.port(value) for value in protos.graph_inputs(graph)]
        self.outputs = [protos.port(value) for value in graph.output]
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.defaults: dict[str, int] = json.loads(metadata.get(DEFAULTS, "{}"))
        self.table = read_table(metadata)
        # A classifier's own labels, as strings, numbers or booleans.
        self.classes: list[Any] = json.loads(metadata.get(CLASSES, "[]")) or _ml_classes(graph)
        self.shapes: dict[str, tuple[int | str, ...] | None] = {}
        self.consumers: dict[str, list[Use]] = defaultdict(list)
        self.producers: dict[str, NodeProto] = {}
        for subgraph in protos.all_graphs(graph):
            for value in (*subgraph.value_info, *subgraph.output, *subgraph.input):
                self.shapes[value.name] = protos.port(value).shape
            for node in subgraph.node:
                self.producers |= dict.fromkeys(node.output, node)
                for index, name in enumerate(node.input):
                    self.consumers[name].append(Use(node, index))
        # The shape of each weight.
        self.weights: dict[str, tuple[int, ...]] = {
            name: tuple(tensor.dims) for name, tensor in protos.all_tensors(graph)
        }
        self.shapes |= self.weights
        # The constants that are an integer or a short list of them, such as axes.
        self.integers: dict[str, Any] = {
            name: onnx.numpy_helper.to_array(tensor).tolist()
            for name, tensor in protos.all_tensors(graph)
            if tensor.data_type == tensor.INT64
            and math.prod(tensor.dims) <= _MAX_AXES
            and not tensor.external_data
        }

    @property
    def has_packed_rnn(self) -> bool:
        """Whether an RNN has its fifth input, which holds each row's length."""
        nodes = self.producers.values()
        return any(n.op_type in ("LSTM", "GRU", "RNN") and any(n.input[4:5]) for n in nodes)

    def uses(self, name: str) -> Iterator[Use]:
        """Every use of this value or of a rearranged copy of it, nearest first."""
        return self.follow([name], _passes_on, _MAX_VALUES_TO_FOLLOW)

    def follow(
        self, names: Iterable[str], goes_on: Callable[[Use], bool], max_values: float = math.inf
    ) -> Iterator[Use]:
        """The uses of these values, and of the results of each use that `goes_on`."""
        pending = list(names)
        visited = set(pending)
        while pending and len(visited) < max_values:
            for use in self.consumers[pending.pop(0)]:
                yield use
                if goes_on(use):
                    unvisited = [output for output in use.node.output if output not in visited]
                    visited.update(unvisited)
                    pending += unvisited

    def uses_before_layers(self, name: str) -> list[Use]:
        """Those in the model's own preparation of this input."""
        return list(self.follow([name], lambda use: use.node.op_type not in _ENDS_OF_PREPARATION))

    def shape(self, name: str, sizes: Mapping[str, int]) -> list[int] | None:
        """The value's shape with `sizes` for its named dimensions, or None if any is unknown."""
        declared = self.shapes.get(name)
        if declared is None:
            return None
        shape = []
        for dim in declared:
            size = sizes.get(dim) if isinstance(dim, str) else dim
            if size is None:
                return None
            shape.append(size)
        return shape

    def mask_inputs(self) -> list[str]:
        """The names of the padding masks, which hold 1 for a token and 0 for padding."""
        return [port.name for port in self.inputs if _is_padding_mask(port)]
