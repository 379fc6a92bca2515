"""Read-only questions about an ONNX file, which need only the onnx package."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from onnxd.messages import Port

# Larger weights go into a data file, since protobuf and .ort are both limited to 2 GB.
MAX_SINGLE_FILE_BYTES = 1_900_000_000
# The name of the subgraph in which a recheck runs the float model.
RECHECK_BRANCH = "recheck"


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            subgraphs = [attribute.g] if attribute.HasField("g") else attribute.graphs
            for subgraph in subgraphs:
                yield from all_graphs(subgraph)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for subgraph in all_graphs(graph) for node in subgraph.node)


def all_tensors(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """Initializers and constants, by the name of their value."""
    for subgraph in all_graphs(graph):
        yield from ((tensor.name, tensor) for tensor in subgraph.initializer)
        for node in subgraph.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                yield node.output[0], node.attribute[0].t


def attribute(node: NodeProto, name: str, default: int) -> int:
    """The node's integer attribute of that name."""
    return next((entry.i for entry in node.attribute if entry.name == name), default)


def default_opset(model: onnx.ModelProto) -> int:
    for opset in model.opset_import:
        if opset.domain in ("", "ai.onnx"):
            return int(opset.version)
    return 0


def graph_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """The inputs that a caller feeds. Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def element(value_type: TypeProto) -> TypeProto.Tensor:
    """The tensor type inside any sequences, optionals and maps."""
    if value_type.HasField("sequence_type"):
        return element(value_type.sequence_type.elem_type)
    if value_type.HasField("optional_type"):
        return element(value_type.optional_type.elem_type)
    if value_type.HasField("map_type"):
        return element(value_type.map_type.value_type)
    return value_type.tensor_type


def _type_name(value_type: TypeProto) -> str:
    if value_type.HasField("sequence_type"):
        return f"sequence({_type_name(value_type.sequence_type.elem_type)})"
    if value_type.HasField("optional_type"):
        return f"optional({_type_name(value_type.optional_type.elem_type)})"
    if value_type.HasField("map_type"):
        key = _dtype_name(value_type.map_type.key_type)
        return f"map({key}, {_type_name(value_type.map_type.value_type)})"
    return _dtype_name(value_type.tensor_type.elem_type)


def _dtype_name(code: int) -> str:
    if code == TensorProto.UNDEFINED:
        return "unknown"
    if code == TensorProto.STRING:
        return "string"
    return onnx.helper.tensor_dtype_to_np_dtype(code).name


def _size_or_name(dim: onnx.TensorShapeProto.Dimension) -> int | str:
    if dim.HasField("dim_value") and dim.dim_value >= 0:
        return int(dim.dim_value)
    return dim.dim_param or "?"


def port(value: ValueInfoProto) -> Port:
    tensor = element(value.type)
    shape = tuple(map(_size_or_name, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Port(value.name, _type_name(value.type), shape)


def size_with_data(path: Path) -> int:
    """The bytes of an ONNX file and of its external data files, whatever their names."""
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    files = {path}
    for _, tensor in all_tensors(graph):
        for entry in tensor.external_data:
            if entry.key == "location":
                files.add(path.parent / entry.value)
    return sum(file.stat().st_size for file in files)
