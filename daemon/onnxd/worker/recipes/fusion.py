"""Fuse attention and layer normalization. Each library matches what the other misses."""

from collections import Counter

import onnx_ir as ir

from onnxd.messages import Build
from onnxd.worker.graph.editing import Builder, integers
from onnxd.worker.graph.protos import LARGE
from onnxd.worker.recipes import NothingToDoError, Rewritten, modernize


def _count(model: ir.Model) -> Counter[str]:
    return Counter(node.op_type for node in model.graph.all_nodes())


def _facts(before: Counter[str], model: ir.Model) -> dict[str, object]:
    after = _count(model)
    made = {
        kind: n
        for kind, n in (after - before).items()
        if kind.endswith(("Attention", "Normalization", "Gelu", "Embedding"))
    }
    if not made:
        raise NothingToDoError("it found nothing to fuse")
    return {"fused": made}


def fuse(model: ir.Model, _: Build) -> Rewritten:
    """onnxscript's fusions, which match the graphs of PyTorch's default exporter."""
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    model = modernize(model)
    before = _count(model)
    model, _counts = optimize_for_ort(model, clear_metadata=True)
    for node in [own for own in model.graph if own.op_type == "MultiHeadAttention"]:
        # The fusion swallows a Reshape to two axes, which a Gemm behind it needs.
        result = node.outputs[0]
        if result.shape is not None and len(result.shape) == 2 and isinstance(result.shape[1], int):
            width, readers, result.shape = result.shape[1], result.uses(), None
            flat = Builder(node)("Reshape", result, integers([-1, width]))
            for reader, index in readers:
                reader.replace_input_with(index, flat)
    return model, _facts(before, model)


def fuse_classic(model: ir.Model, request: Build) -> Rewritten:
    """ONNX Runtime's own, which match traced exports such as Optimum's."""
    from onnxruntime.transformers.fusion_options import FusionOptions
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    weights = (value.const_value for value in model.graph.initializers.values())
    if sum(tensor.nbytes for tensor in weights if tensor is not None) > LARGE:
        raise NothingToDoError("this fusion cannot take a model past 2 GB")
    before, kind = _count(model), request.settings["model_type"]
    options = FusionOptions(kind)
    # The fused embedding turns the mask into a length, which is wrong for padding on the left.
    options.enable_embed_layer_norm = False
    options.use_raw_attention_mask(True)
    proto = ir.to_proto(ir.external_data.load_to_model(model))
    types = {value.name: value.dtype for value in model.graph.inputs}
    fused = optimize_by_fusion(proto, kind, optimization_options=options)
    fused.topological_sort()
    model = ir.from_proto(fused.model)
    if types != {value.name: value.dtype for value in model.graph.inputs}:
        raise NothingToDoError("this fusion would change the model's inputs")
    return model, _facts(before, model)
