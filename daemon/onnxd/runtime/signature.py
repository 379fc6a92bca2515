"""Read an ONNX file's inputs, outputs and metadata, with no library and without its weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .engine import Port

# Field numbers of onnx.proto.
_MODEL_GRAPH, _MODEL_METADATA = 7, 14
_GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT = 5, 11, 12
_TENSOR_NAME = 8
_ENTRY_KEY, _ENTRY_VALUE = 1, 2
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR = 1
_TENSOR_TYPE_ELEMENT, _TENSOR_TYPE_SHAPE = 1, 2
_DIMENSION_SIZE, _DIMENSION_NAME = 1, 2
# Protobuf's wire types.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# By their number in TensorProto.DataType.
_ELEMENT_TYPES = (
    *("undefined", "float", "uint8", "int8", "uint16", "int16", "int32", "int64", "string", "bool"),
    *("float16", "double", "uint32", "uint64", "complex64", "complex128", "bfloat16"),
)
_EMPTY = memoryview(b"")


class Signature(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    metadata: dict[str, str]


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    """The number, and the position after it."""
    number = shift = 0
    while True:
        byte = message[position]
        number |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if byte < 0x80:
            return number, position


def _fields(message: memoryview) -> Iterator[tuple[int, Any]]:
    """Each field's number, with its integer or a view of its bytes."""
    position = 0
    while position < len(message):
        tag, position = _varint(message, position)
        field, wire_type = tag >> 3, tag & 7
        if wire_type == _VARINT:
            number, position = _varint(message, position)
            yield field, number
            continue
        if wire_type == _LENGTH_DELIMITED:
            length, position = _varint(message, position)
        else:
            length = _FIXED_BYTES[wire_type]
        yield field, message[position : position + length]
        position += length


def _text(fields: dict[int, Any], field: int) -> str:
    return str(fields.get(field, _EMPTY), "utf-8")


def _dimension(message: memoryview) -> int | str | None:
    fields = dict(_fields(message))
    size: int | None = fields.get(_DIMENSION_SIZE)
    # Some exporters write -1 for an unknown size, and a varint holds that as 2**64 - 1.
    if size is not None and size < 1 << 63:
        return size
    return _text(fields, _DIMENSION_NAME) or None


def _port(message: memoryview) -> Port:
    """A sequence, a map or a rare kind of number has the type "tensor(undefined)"."""
    value = dict(_fields(message))
    kinds = dict(_fields(value.get(_VALUE_TYPE, _EMPTY)))
    tensor = dict(_fields(kinds.get(_TYPE_TENSOR, _EMPTY)))
    number = tensor.get(_TENSOR_TYPE_ELEMENT, 0)
    element = _ELEMENT_TYPES[number if number < len(_ELEMENT_TYPES) else 0]
    shape = [_dimension(axis) for _, axis in _fields(tensor.get(_TENSOR_TYPE_SHAPE, _EMPTY))]
    return Port(_text(value, _VALUE_NAME), f"tensor({element})", shape)


def read_signature(contents: Any) -> Signature:
    """`contents` are the file's bytes, or its mapping."""
    inputs, outputs, metadata, weights = [], [], {}, set()
    graph = _EMPTY
    for field, message in _fields(memoryview(contents)):
        if field == _MODEL_GRAPH:
            graph = message
        elif field == _MODEL_METADATA:
            entry = dict(_fields(message))
            metadata[_text(entry, _ENTRY_KEY)] = _text(entry, _ENTRY_VALUE)
    for field, message in _fields(graph):
        if field == _GRAPH_INPUT:
            inputs.append(_port(message))
        elif field == _GRAPH_OUTPUT:
            outputs.append(_port(message))
        elif field == _GRAPH_INITIALIZER:
            weights.add(_text(dict(_fields(message)), _TENSOR_NAME))
    # Old files list their weights among the inputs.
    return Signature([port for port in inputs if port.name not in weights], outputs, metadata)
