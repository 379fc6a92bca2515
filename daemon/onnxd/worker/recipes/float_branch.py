"""Put a float model into an `If` of its int8 graph, where it answers the rows that are in doubt."""

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder, integers
from onnxd.worker.graph.protos import RECHECK_BRANCH

_PREFIX = f"{RECHECK_BRANCH}/"
_MIN_NARROWED_WEIGHTS = 1024
# Twice what rounding to float16 does to numbers that lie within its range.
_MAX_ROUNDING_ERROR = 5e-4


def narrow_weights(graph: ir.Graph) -> None:
    """Store the large weights in float16. A runtime widens them again when it loads the graph."""
    add = Builder(graph[0])
    for value in list(graph.initializers.values()):
        weight = editing.constant(value)
        if weight is None or weight.dtype != np.float32 or weight.size < _MIN_NARROWED_WEIGHTS:
            continue
        with np.errstate(over="ignore", invalid="ignore"):
            narrow = weight.astype(np.float16)
            fits = np.linalg.norm(narrow - weight) <= _MAX_ROUNDING_ERROR * np.linalg.norm(weight)
        if fits and not value.is_graph_output():
            value.replace_all_uses_with(add("Cast", narrow, to=ir.DataType.FLOAT))
            del graph.initializers[value.name or ""]


def add_branch(
    model: ir.Model, exact: ir.Model, add: Builder, doubts: ir.Value, by_row: bool
) -> None:
    """Add the `If` that runs `exact` on each row whose `doubts` is above 0.

    Without `by_row`, a single value decides for the whole batch.
    """
    outputs = list(model.graph.outputs)
    again = _rerun(exact.graph, model.graph, doubts if by_row else None)
    kept = [ir.node("Identity", [output]) for output in outputs]
    unchanged = ir.Graph([], [node.outputs[0] for node in kept], nodes=kept, name="unchanged")
    condition = add("Greater", add("ReduceSum", doubts, keepdims=0), np.float32(0))
    branches = {"then_branch": again, "else_branch": unchanged}
    choice = ir.node("If", [condition], branches, num_outputs=len(outputs))
    model.graph.insert_before(add.anchor, choice)
    for index, output in enumerate(outputs):
        name, output.name = output.name, f"int8/{output.name}"
        for value in (choice.outputs[index], again.outputs[index], unchanged.outputs[index]):
            value.type, value.shape = output.type, output.shape
        choice.outputs[index].name = name
        again.outputs[index].name = f"rechecked/{name}"
        unchanged.outputs[index].name = f"unchanged/{name}"
        model.graph.outputs[index] = choice.outputs[index]
    model.functions.update(exact.functions)
    for domain, version in exact.opset_imports.items():
        model.opset_imports.setdefault(domain, version)


def _rerun(graph: ir.Graph, outer: ir.Graph, doubts: ir.Value | None) -> ir.Graph:
    """Turn the float graph into a branch, which reads the outer graph's inputs."""
    graph.name = RECHECK_BRANCH
    for value in list(graph.initializers.values()):
        value.name = f"{_PREFIX}{value.name}"
    for node in graph:
        node.name = f"{_PREFIX}{node.name}"
        for value in node.outputs:
            value.shape = None  # Its rows are fewer than those of the outer graph.
            if value.name:
                value.name = f"{_PREFIX}{value.name}"
    add = Builder(graph[0])
    given = {value.name: value for value in outer.inputs}
    rows = add("Reshape", add("NonZero", doubts), integers([-1])) if doubts else None
    for value in list(graph.inputs):
        source = given[value.name]
        picked = add("Gather", source, rows, axis=0) if rows else add("Identity", source)
        value.replace_all_uses_with(picked, replace_graph_outputs=True)
    graph.inputs.clear()
    places = add("Unsqueeze", rows, integers([1])) if rows else None
    for index, output in enumerate(graph.outputs):
        if places:
            merged = ir.node("ScatterND", [outer.outputs[index], places, output])
        else:
            merged = ir.node("Identity", [output])
        graph.append(merged)
        graph.outputs[index] = merged.outputs[0]
    return graph
