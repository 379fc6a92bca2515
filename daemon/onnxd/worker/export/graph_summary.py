"""What kind of graph an export has written."""

from collections import Counter
from pathlib import Path
from typing import Literal

import onnx

from onnxd.worker.errors import brief
from onnxd.worker.export.entry_point import GraphSummary
from onnxd.worker.export.openvino_faults import centres_an_input, openvino_fault
from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts

_QUANTIZED_OPERATORS = (
    *("QLinear", "QuantizeLinear", "DequantizeLinear", "MatMulInteger", "ConvInteger"),
    *("DynamicQuantize", "MatMulNBits", "QAttention", "QGemm"),
)


def summarize(model: onnx.ModelProto, facts: GraphFacts) -> GraphSummary:
    operators = Counter(node.op_type for node in protos.all_nodes(model.graph))
    opset = protos.default_opset(model)
    blocks = _attention_blocks(facts)
    fault, centres = openvino_fault(facts), centres_an_input(facts)
    return GraphSummary(opset, model.ir_version, operators, blocks, fault, centres)


def checker_verdict(path: Path) -> str:
    """The checker errs both ways, so its verdict is recorded and the runtime decides."""
    try:
        onnx.checker.check_model(path)
    except Exception as error:
        return brief(error, 200).removeprefix("ValidationError: ")
    return "passed"


def precision(model: onnx.ModelProto) -> Literal["float32", "half", "quantized"]:
    nodes = list(protos.all_nodes(model.graph))
    if any(node.op_type.startswith(_QUANTIZED_OPERATORS) for node in nodes):
        return "quantized"
    types = {tensor.data_type for _, tensor in protos.all_tensors(model.graph)}
    types |= {protos.element(v.type).elem_type for v in (*model.graph.input, *model.graph.output)}
    types |= {protos.attribute(node, "to", 0) for node in nodes if node.op_type == "Cast"}
    return "half" if types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16} else "float32"


def _attention_blocks(facts: GraphFacts) -> int:
    """Softmaxes that feed a product of two activations, and blocks that came fused."""

    def attends(name: str) -> bool:
        products = (use.node for use in facts.uses(name) if use.node.op_type == "MatMul")
        return any(node.input[1] not in facts.weights for node in products)

    nodes = {id(node): node for node in facts.producers.values()}.values()
    return sum(
        node.op_type.endswith("Attention")
        or (node.op_type == "Softmax" and attends(node.output[0]))
        for node in nodes
    )
