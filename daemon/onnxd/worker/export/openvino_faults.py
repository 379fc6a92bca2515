"""Find what OpenVINO 2026.5 computes wrongly, but only on inputs that the probes may lack."""

from collections.abc import Iterable, Iterator

from onnx import NodeProto, TensorProto

from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts, Use

# Operators whose result is of the size and type of their first input, or of any of their inputs.
_CARRIES_FIRST = {
    *("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "GatherElements", "GatherND", "Pad", "CumSum", "Abs", "Neg"),
}
_CARRIES_ANY = {
    *("Add", "Sub", "Mul", "Max", "Min", "Clip", "Where", "Concat"),
    *("BitwiseAnd", "BitwiseOr", "BitwiseXor"),
}
_INTEGERS_AS_FLOATS = {"Div", "Mod", "Pow", "ReduceMax", "ReduceMin", "ReduceSum"}
_CENTRING_NORMS = {"InstanceNormalization", "GroupNormalization", "LayerNormalization"}
_MAY_OVERFLOW = {"Mul", "CumSum"}
_WIDE_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
# run.py cannot tell which rows must answer NaN. This one is found by running the source.
UNFILLED_GAPS = "the model fills only some gaps, and OpenVINO may lose the NaN of the others"


def _casts_to(node: NodeProto, *types: int) -> bool:
    return node.op_type == "Cast" and protos.attribute(node, "to", 0) in types


def _readers(facts: GraphFacts, values: Iterable[str], *types: int) -> Iterator[NodeProto]:
    """The nodes that read these values, or what is made of them while it stays of `types`."""

    def carries(use: Use) -> bool:
        is_first = use.index == 0 and use.node.op_type in _CARRIES_FIRST
        return is_first or use.node.op_type in _CARRIES_ANY or _casts_to(use.node, *types)

    return (use.node for use in facts.follow(values, carries))


def _operators_on_integer_inputs(facts: GraphFacts) -> set[str]:
    """A mask's sums are too small to lose a digit."""
    wide = (port.name for port in facts.inputs if port.type in ("int32", "int64"))
    readers = _readers(facts, (name for name in wide if "mask" not in name), *_WIDE_INTEGERS)
    return {node.op_type for node in readers}


def _rounds_inexact_number(facts: GraphFacts) -> bool:
    """It multiplies by a reciprocal in place of dividing, and computes float64 as float32.

    With a constant divisor, that shows only on an input's own values, which may lie on a grid.
    """
    uses = (use for port in facts.inputs for use in facts.uses_before_layers(port.name))
    prepared = {name for use in uses for name in use.node.output}
    inexact = (
        name
        for name, node in facts.producers.items()
        if (node.op_type == "Div" and (node.input[1] not in facts.weights or name in prepared))
        or _casts_to(node, TensorProto.DOUBLE)
    )
    return any(
        node.op_type in ("Floor", "Ceil") or _casts_to(node, *_WIDE_INTEGERS)
        for node in _readers(facts, inexact, TensorProto.FLOAT, TensorProto.DOUBLE)
    )


def centres_an_input(facts: GraphFacts) -> bool:
    """Such a model takes any offset. Its bfloat16 would round the input first, to two digits."""
    for port in facts.inputs:
        uses = facts.uses_before_layers(port.name) if port.type.startswith("float") else []
        made = {use.node.input[use.index] for use in uses}
        for node in (use.node for use in uses):
            if node.op_type in _CENTRING_NORMS or (node.op_type == "Sub" and made >= {*node.input}):
                return True
    return False


def openvino_fault(facts: GraphFacts) -> str:
    """Why OpenVINO must not run this graph, or ""."""
    if facts.has_packed_rnn:
        return "OpenVINO may ignore the lengths of a packed RNN's rows"
    on_integers = _operators_on_integer_inputs(facts)
    if on_integers & _INTEGERS_AS_FLOATS:
        return "the model divides or reduces an integer input, which OpenVINO rounds to 7 digits"
    if on_integers & _MAY_OVERFLOW:
        return "the model multiplies or adds up an integer input, which OpenVINO holds in 32 bits"
    if _rounds_inexact_number(facts):
        return "the model rounds a ratio to an integer, where OpenVINO may be off by one"
    return ""
