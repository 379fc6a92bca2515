"""Read the modules that follow a sentence-transformers encoder from the drop's files."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxd.worker.samples.context import ASSETS, model_config, read_json
from onnxd.worker.values import Array

ACTIVATIONS = ("Identity", "Tanh", "ReLU", "Sigmoid", "SiLU", "GELU")
# In the order in which sentence-transformers joins them, each with its key in older files.
_POOLING_KEYS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_USUAL_POOLING_FOLDER = "1_Pooling"
_OTHER_MODELS = {
    "ColBERT": "it is a ColBERT, which gives a vector for each token",
    "MultiVectorEncoder": "it is a model such as ColBERT, which gives a vector for each token",
    "SparseEncoder": "it is a sparse encoder such as SPLADE, which weighs each word",
}


class UnsupportedError(Exception):
    """The message is the end of a sentence."""


@dataclass(frozen=True)
class Dense:
    weight: Array
    bias: Array
    activation: str
    # What the layer's input is multiplied by, and then added to its output.
    residual: Array | None


@dataclass(frozen=True)
class LayerNorm:
    weight: Array
    bias: Array


@dataclass(frozen=True)
class Normalize:
    pass


Step = Dense | LayerNorm | Normalize


def listed_modules() -> list[tuple[str, str]]:
    """The class and the folder of each. Only the library's own classes go by their short names."""
    return [
        (re.sub(r"^sentence_transformers\.(\w+\.)*", "", module["type"]), module["path"])
        for module in read_json("modules.json") or ()
    ]


def has_module(name: str) -> bool:
    return name in dict(listed_modules())


def saved_type() -> str | None:
    return model_config("config_sentence_transformers.json").get("model_type")


def activation(config: dict[str, Any]) -> str | None:
    """Where each release of sentence-transformers has noted a cross-encoder's."""
    places = (
        model_config("config_sentence_transformers.json").get("activation_fn"),
        (config.get("sentence_transformers") or {}).get("activation_fn"),
        config.get("sbert_ce_default_activation_function"),
    )
    return next(filter(None, places), None)


def describes_pooling() -> bool:
    """Whether the drop says how it pools, even if it lacks the details."""
    return (ASSETS / _USUAL_POOLING_FOLDER / "config.json").exists() or has_module("Pooling")


def read_modules() -> tuple[list[str], list[Step]]:
    """The pooling modes, and the steps after the pooling."""
    if reason := _OTHER_MODELS.get(saved_type() or ""):
        raise UnsupportedError(reason)
    if not (modules := listed_modules()):
        return _pooling_modes(model_config(f"{_USUAL_POOLING_FOLDER}/config.json")), []
    modes: list[str] = []
    steps: list[Step] = []
    for kind, folder in modules:
        if kind in ("Transformer", "Dropout"):
            continue
        if kind not in ("Pooling", "Dense", "LayerNorm", "Normalize"):
            raise UnsupportedError(f"onnxd does not know its module {kind}")
        config = model_config(f"{folder}/config.json")
        if not config and kind != "Normalize":
            raise UnsupportedError(f"{folder}/config.json is not in the drop")
        if kind == "Pooling" and not modes:
            modes = _pooling_modes(config)
        elif (
            kind == "Pooling" or not modes or config.get("module_input_name") == "token_embeddings"
        ):
            raise UnsupportedError(f"its module {kind} works on each token, not on a pooled vector")
        else:
            steps.append(_step(kind, folder, config))
    if not modes:
        raise UnsupportedError("it has no Pooling module")
    return modes, steps


def _pooling_modes(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [
        mode for mode, key in _POOLING_KEYS.items() if config.get(key)
    ]
    modes = [named] if isinstance(named, str) else list(named)
    if unknown := set(modes) - _POOLING_KEYS.keys():
        raise UnsupportedError(f"onnxd does not know the pooling {min(unknown)}")
    if modes:
        return modes
    # sentence-transformers' choice for a model that names no pooling.
    network = model_config()
    head = str(next(iter(network.get("architectures") or ()), ""))
    is_causal = head.endswith("ForCausalLM") and network.get("is_causal", True)
    return ["lasttoken" if is_causal and not config else "mean"]


def _step(kind: str, folder: str, config: dict[str, Any]) -> Step:
    from safetensors.numpy import load_file

    if kind == "Normalize":
        return Normalize()
    if not (path := ASSETS / folder / "model.safetensors").exists():
        raise UnsupportedError(f"its module {kind} needs {folder}/model.safetensors")
    weights = {name: array.astype(np.float32) for name, array in load_file(path).items()}
    if kind == "LayerNorm":
        return LayerNorm(weights["norm.weight"], weights["norm.bias"])
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if activation not in ACTIVATIONS:
        raise UnsupportedError(f"onnxd does not know the activation {activation} of {folder}")
    weight, residual = weights["linear.weight"].T, None
    if config.get("use_residual"):
        residual = weights.get("residual.weight", np.eye(len(weight), dtype=np.float32)).T
    bias = weights.get("linear.bias", np.zeros(weight.shape[1], np.float32))
    return Dense(weight, bias, activation, residual)
