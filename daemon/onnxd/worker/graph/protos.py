"""Read-only questions about an ONNX file, which need only the onnx package."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto

from onnxd.messages import Port

# Past this, weights go into a data file: protobuf and .ort both stop at 2 GB.
LARGE = 1_900_000_000


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            for inner in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                yield from all_graphs(inner)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for inner in all_graphs(graph) for node in inner.node)


def all_tensors(graph: GraphProto) -> Iterator[tuple[str, TensorProto]]:
    """Initializers and constants, by the name of their value."""
    for inner in all_graphs(graph):
        yield from ((tensor.name, tensor) for tensor in inner.initializer)
        for node in inner.node:
            if node.op_type == "Constant" and node.attribute[0].HasField("t"):
                yield node.output[0], node.attribute[0].t


def attribute(node: NodeProto, name: str, default: int) -> int:
    return next((found.i for found in node.attribute if found.name == name), default)


def default_opset(model: onnx.ModelProto) -> int:
    return next((o.version for o in model.opset_import if o.domain in ("", "ai.onnx")), 0)


def graph_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in graph.initializer}
    return [value for value in graph.input if value.name not in weights]


def element(kind: TypeProto) -> TypeProto.Tensor:
    """The tensor type inside any sequences and optionals."""
    if kind.HasField("sequence_type"):
        return element(kind.sequence_type.elem_type)
    if kind.HasField("optional_type"):
        return element(kind.optional_type.elem_type)
    if kind.HasField("map_type"):
        return element(kind.map_type.value_type)
    return kind.tensor_type


def _type_name(kind: TypeProto) -> str:
    for wrapper in ("sequence", "optional"):
        if kind.HasField(f"{wrapper}_type"):
            return f"{wrapper}({_type_name(getattr(kind, f'{wrapper}_type').elem_type)})"
    if kind.HasField("map_type"):
        key = _dtype_name(kind.map_type.key_type)
        return f"map({key}, {_type_name(kind.map_type.value_type)})"
    return _dtype_name(kind.tensor_type.elem_type)


def _dtype_name(code: int) -> str:
    if code in (TensorProto.UNDEFINED, TensorProto.STRING):
        return "string" if code else "unknown"
    return onnx.helper.tensor_dtype_to_np_dtype(code).name


def port(value: ValueInfoProto) -> Port:
    tensor = element(value.type)
    dims: tuple[int | str, ...] = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    return Port(value.name, _type_name(value.type), dims if tensor.HasField("shape") else None)


def size_with_data(path: Path) -> int:
    """Of a file from anywhere, whose external data may have any name."""
    graph = onnx.load(path, format="protobuf", load_external_data=False).graph
    entries = (entry for _, tensor in all_tensors(graph) for entry in tensor.external_data)
    files = {path, *(path.parent / entry.value for entry in entries if entry.key == "location")}
    return sum(file.stat().st_size for file in files)
