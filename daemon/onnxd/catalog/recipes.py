"""Recipes: a rewrite of the graph, a change to the session's settings, or both."""

import math
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any, Literal

from onnxd.catalog.tasks import TASKS, Workload
from onnxd.messages import Exported, Level, SessionChanges

Settings = dict[str, Any]
# Takes the model and the names of the recipes already applied. The result is read as a boolean.
Condition = Callable[[Exported, Collection[str]], object]
# Takes the model, the recipe, and whether the effort is thorough. Returns settings by label.
Tunings = Callable[[Exported, "Recipe", bool], dict[str, Settings]]


@dataclass(frozen=True)
class Recipe:
    name: str
    # The rewrite, as "module:function" under worker/recipes/, and the settings passed to it.
    rewrite: str = ""
    settings: Settings = field(default_factory=dict)
    session: SessionChanges = field(default_factory=SessionChanges)
    # A lossy recipe must pass the accuracy gate. A quantized recipe is tried only if there are
    # enough samples for the gate.
    loss: Literal["exact", "half", "quantized"] = "exact"
    # Whether a recipe that is not quantized needs those samples too.
    needs_samples: bool = False

    # It is tried only on tasks with one of these workloads, and only after the recipe `follows`.
    workloads: tuple[Workload, ...] = ("batches",)
    follows: str = ""
    applies: Condition = lambda model, applied: True
    # The reason to record when the recipe does not apply. An empty reason records no result.
    otherwise: Callable[[Exported], str] = lambda model: ""
    # Of a recipe that fuses attention: another fusion to try if it leaves blocks unfused.
    fallback_fusion: "Recipe | None" = None
    # Its rewrite also gets the model as it was before any lossy recipe.
    needs_float: bool = False
    # Its graph is published as written, since the runtime's optimizer would make the file larger.
    is_final: bool = False

    # The rest is for quantized recipes. The `Quantizer`, as "module:class" under worker/recipes/.
    quantizer: str = ""
    # The settings to compare on the tuning samples, with the likeliest first.
    tunings: Tunings = lambda model, recipe, thorough: {recipe.name: {}}
    # Above this multiple of the allowed error, mixed precision gives no speedup, and is not tried.
    max_error_to_mix: float = math.inf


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


def _may_join(model: Exported, applied: Collection[str]) -> bool:
    return bool(model.attention_blocks or has("IsNaN")(model, applied))


def _may_slice(model: Exported, applied: Collection[str]) -> bool:
    return "MatMul" in model.operators and bool(has("Gather", "Slice")(model, applied))


def _why_not_float32(model: Exported) -> str:
    if model.precision == "half":
        return "the model is already in half precision"
    return f"the model is already {model.precision}"


def _can_pin(model: Exported, _: Collection[str] = ()) -> bool:
    """Whether every input and output is a plain array, which pinned memory can hold."""
    ports = (*model.inputs, *model.outputs)
    return all(_PLAIN_ARRAY_TYPE.fullmatch(port.type) for port in ports)


def _can_replay(model: Exported, _: Collection[str]) -> bool:
    """A replayed CUDA graph repeats the same kernels, shapes and random numbers."""
    varies = model.random_outputs or model.operators.keys() & _VALUE_DEPENDENT_OPERATORS
    return _can_pin(model) and not varies


def _why_no_replay(model: Exported) -> str:
    return "its work depends on chance or on its inputs' values" if _can_pin(model) else ""


def _int8_tunings(model: Exported, recipe: Recipe, thorough: bool) -> dict[str, Settings]:
    is_convolutional = "Conv" in model.operators and not model.attention_blocks
    has_norm = model.operators.keys() & {"LayerNormalization", "Sqrt"}
    changes: dict[str, Settings] = {"int8": {}}
    if is_convolutional:
        changes["int8-minmax"] = {"calibration": "minmax"}
    elif has_norm:
        changes["int8-by-row"] = {"sharing": 0}
    # Where close calls run again in float32, less error repays the time of finer arithmetic.
    has_margin = bool(TASKS[model.task.name].margin)
    usual = {"smoothing": 0.5, "calibration": "mse"}
    if recipe.settings.get("static") and not is_convolutional:  # Each layer picks its smoothing.
        return {"int8": usual | {"static_attention": not has_margin}}
    if thorough or not is_convolutional:
        changes["int8-smooth25"] = {"smoothing": 0.25}
    if thorough:
        changes["int8-unsmoothed"] = {"smoothing": 0}
    if thorough and not is_convolutional:
        changes["int8-smooth75"] = {"smoothing": 0.75}
    usual["sharing"] = 2 if has_margin else 3
    return {label: usual | changed for label, changed in changes.items()}


def _provider_option(name: str, applies: Condition, **options: str) -> Recipe:
    return Recipe(name, session=SessionChanges(provider_options=options), applies=applies)


def _rotated(name: str, rewrite: str, quantizer: str) -> Recipe:
    return Recipe(
        name,
        f"rotated:{rewrite}",
        loss="quantized",
        workloads=("steps",),
        quantizer=f"rotated:{quantizer}",
        max_error_to_mix=4,
    )


_PLAIN_ARRAY_TYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
_VALUE_DEPENDENT_OPERATORS = {
    *("If", "Loop", "Scan"),
    *("NonZero", "NonMaxSuppression", "Unique", "Compress"),
}
# SkipLayerNormFusion would fuse unpacked layer norms again, and WeightBiasQuantization would
# quantize the layers that mixed precision keeps in float32.
_DISABLED_OPTIMIZERS = "SkipLayerNormFusion;WeightBiasQuantization"
_KEEP_AS_WRITTEN = SessionChanges(
    config={"optimization.disable_specified_optimizers": _DISABLED_OPTIMIZERS}
)
# Before this release, a replayed CUDA graph may read a host buffer that a run with another shape
# has overwritten.
_SAFE_REPLAY = {"min_onnxruntime": "1.32"}
_CLASSIC_FUSION = Recipe("fused-classic", "fusion:fuse_classic", {"model_type": "bert"})

# ONNX Runtime's optimization levels below "all", which is the baseline's.
_LOWER_LEVELS: tuple[Level, ...] = ("extended", "basic", "disabled")
LEVELS = {
    level: Recipe(f"level-{level}", session=SessionChanges(optimization=level))
    for level in _LOWER_LEVELS
}

_ROWS = (
    Recipe("lowered", "lower:lower"),
    Recipe(
        "fused",
        "fusion:fuse",
        applies=_may_fuse,
        otherwise=lambda _: "it has no attention or layer normalization",
        fallback_fusion=_CLASSIC_FUSION,
    ),
    _CLASSIC_FUSION,
    Recipe(
        "unpacked",
        "unpack:unpack",
        session=_KEEP_AS_WRITTEN,
        workloads=("batches", "steps"),
        applies=_may_unpack,
    ),
    Recipe("sliced", "slicing:push_slices", applies=_may_slice),
    Recipe(
        "int8",
        "int8:quantize",
        session=_KEEP_AS_WRITTEN,
        loss="quantized",
        applies=_is_float32,
        otherwise=_why_not_float32,
        quantizer="int8:CalibratedQuantizer",
        tunings=_int8_tunings,
    ),
    Recipe("watched", "recheck:watch"),
    Recipe("recheck", "recheck:recheck", needs_float=True, is_final=True),
    _rotated("int8-rotated", "quantize_per_token", "PerTokenQuantizer"),
    _rotated("int8-blocks", "quantize_blockwise", "BlockwiseQuantizer"),
    Recipe(
        "fp16",
        "half:to_float16",
        loss="half",
        workloads=("batches", "steps"),
        applies=_is_float32,
        otherwise=_why_not_float32,
    ),
    Recipe(
        "bf16",
        "half:to_bfloat16",
        loss="half",
        workloads=("batches", "steps"),
        applies=_is_float32,
        otherwise=_why_not_float32,
    ),
    *LEVELS.values(),
    Recipe("joined", "joined:join_attention", applies=_may_join),
    Recipe("counted", "on_device:count_on_device", applies=has("Shape")),
    Recipe(
        "lengths",
        "on_device:mask_as_lengths",
        session=SessionChanges(requires={"right_padded": "attention_mask"}),
        applies=_has_attention,
    ),
    Recipe(
        "step-graph",
        session=SessionChanges(config={"onnxd.replay_steps": "1"}, requires=_SAFE_REPLAY),
        workloads=("steps",),
    ),
    Recipe("pinned", session=SessionChanges(pinned=True), applies=_can_pin),
    Recipe(
        "cuda-graph",
        session=SessionChanges({"enable_cuda_graph": "1"}, requires=_SAFE_REPLAY, pinned=True),
        applies=_can_replay,
        otherwise=_why_no_replay,
    ),
    _provider_option("nhwc", has("Conv"), prefer_nhwc="1"),
    # With NCHW, the fused kernel may add what an earlier run left in its output.
    Recipe("conv-bias", session=SessionChanges({"fuse_conv_bias": "1"}), follows="nhwc"),
    _provider_option("conv-heuristic", has("Conv"), cudnn_conv_algo_search="HEURISTIC"),
    # A sum of the kernels that may run: flash (1), memory-efficient (2), cuDNN (8), unfused (16).
    _provider_option("cudnn-attention", _has_attention, sdpa_kernel="27"),
)
RECIPES = {row.name: row for row in _ROWS}
