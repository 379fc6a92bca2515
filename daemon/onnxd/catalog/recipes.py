"""Recipes: a rewrite of the graph, a change to the session's settings, or both."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from onnxd.messages import Exported

# Takes the model and the names of the recipes already applied. The result is read as a boolean.
Condition = Callable[[Exported, Collection[str]], object]


@dataclass(frozen=True)
class Recipe:
    name: str
    # The rewrite, as "module:function" under worker/recipes/, and the settings passed to it.
    rewrite: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    # Changes to the session's settings.
    session: dict[str, Any] = field(default_factory=dict)
    # A lossy recipe must pass the accuracy gate. A quantized recipe is tried only if there are
    # enough samples for the gate.
    loss: Literal["exact", "half", "quantized"] = "exact"
    # Of a quantized recipe: its `Quantizer`, as "module:class" under worker/recipes/.
    quantizer: str = ""
    applies: Condition = lambda model, applied: True
    # The reason to record when the recipe does not apply. An empty reason records no result.
    otherwise: Callable[[Exported], str] = lambda model: ""


def has(*operators: str) -> Condition:
    """The model has at least one of these operators."""
    return lambda model, _: model.operators.keys() & set(operators)


def _has_attention(model: Exported, _: Collection[str]) -> bool:
    return bool(model.attention_blocks)


def _is_float32(model: Exported, _: Collection[str]) -> bool:
    return model.precision == "float32"


def _may_fuse(model: Exported, applied: Collection[str]) -> bool:
    has_norm_or_gelu = has("LayerNormalization", "Sqrt", "Erf")
    return bool(model.attention_blocks or has_norm_or_gelu(model, applied))


def _may_unpack(model: Exported, applied: Collection[str]) -> bool:
    """An earlier recipe may have added fused operators that the exported model lacks."""
    has_fused = has("Attention", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
    return bool(applied or has_fused(model, applied))


def _may_slice(model: Exported, applied: Collection[str]) -> bool:
    return "MatMul" in model.operators and bool(has("Gather", "Slice")(model, applied))


def _why_not_float32(model: Exported) -> str:
    if model.precision == "half":
        return "the model is already in half precision"
    return f"the model is already {model.precision}"


def _provider_option(name: str, applies: Condition, **options: str) -> Recipe:
    return Recipe(name, session={"provider_options": options}, applies=applies)


# SkipLayerNormFusion would fuse unpacked layer norms again, and WeightBiasQuantization would
# quantize the layers that mixed precision keeps in float32.
_DISABLED_OPTIMIZERS = "SkipLayerNormFusion;WeightBiasQuantization"
_KEEP_AS_WRITTEN = {"config": {"optimization.disable_specified_optimizers": _DISABLED_OPTIMIZERS}}
# Before this release, a replayed CUDA graph may read a host buffer that a run with another shape
# has overwritten.
_NEEDS_SAFE_REPLAY = {"requires": {"min_onnxruntime": "1.32"}}

_ROWS = (
    Recipe("lowered", "lower:lower"),
    Recipe(
        "fused",
        "fusion:fuse",
        applies=_may_fuse,
        otherwise=lambda _: "it has no attention or layer normalization",
    ),
    Recipe("fused-classic", "fusion:fuse_classic", {"model_type": "bert"}),
    Recipe("unpacked", "unpack:unpack", session=_KEEP_AS_WRITTEN, applies=_may_unpack),
    Recipe("sliced", "slicing:push_slices", applies=_may_slice),
    Recipe(
        "int8",
        "int8:quantize",
        session=_KEEP_AS_WRITTEN,
        loss="quantized",
        quantizer="int8:CalibratedQuantizer",
        applies=_is_float32,
        otherwise=_why_not_float32,
    ),
    Recipe(
        "int8-rotated", "rotated:quantize", loss="quantized", quantizer="rotated:RotatedQuantizer"
    ),
    Recipe(
        "int8-blocks", "rotated:quantize", loss="quantized", quantizer="rotated:RotatedQuantizer"
    ),
    Recipe("fp16", "half:to_float16", loss="half", applies=_is_float32, otherwise=_why_not_float32),
    Recipe(
        "bf16", "half:to_bfloat16", loss="half", applies=_is_float32, otherwise=_why_not_float32
    ),
    Recipe("level-extended", session={"optimization": "extended"}),
    Recipe("level-basic", session={"optimization": "basic"}),
    Recipe("level-disabled", session={"optimization": "disabled"}),
    Recipe("joined", "joined:without_is_nan", applies=has("IsNaN")),
    Recipe("counted", "on_device:count_on_device", applies=has("Shape")),
    Recipe(
        "lengths",
        "on_device:mask_as_lengths",
        session={"requires": {"right_padded": "attention_mask"}},
        applies=_has_attention,
    ),
    Recipe("step-graph", session={"config": {"onnxd.replay_steps": "1"}} | _NEEDS_SAFE_REPLAY),
    Recipe("pinned", session={"pinned": True}),
    Recipe(
        "cuda-graph",
        session={"provider_options": {"enable_cuda_graph": "1"}, "pinned": True}
        | _NEEDS_SAFE_REPLAY,
    ),
    _provider_option("nhwc", has("Conv"), prefer_nhwc="1"),
    # Only with NHWC: with NCHW, the fused kernel may add what an earlier run left in its output.
    _provider_option("conv-bias", lambda _, applied: "nhwc" in applied, fuse_conv_bias="1"),
    _provider_option("conv-heuristic", has("Conv"), cudnn_conv_algo_search="HEURISTIC"),
    # A sum of the kernels that may run: flash (1), memory-efficient (2), cuDNN (8), unfused (16).
    _provider_option("cudnn-attention", _has_attention, sdpa_kernel="27"),
)
RECIPES = {row.name: row for row in _ROWS}
