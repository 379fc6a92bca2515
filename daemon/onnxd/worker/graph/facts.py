"""Follow an input through the graph to the operators that give it a meaning."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx
from onnx import NodeProto

from onnxd.runtime.session import DEFAULTS
from onnxd.worker.graph import protos

# These hand their first input's values on, more or less unchanged.
_PASSING = {
    *("Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Expand", "Slice", "Gather", "Tile", "Split", "Pad"),
}
_JOINING = {"Concat", "Add", "Where"}


@dataclass(frozen=True)
class Use:
    node: NodeProto
    index: int


class GraphFacts:
    def __init__(self, model: onnx.ModelProto) -> None:
        graph = model.graph
        self.input_types = {value.name: value.type for value in protos.graph_inputs(graph)}
        self.inputs = [protos.port(value) for value in protos.graph_inputs(graph)]
        self.outputs = [protos.port(value) for value in graph.output]
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.defaults: dict[str, int] = json.loads(metadata.get(DEFAULTS, "{}"))
        self.shapes: dict[str, tuple[int | str, ...] | None] = {}
        self.consumers: dict[str, list[Use]] = defaultdict(list)
        self.producers: dict[str, NodeProto] = {}
        for inner in protos.all_graphs(graph):
            for value in (*inner.value_info, *inner.output, *inner.input):
                self.shapes[value.name] = protos.port(value).shape
            for node in inner.node:
                self.producers |= dict.fromkeys(node.output, node)
                for index, name in enumerate(node.input):
                    self.consumers[name].append(Use(node, index))
        self.weights: dict[str, tuple[int, ...]] = {
            name: tuple(t.dims) for name, t in protos.all_tensors(graph)
        }
        self.shapes |= self.weights

    def uses(self, name: str) -> Iterator[Use]:
        """Every place that reads this value or a rearranged copy, nearest first."""
        pending, seen = [name], {name}
        while pending and len(seen) < 200:
            for use in self.consumers[pending.pop(0)]:
                yield use
                kind = use.node.op_type
                if (kind in _PASSING and use.index == 0) or kind in _JOINING:
                    fresh = [output for output in use.node.output if output not in seen]
                    seen.update(fresh)
                    pending += fresh

    def shape(self, name: str, sizes: Mapping[str, int]) -> list[int] | None:
        """The value's shape under these sizes, if every dimension is known."""
        dims = [sizes.get(d) if isinstance(d, str) else d for d in self.shapes.get(name) or ()]
        known = [size for size in dims if size is not None]
        return known if self.shapes.get(name) is not None and len(known) == len(dims) else None

    def mask_inputs(self) -> list[str]:
        """Padding masks: one for a position that counts, zero for one that does not."""
        return [
            port.name
            for port in self.inputs
            if "mask" in port.name.lower() and len(port.shape or ()) == 2
            if any(word in port.name.lower() for word in ("attention", "attn", "input"))
            or (port.name.lower() == "mask" and port.type.startswith("int"))
        ]
