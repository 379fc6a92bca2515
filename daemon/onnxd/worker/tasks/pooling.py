"""The modules that follow a sentence-transformers encoder: as ONNX nodes, and in numpy to check."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from onnxd.messages import Port
from onnxd.worker.graph import protos
from onnxd.worker.samples.context import model_config
from onnxd.worker.tasks.base import Clues, Derive
from onnxd.worker.tasks.modules import Dense, LayerNorm, Step, UnsupportedError, read_modules
from onnxd.worker.values import Array

# The output that an embedder's graph gains, and the one that a cross-encoder's gains.
EMBEDDING, SCORES = "sentence_embedding", "scores"
_LAYER_NORM_EPSILON = np.float32(1e-5)
_ONE = np.float32(1)
# The opset from which each operator takes its axes as an input.
_AXES_AS_INPUT = {"ReduceSum": 13, "Unsqueeze": 13, "ReduceMax": 18, "ReduceMean": 18}
_ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "Identity": np.asarray,
    "Tanh": np.tanh,
    "ReLU": lambda values: np.maximum(values, 0),
    "Sigmoid": lambda values: (1 + np.tanh(values / 2)) / 2,
    "SiLU": lambda values: values * (1 + np.tanh(values / 2)) / 2,
    "GELU": lambda values: values * (1 + np.vectorize(math.erf)(values / math.sqrt(2))) / 2,
}


def add_output(name: str, clues: Clues, graph: onnx.ModelProto, notes: list[str]) -> Derive | None:
    """Pool the graph's vectors for each token into a new output, if its modules allow that."""
    assert clues.graph
    tokens, masks = clues.first(3), clues.graph.mask_inputs()
    if any(port.name == name for port in clues.outputs) or not tokens or not masks:
        return None
    try:
        pooling = Pooling()
    except UnsupportedError:  # The task's `obstacle` gives the reason.
        return None
    pooling.append_to(graph, tokens, masks[0], name)
    notes.append(f"The output {name} was added: {pooling}.")
    return lambda feeds, outputs: {name: pooling(outputs[tokens.name], feeds[masks[0]])}


def unsupported() -> str | None:
    """Why the drop's modules cannot be added to its graph."""
    try:
        read_modules()
    except UnsupportedError as error:
        return str(error)
    return None


class _Nodes:
    """Appends nodes to a graph. An input is the name of a value, or a constant."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._graph, self._opset = model.graph, protos.default_opset(model)

    def add(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        name = f"onnxd_pooling_{len(self._graph.node)}"
        if self._opset >= _AXES_AS_INPUT.get(kind, math.inf):
            inputs = (*inputs, np.array(attributes.pop("axes")))
        input_names = []
        for index, value in enumerate(inputs):
            if not isinstance(value, str):
                constant = onnx.numpy_helper.from_array(np.asarray(value), f"{name}_{index}")
                self._graph.initializer.append(constant)
                value = constant.name
            input_names.append(value)
        self._graph.node.append(onnx.helper.make_node(kind, input_names, [name], **attributes))
        return name

    def pool(self, mode: str, vectors: str, kept: str) -> str:
        """`kept` is 1 for each token and 0 for padding, with a last axis of one."""
        add = self.add
        if mode == "cls":
            return add("Gather", vectors, np.int64(0), axis=1)
        if mode == "max":
            lowered = add("Add", vectors, add("Mul", add("Sub", kept, _ONE), np.float32(1e9)))
            return add("ReduceMax", lowered, axes=[1], keepdims=0)
        weights = kept
        if mode in ("weightedmean", "lasttoken"):
            weights = add("Mul", kept, add("CumSum", kept, np.int64(1)))
        if mode == "lasttoken":
            last = add("ReduceMax", weights, axes=[1])
            is_last = add("Cast", add("Equal", weights, last), to=onnx.TensorProto.FLOAT)
            weights = add("Mul", kept, is_last)
        # An empty text may have no token at all. Its vector is then zero.
        count = add("Max", add("ReduceSum", weights, axes=[1], keepdims=0), _ONE)
        if mode == "mean_sqrt_len_tokens":
            count = add("Sqrt", count)
        total = add("ReduceSum", add("Mul", vectors, weights), axes=[1], keepdims=0)
        return add("Div", total, count)

    def activate(self, activation: str, values: str) -> str:
        add = self.add
        if activation == "SiLU":
            return add("Mul", values, add("Sigmoid", values))
        if activation == "GELU":
            erf = add("Erf", add("Div", values, np.float32(math.sqrt(2))))
            return add("Mul", add("Mul", values, add("Add", erf, _ONE)), np.float32(0.5))
        return add("Relu" if activation == "ReLU" else activation, values)

    def apply(self, step: Step, values: str) -> str:
        add = self.add
        if isinstance(step, Dense):
            product = add("Add", add("MatMul", values, step.weight), step.bias)
            result = self.activate(step.activation, product)
            if step.residual is None:
                return result
            return add("Add", result, add("MatMul", values, step.residual))
        if isinstance(step, LayerNorm):
            centred = add("Sub", values, add("ReduceMean", values, axes=[1]))
            variance = add("ReduceMean", add("Mul", centred, centred), axes=[1])
            scaled = add("Div", centred, add("Sqrt", add("Add", variance, _LAYER_NORM_EPSILON)))
            return add("Add", add("Mul", scaled, step.weight), step.bias)
        return add("LpNormalization", values, axis=1)


def _apply(step: Step, values: Array) -> Array:
    if isinstance(step, Dense):
        result = _ACTIVATIONS[step.activation](values @ step.weight + step.bias)
        return result if step.residual is None else result + values @ step.residual
    if isinstance(step, LayerNorm):
        deviation = np.sqrt(values.var(1, keepdims=True) + _LAYER_NORM_EPSILON)
        return (values - values.mean(1, keepdims=True)) / deviation * step.weight + step.bias  # type: ignore[no-any-return]
    return values / np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1e-12)  # type: ignore[no-any-return]


class Pooling:
    def __init__(self) -> None:
        self.modes, self.steps = read_modules()
        self.width = model_config("config_sentence_transformers.json").get("truncate_dim")

    def __str__(self) -> str:
        words = {Dense: "a dense layer", LayerNorm: "a layer norm"}
        steps = (words.get(type(step), "normalized") for step in self.steps)
        return ", then ".join([f"{' and '.join(self.modes)} pooling", *steps])

    def __call__(self, tokens: Array, mask: Array) -> Array:
        rows = []
        for vectors, row_mask in zip(tokens.astype(np.float64), mask, strict=True):
            kept = vectors[row_mask != 0]
            by_mode = {
                "cls": vectors[0],
                "max": kept.max(0),
                "mean": kept.mean(0),
                "mean_sqrt_len_tokens": kept.sum(0) / len(kept) ** 0.5,
                "weightedmean": np.average(kept, 0, np.arange(len(kept)) + 1),
                "lasttoken": kept[-1],
            }
            rows.append(np.concatenate([by_mode[mode] for mode in self.modes]))
        pooled = np.array(rows)
        for step in self.steps:
            pooled = _apply(step, pooled)
        return pooled[:, : self.width].astype(np.float32)

    def append_to(
        self, model: onnx.ModelProto, tokens: Port, mask: str, output: str = EMBEDDING
    ) -> None:
        nodes, floats = _Nodes(model), onnx.TensorProto.FLOAT
        vectors = nodes.add("Cast", tokens.name, to=floats)
        is_kept = nodes.add("Cast", mask, to=onnx.TensorProto.BOOL)
        kept = nodes.add("Unsqueeze", nodes.add("Cast", is_kept, to=floats), axes=[2])
        pooled = nodes.add(
            "Concat", *(nodes.pool(mode, vectors, kept) for mode in self.modes), axis=1
        )
        for step in self.steps:
            pooled = nodes.apply(step, pooled)
        if self.width:
            nodes.add("Slice", pooled, *np.array([[0], [self.width], [1]]))
        model.graph.node[-1].output[0] = output
        shape = [(tokens.shape or ("batch",))[0], self._output_width(tokens)]
        model.graph.output.append(onnx.helper.make_tensor_value_info(output, floats, shape))

    def _output_width(self, tokens: Port) -> int | str:
        token_width = (tokens.shape or ("?",))[-1]
        if layers := [step for step in self.steps if isinstance(step, Dense)]:
            width = len(layers[-1].bias)
        elif isinstance(token_width, int):
            width = token_width * len(self.modes)
        else:
            return "width"
        return min(self.width or width, width)
