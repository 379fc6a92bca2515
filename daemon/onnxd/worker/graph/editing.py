"""Save and edit graphs with onnx-ir."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes

from onnxd.worker.graph.protos import LARGE
from onnxd.worker.values import Array

MICROSOFT = "com.microsoft"


def save(model: ir.Model, path: Path) -> None:
    """One file, or past the size limit of protobuf a file and its data."""
    path.parent.mkdir(parents=True, exist_ok=True)
    weights = [v.const_value for graph in model.graphs() for v in graph.initializers.values()]
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > LARGE:
        ir.save(model, path, external_data=f"{path.name}.data")
    else:
        ir.save(ir.external_data.load_to_model(model), path)


def tidy(model: ir.Model) -> ir.Model:
    if any(node.domain == MICROSOFT for node in model.graph.all_nodes()):
        model.opset_imports.setdefault(MICROSOFT, 1)
    passes.RemoveUnusedNodesPass()(model)
    passes.TopologicalSortPass()(model)
    passes.NameFixPass()(model)
    return model


def constant(value: ir.Value | None) -> Array | None:
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def optional_input(node: ir.Node, index: int) -> ir.Value | None:
    """None if the input is left out, whether as an empty name or from the end of the list."""
    return node.inputs[index] if index < len(node.inputs) else None


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def sole_reader(value: ir.Value) -> ir.Node | None:
    readers = value.consumers()
    return readers[0] if len(readers) == 1 and not value.is_graph_output() else None


class Builder:
    """Adds nodes to a graph before `anchor`. Arrays among the inputs become initializers."""

    def __init__(self, anchor: ir.Node) -> None:
        assert anchor.graph is not None
        self.graph, self.anchor = anchor.graph, anchor

    def weight(self, array: Array | np.generic) -> ir.Value:
        taken = self.graph.initializers
        name = next(n for i in range(len(taken), 2**31) if (n := f"onnxd_weight_{i}") not in taken)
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
        domain, _, kind = operator.rpartition(".")
        if domain:
            self.graph.opset_imports.setdefault(domain, 1)
        operands = [self.weight(i) if isinstance(i, np.ndarray | np.generic) else i for i in inputs]
        node = ir.node(kind, operands, attributes, domain=domain)
        self.graph.insert_before(self.anchor, node)
        return node.outputs[0]


def integers(numbers: Sequence[int]) -> Array:
    return np.array(numbers, dtype=np.int64)


def substitute(old: ir.Value, new: ir.Value) -> None:
    """Make everything that reads `old` read `new`, under the same name if it is an output."""
    new.type, new.shape = old.type, old.shape
    if old.is_graph_output():
        name, old.name = old.name, f"{old.name}_replaced"
        new.name = name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()
