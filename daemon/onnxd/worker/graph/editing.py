"""Save and edit graphs with onnx-ir."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.worker.graph.protos import MAX_SINGLE_FILE_BYTES
from onnxd.worker.values import Array

MICROSOFT = "com.microsoft"


def save(model: ir.Model, path: Path) -> None:
    """Save as one file, or with the weights in a data file if protobuf cannot hold them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = [
        value.const_value for graph in model.graphs() for value in graph.initializers.values()
    ]
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > MAX_SINGLE_FILE_BYTES:
        ir.save(model, path, external_data=f"{path.name}.data")
    else:
        ir.save(ir.external_data.load_to_model(model), path)


def tidy(model: ir.Model) -> ir.Model:
    """Make an edited model valid: drop unused nodes, sort the rest, and make names unique."""
    if any(node.domain == MICROSOFT for node in model.graph.all_nodes()):
        model.opset_imports.setdefault(MICROSOFT, 1)
    passes.RemoveUnusedNodesPass()(model)
    passes.TopologicalSortPass()(model)
    passes.NameFixPass()(model)
    return model


def constant(value: ir.Value | None) -> Array | None:
    """The value's array, if the value is a constant that a caller cannot override."""
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    """None if the input is left out, whether as an empty name or from the end of the list."""
    return node.inputs[index] if index < len(node.inputs) else None


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def is_same_size(first: int | ir.SymbolicDim, second: int | ir.SymbolicDim) -> bool:
    """Two sizes without a name may differ."""
    return first == second and first != ir.SymbolicDim(None)


def producer(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """The node that computes the value, if it is one of these operators."""
    node = value.producer() if value else None
    return node if node and node.op_type in operators else None


def sole_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


class Builder:
    """Adds nodes to a graph before `anchor`. Arrays among the inputs become initializers."""

    def __init__(self, anchor: ir.Node) -> None:
        assert anchor.graph is not None
        self.graph, self.anchor = anchor.graph, anchor

    def weight(self, array: Array | np.generic) -> ir.Value:
        number = len(self.graph.initializers)
        while f"onnxd_weight_{number}" in self.graph.initializers:
            number += 1
        name = f"onnxd_weight_{number}"
        tensor = ir.tensor(np.array(array, order="C"), name=name)
        value = ir.Value(
            name=name,
            const_value=tensor,
            shape=ir.Shape(np.shape(array)),
            type=ir.TensorType(tensor.dtype),
        )
        self.graph.register_initializer(value)
        return value

    def __call__(self, operator: str, *inputs: Any, **attributes: Any) -> ir.Value:
        """Add a node and return its output. `operator` may start with a domain and a dot."""
        domain, _, op_type = operator.rpartition(".")
        if domain:
            self.graph.opset_imports.setdefault(domain, 1)
        operands = []
        for operand in inputs:
            is_array = isinstance(operand, np.ndarray | np.generic)
            operands.append(self.weight(operand) if is_array else operand)
        node = ir.node(op_type, operands, attributes, domain=domain)
        self.graph.insert_before(self.anchor, node)
        return node.outputs[0]


def integers(numbers: Sequence[int]) -> Array:
    return np.array(numbers, dtype=np.int64)


def reduce(
    add: Builder, operator: str, value: ir.Value, axes: list[int], keepdims: int = 0
) -> ir.Value:
    takes_axes_as_input = add.graph.opset_imports[""] >= (13 if operator == "ReduceSum" else 18)
    if takes_axes_as_input:
        return add(operator, value, integers(axes), keepdims=keepdims)
    return add(operator, value, axes=axes, keepdims=keepdims)


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Make every reader of `old` read `new`. If `old` is a graph output, `new` takes its name."""
    new.type, new.shape = old.type, old.shape
    if old.is_graph_output():
        name = old.name
        old.name = f"{name}_replaced"
        new.name = name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
