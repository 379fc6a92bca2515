"""Execution providers: their settings, their probe and their recipes."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from onnxd.catalog import openvino
from onnxd.catalog.recipes import RECIPES, Recipe
from onnxd.catalog.tasks import TASKS
from onnxd.messages import CPU, OPENVINO, Exported, Session, SessionChanges

# For models that arrive quantized. Without VNNI, signed weights saturate on some inputs, which the
# probes may not include.
_UNSIGNED_WEIGHTS = {"session.x64quantprecision": "1"}
# On the CPU provider, these pass over a NaN that PyTorch would return.
_SKIPS_NAN = {"MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"}


def _pools_away_nan(model: Exported) -> bool:
    """Not with a second input, which could mask a NaN; or a map, most of which would be valid."""
    gives_vectors = all(len(port.shape or ()) <= 2 for port in model.outputs)
    return len(model.inputs) == 1 and gives_vectors and not _SKIPS_NAN.isdisjoint(model.operators)


def required_config(provider: str, model: Exported) -> dict[str, str]:
    """The entries of a session's config without which this model could answer wrongly."""
    config = dict(_UNSIGNED_WEIGHTS) if model.precision == "quantized" else {}
    if model.nan_reaches and (provider == OPENVINO or (provider == CPU and _pools_away_nan(model))):
        config["onnxd.nan_reaches"] = json.dumps(model.nan_reaches)
    if model.non_negative:
        config["onnxd.non_negative"] = json.dumps(model.non_negative)
    return config


def _recipes(*names: str) -> tuple[Recipe, ...]:
    return tuple(RECIPES[name] for name in names)


@dataclass(frozen=True)
class Provider:
    """The defaults suit a provider that onnxd knows only by ONNX Runtime's `name` for it."""

    name: str
    # In the order in which they are tried. A task gets those that suit its workload.
    recipes: tuple[Recipe, ...] = _recipes("sliced")
    # The module under search/strategies/ that decides which recipes to combine.
    strategy: Literal["stack", "cuda", "tensorrt"] = "stack"
    # Whether it runs on ONNX Runtime, and so has optimization levels and the CPU to fall back on.
    on_onnxruntime: bool = True
    tries_levels: bool = True
    # Why it is not even tried on a model. Empty if it is.
    obstacle: Callable[[Exported], str] = lambda model: ""
    # Takes the model and the processor's features, and returns the most speedup that lossy recipes
    # can give. With this, a search ends once it cannot catch an earlier provider's winner.
    max_lossy_gain: Callable[[Exported, Collection[str]], float] | None = None
    # Whether to try cutting large batches into pieces, one for each core.
    tries_streams: bool = False
    # Such a build takes minutes, which the search's budget leaves out, and shares a timing cache.
    builds_engines: bool = False
    # Whether a configuration with no [providers.*] table uses it.
    is_default: bool = False
    # A graph with compiled nodes cannot be saved, so it ships as it is, with any cache.
    compiles: bool = True
    on_gpu: bool = False
    # Functions under worker/providers/. `probe` describes the hardware, or raises if it is absent.
    probe: str = "probe:describe_cpu"
    build: str = "engines:build_once"
    options: dict[str, str] = field(default_factory=dict)
    cache_option: str = ""
    # Takes the options of its table, and returns them as the provider names them.
    native_options: Callable[[dict[str, str]], dict[str, str]] = dict
    # How it spells false and true, and the options with which it computes in half precision.
    switches: tuple[str, str] = ("False", "True")
    half: tuple[tuple[str, str], ...] = (("precision", "FP16"),)
    # With these options it needs no device in the sandbox. None means that it always needs one.
    on_cpu_with: Mapping[str, str] | None = None
    hint: str = (
        "Check `name` and `options` in its table, and set `python` to an environment that has it."
    )


def _if_generator(model: Exported) -> str:
    if TASKS[model.task.name].workload == "steps":
        return "onnxd builds no TensorRT engine for a generator, whose cache grows with each step"
    return ""


def _note_if_half(model: Exported) -> str:
    return RECIPES["fp16"].otherwise(model) if model.precision == "half" else ""


# fp16 never pays on a CPU, but whoever drops a half-precision model looks for its result.
_NO_FP16 = Recipe("fp16", loss="half", applies=lambda *_: False, otherwise=_note_if_half)

PROVIDERS = {
    "cpu": Provider(
        CPU,
        (
            *_recipes("fused", "unpacked", "sliced"),
            _NO_FP16,
            *_recipes("int8", "int8-rotated", "int8-blocks"),
        ),
        tries_streams=True,
        is_default=True,
        compiles=False,
        on_cpu_with={},
        hint="Reinstall ONNX Runtime: only one onnxruntime package may be installed.",
    ),
    "cuda": Provider(
        "CUDAExecutionProvider",
        _recipes("nhwc", "conv-bias", "conv-heuristic", "cudnn-attention", "step-graph"),
        strategy="cuda",
        is_default=True,
        compiles=False,
        on_gpu=True,
        probe="probe:describe_gpu",
        switches=("0", "1"),
        hint="CUDA needs onnxruntime-gpu, a driver for CUDA 13, and CUDA 13 with cuDNN 9 "
        "(PyTorch's Linux wheels bring both). Check `nvidia-smi` and [providers.cuda] options.",
    ),
    "tensorrt": Provider(
        "TensorrtExecutionProvider",
        (
            Recipe(
                "fp16",
                session=SessionChanges(
                    {"trt_fp16_enable": "True", "trt_layer_norm_fp32_fallback": "True"}
                ),
                applies=RECIPES["fp16"].applies,
            ),
        ),
        strategy="tensorrt",
        obstacle=_if_generator,
        tries_levels=False,  # Each level would cost a build, and TensorRT optimizes by itself.
        builds_engines=True,
        is_default=True,
        on_gpu=True,
        probe="tensorrt:describe",
        build="tensorrt:build_engine",
        cache_option="trt_engine_cache_path",
        half=(("trt_fp16_enable", "True"), ("trt_fp16_enable", "1")),
        hint='TensorRT needs working CUDA and TensorRT 10: install onnxd\'s "tensorrt" extra, or '
        "put libnvinfer.so.10 on the library path.",
    ),
    "openvino": Provider(
        OPENVINO,
        (
            *_recipes("joined", "sliced"),
            replace(RECIPES["int8"], settings={"static": True}),
            openvino.BFLOAT16,
        ),
        on_onnxruntime=False,
        tries_levels=False,
        obstacle=openvino.obstacle,
        max_lossy_gain=openvino.max_lossy_gain,
        tries_streams=True,
        is_default=True,
        probe="probe:describe_openvino",
        options={"device_type": "CPU"},
        native_options=openvino.native_options,
        switches=("NO", "YES"),
        half=((openvino.PRECISION, "bf16"), (openvino.PRECISION, "f16")),
        on_cpu_with={"device_type": "CPU"},
        hint='Install onnxd\'s "openvino" extra, and check [providers.openvino] in config.toml. '
        "If that table sets `python`, remove that line or install openvino there.",
    ),
}


def provider_of(session: Session) -> Provider:
    known = (row for row in PROVIDERS.values() if row.name == session.provider)
    return next(known, Provider(session.provider))


def runs_on_cpu(session: Session) -> bool:
    options = provider_of(session).on_cpu_with
    return options is not None and options.items() <= session.provider_options.items()
