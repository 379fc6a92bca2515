"""The modules that follow a sentence-transformers encoder: as ONNX nodes, and in numpy to check."""

from typing import Any

import numpy as np
import onnx

from onnxd.messages import Port
from onnxd.worker.graph import protos
from onnxd.worker.samples.context import ASSETS, model_config, read_json
from onnxd.worker.values import Array

OUTPUT = "sentence_embedding"
# In the order in which sentence-transformers joins them.
_MODES = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, tuple[str, Any]] = {
    "Identity": ("Identity", np.asarray),
    "Tanh": ("Tanh", np.tanh),
    "ReLU": ("Relu", lambda values: np.maximum(values, 0)),
}


class UnsupportedError(Exception):
    pass


def _modules() -> list[tuple[str, str]]:
    """The kind and the folder of each."""
    return [
        (own["type"].rpartition(".")[2], own["path"]) for own in read_json("modules.json") or ()
    ]


def is_described() -> bool:
    """Whether the drop says how it pools, even if it lacks the details."""
    return (ASSETS / "1_Pooling/config.json").exists() or "Pooling" in dict(_modules())


def _dense(folder: str) -> tuple[str, Array, Array]:
    from safetensors.numpy import load_file

    config, path = model_config(f"{folder}/config.json"), ASSETS / folder / "model.safetensors"
    activation = config.get("activation_function", "Tanh").rpartition(".")[2]
    if not path.exists() or activation not in _ACTIVATIONS or config.get("use_residual"):
        raise UnsupportedError(f"{folder} needs a model.safetensors, and Tanh, ReLU or Identity")
    weights = {name: array.astype(np.float32) for name, array in load_file(path).items()}
    weight = weights["linear.weight"].T
    return activation, weight, weights.get("linear.bias", np.zeros(weight.shape[1], np.float32))


class Pooling:
    def __init__(self) -> None:
        """Without any modules, it takes the mean, as sentence-transformers does."""
        config = model_config("1_Pooling/config.json")
        named = config.get("pooling_mode") or [
            mode for mode, key in _MODES.items() if config.get(f"pooling_mode_{key}")
        ]
        self.modes = [named] if isinstance(named, str) else named or ["mean"]
        self.width = model_config("config_sentence_transformers.json").get("truncate_dim")
        # A dense layer's activation, weight and bias; or None, which normalizes.
        self.steps: list[tuple[str, Array, Array] | None] = []
        for kind, folder in _modules():
            if kind not in ("Transformer", "Pooling", "Dense", "Normalize", "Dropout"):
                raise UnsupportedError(f"onnxd does not know its module {kind}")
            if kind == "Pooling" and folder != "1_Pooling":
                raise UnsupportedError("its pooling is not the first step after the encoder")
            if kind in ("Pooling", "Dense") and not model_config(f"{folder}/config.json"):
                raise UnsupportedError(f"{folder}/config.json is not in the drop")
            if kind in ("Dense", "Normalize"):
                self.steps.append(_dense(folder) if kind == "Dense" else None)
        if unknown := set(self.modes) - _MODES.keys():
            raise UnsupportedError(f"onnxd does not know the pooling {min(unknown)}")

    def __str__(self) -> str:
        steps = ("a dense layer" if step else "normalized" for step in self.steps)
        return ", then ".join([f"{' and '.join(self.modes)} pooling", *steps])

    def __call__(self, tokens: Array, mask: Array) -> Array:
        rows = []
        for vectors, own in zip(tokens.astype(np.float64), mask, strict=True):
            places = np.flatnonzero(own)
            kept = vectors[places]
            ways = {
                "cls": vectors[0],
                "max": kept.max(0),
                "mean": kept.mean(0),
                "mean_sqrt_len_tokens": kept.sum(0) / len(kept) ** 0.5,
                "weightedmean": np.average(kept, 0, places + 1),
                "lasttoken": kept[-1],
            }
            rows.append(np.concatenate([ways[mode] for mode in self.modes]))
        pooled = np.array(rows)
        for step in self.steps:
            if step:
                pooled = _ACTIVATIONS[step[0]][1](pooled @ step[1] + step[2])
            else:
                pooled /= np.maximum(np.linalg.norm(pooled, axis=1, keepdims=True), 1e-12)
        return pooled[:, : self.width].astype(np.float32)

    def append_to(self, model: onnx.ModelProto, tokens: Port, mask: str) -> None:
        graph, opset = model.graph, protos.default_opset(model)

        def add(kind: str, *inputs: Any, **attributes: Any) -> str:
            name = f"onnxd_pooling_{len(graph.node)}"
            if kind in ("ReduceSum", "Unsqueeze", "ReduceMax") and opset >= (
                18 if "Max" in kind else 13
            ):
                inputs = (*inputs, np.array(attributes.pop("axes")))
            names = [own if isinstance(own, str) else f"{name}_{i}" for i, own in enumerate(inputs)]
            for own, label in zip(inputs, names, strict=True):
                if not isinstance(own, str):
                    graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(own), label))
            graph.node.append(onnx.helper.make_node(kind, names, [name], **attributes))
            return name

        def total(value: str) -> str:
            return add("ReduceSum", value, axes=[1], keepdims=0)

        vectors = add("Cast", tokens.name, to=1)
        kept = add("Unsqueeze", add("Cast", add("Cast", mask, to=9), to=1), axes=[2])

        def pool(mode: str) -> str:
            if mode == "cls":
                return add("Gather", vectors, np.int64(0), axis=1)
            if mode == "max":
                lowered = add("Add", vectors, add("Mul", add("Sub", kept, one), np.float32(1e9)))
                return add("ReduceMax", lowered, axes=[1], keepdims=0)
            weights = kept
            if mode in ("weightedmean", "lasttoken"):
                places = add("CumSum", add("Max", kept, one), np.int64(1))
                weights = add("Mul", kept, places)
            if mode == "lasttoken":
                last = add("ReduceMax", weights, axes=[1])
                weights = add("Cast", add("Equal", weights, last), to=1)
            count = add("Sqrt", total(weights)) if "sqrt" in mode else total(weights)
            return add("Div", total(add("Mul", vectors, weights)), count)

        one = np.float32(1)
        pooled, width = add("Concat", *map(pool, self.modes), axis=1), (tokens.shape or ("?",))[-1]
        width = width * len(self.modes) if isinstance(width, int) else "width"
        for step in self.steps:
            if step:
                product = add("Add", add("MatMul", pooled, step[1]), step[2])
                pooled, width = add(_ACTIVATIONS[step[0]][0], product), len(step[2])
            else:
                pooled = add("LpNormalization", pooled, axis=1)
        if self.width:
            add("Slice", pooled, *np.array([[0], [self.width], [1]]))
            width = min(self.width, width) if isinstance(width, int) else width
        graph.node[-1].output[0] = OUTPUT
        shape = [(tokens.shape or ("batch",))[0], width]
        graph.output.append(onnx.helper.make_tensor_value_info(OUTPUT, 1, shape))
