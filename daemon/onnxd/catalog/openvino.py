"""What OpenVINO can run, what it may gain, and how it names its options."""

import re
from collections.abc import Collection

from onnxd.catalog.recipes import RECIPES, Recipe
from onnxd.catalog.tasks import TASKS
from onnxd.messages import Exported, SessionChanges

PRECISION = "INFERENCE_PRECISION_HINT"
# It would compute float64 as float32, and wide unsigned integers as int32.
_SUPPORTED_TYPE = re.compile(r"bool|int(8|16|32|64)|uint(8|16)|float(16|32)")
# The options of ONNX Runtime's OpenVINO provider that are properties of OpenVINO's too.
_PROPERTY_NAMES = {
    "precision": PRECISION,
    "num_of_threads": "INFERENCE_NUM_THREADS",
    "num_streams": "NUM_STREAMS",
    "device_id": "DEVICE_ID",
}
_PRECISION_NAMES = {"fp32": "f32", "accuracy": "f32", "fp16": "f16"}
# The most speedup over OpenVINO's float32, for a model with attention and for any other. Each
# lies above what int8 has been seen to give. The figures for AMX are generous guesses.
_GAINS_WITH_AMX, _GAINS_WITH_DOT_PRODUCTS, _GAINS_WITHOUT = (10, 10), (3.5, 4.2), (1.1, 2.3)
# On texts of up to this many tokens, much of its time goes to each new length, and int8 gains less.
_SHORT_TEXT_TOKENS, _GAINS_ON_SHORT_TEXTS = 48, (1.6, 4.2)
_OFFSETS_NEED_FLOAT32 = "the model centres its input, and an offset would cost bfloat16 its digits"

BFLOAT16 = Recipe(
    "bf16",
    session=SessionChanges({PRECISION: "bf16"}, requires={"cpu_features": {"avx512_bf16": True}}),
    loss="half",
    applies=lambda model, applied: (
        RECIPES["bf16"].applies(model, applied) and not model.centres_an_input
    ),
    otherwise=lambda model: _OFFSETS_NEED_FLOAT32 if model.centres_an_input else "",
    needs_samples=True,
)


def obstacle(model: Exported) -> str:
    if TASKS[model.task.name].workload == "steps":
        return "onnxd runs generators only on ONNX Runtime"
    if model.libraries:
        return "OpenVINO cannot load an operator library of ONNX Runtime's"
    for port in (*model.inputs, *model.outputs):
        if not _SUPPORTED_TYPE.fullmatch(port.type):
            return f'"{port.name}" has the type {port.type}, which OpenVINO does not compute with'
    if model.precision == "quantized":
        return "the model is already quantized, and OpenVINO would round it differently"
    if model.random_outputs or model.evidence == "none":
        return "its outputs could not prove that another runtime computes it correctly"
    return model.openvino_fault


def max_lossy_gain(model: Exported, cpu_features: Collection[str]) -> float:
    gains: tuple[float, float] = _GAINS_WITHOUT
    if "amx_int8" in cpu_features:
        gains = _GAINS_WITH_AMX
    elif {"avx512_vnni", "avx_vnni", "asimddp"}.intersection(cpu_features):
        is_short = 0 < model.sample_size <= _SHORT_TEXT_TOKENS
        gains = _GAINS_ON_SHORT_TEXTS if is_short else _GAINS_WITH_DOT_PRODUCTS
    with_attention, without_attention = gains
    return with_attention if model.attention_blocks else without_attention


def native_options(options: dict[str, str]) -> dict[str, str]:
    native = {_PROPERTY_NAMES.get(name, name): value for name, value in options.items()}
    if PRECISION in native:  # One spelling, since the search must recognize a half precision.
        precision = native[PRECISION].lower()
        native[PRECISION] = _PRECISION_NAMES.get(precision, precision)
    return native
