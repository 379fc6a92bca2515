"""Recipes: a rewrite of the graph, a change to the session's settings, or both."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from onnxd.messages import Exported

# Of the model, and the names of the recipes that have been applied to it.
Condition = Callable[[Exported, Collection[str]], object]


@dataclass(frozen=True)
class Recipe:
    name: str
    # "module:function" under worker/recipes/, and the settings that it is given.
    rewrite: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    session: dict[str, Any] = field(default_factory=dict)
    # A lossy one must meet the gate. A quantized one is not tried without enough samples for that.
    loss: Literal["exact", "half", "quantized"] = "exact"
    applies: Condition = lambda model, applied: True
    # Where it does not apply, a result gives this reason. Without one, it leaves no result.
    otherwise: Callable[[Exported], str] = lambda model: ""
    # Whether it builds on the recipes before it, or starts from the plain model.
    stacks: bool = True


def has(*operators: str) -> Condition:
    return lambda model, _: model.operators.keys() & set(operators)


def _provider_option(name: str, applies: Condition, **options: str) -> Recipe:
    return Recipe(name, session={"provider_options": options}, applies=applies)


def _already(model: Exported) -> str:
    state = "in half precision" if model.precision == "half" else model.precision
    return f"the model is already {state}"


# The first would fuse again what was unpacked; the second would quantize layers kept in float32.
_OPTIMIZERS = "SkipLayerNormFusion;WeightBiasQuantization"
_KEEP_AS_WRITTEN = {"config": {"optimization.disable_specified_optimizers": _OPTIMIZERS}}
# An earlier runtime's replay may read a host buffer that another shape has written since.
_REPLAYS = {"requires": {"min_onnxruntime": "1.32"}}
_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_FROM_FLOAT32: dict[str, Any] = {
    "applies": lambda model, _: model.precision == "float32",
    "otherwise": _already,
}

_ROWS = (
    Recipe("lowered", "lower:lower"),
    Recipe(
        "fused",
        "fusion:fuse",
        applies=lambda model, applied: (
            model.attention_blocks or has("LayerNormalization", "Sqrt", "Erf")(model, applied)
        ),
        otherwise=lambda _: "it has no attention or layer normalization",
    ),
    Recipe("fused-classic", "fusion:fuse_classic", {"model_type": "bert"}),
    Recipe(
        "unpacked",
        "unpack:unpack",
        session=_KEEP_AS_WRITTEN,
        applies=lambda model, applied: applied or has("Attention", *_SKIP_NORMS)(model, applied),
    ),
    Recipe(
        "sliced",
        "slicing:push_slices",
        applies=lambda model, applied: (
            "MatMul" in model.operators and has("Gather", "Slice")(model, applied)
        ),
    ),
    Recipe(
        "plain-norm",
        session=_KEEP_AS_WRITTEN,
        applies=lambda model, applied: (
            "LayerNormalization" in model.operators and "unpacked" not in applied
        ),
        stacks=False,
    ),
    Recipe("int8", "int8:quantize", session=_KEEP_AS_WRITTEN, loss="quantized", **_FROM_FLOAT32),
    *(
        Recipe(name, "rotated:quantize", loss="quantized")
        for name in ("int8-rotated", "int8-blocks", "int4-blocks")
    ),
    Recipe("fp16", "half:to_float16", loss="half", **_FROM_FLOAT32),
    Recipe("bf16", "half:to_bfloat16", loss="half", **_FROM_FLOAT32),
    *(
        Recipe(f"level-{level}", session={"optimization": level})
        for level in ("extended", "basic", "disabled")
    ),
    Recipe("joined", "joined:without_is_nan", applies=has("IsNaN")),
    Recipe("counted", "on_device:count_on_device", applies=has("Shape")),
    Recipe(
        "lengths",
        "on_device:mask_as_lengths",
        session={"requires": {"right_padded": "attention_mask"}},
        applies=lambda model, _: model.attention_blocks,
    ),
    Recipe("step-graph", session={"config": {"onnxd.replay_steps": "1"}} | _REPLAYS),
    Recipe("pinned", session={"pinned": True}),
    Recipe(
        "cuda-graph",
        session={"provider_options": {"enable_cuda_graph": "1"}, "pinned": True} | _REPLAYS,
    ),
    _provider_option("nhwc", has("Conv"), prefer_nhwc="1"),
    # Channels first, the fused kernel may add what an earlier run left in its output.
    _provider_option("conv-bias", lambda _, applied: "nhwc" in applied, fuse_conv_bias="1"),
    _provider_option("conv-heuristic", has("Conv"), cudnn_conv_algo_search="HEURISTIC"),
    # The kernels that may run: flash (1), memory-efficient (2), cuDNN's (8) and the unfused (16).
    _provider_option("cudnn-attention", lambda model, _: model.attention_blocks, sdpa_kernel="27"),
)
RECIPES = {row.name: row for row in _ROWS}
