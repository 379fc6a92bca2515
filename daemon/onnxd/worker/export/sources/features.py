"""With `task = "embed"`, a library's classifier gives its features in place of its logits."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from onnxd.messages import StageError
from onnxd.worker.export.source import FEATURES
from onnxd.worker.export.torch.example import Example
from onnxd.worker.export.torch.flat import Flat, flatten
from onnxd.worker.samples.labels import class_names

_UNNAMED = re.compile(r"(LABEL_)?\d+")


def leave_out_classifier(model: Any, example: Example, label_names: Sequence[str] = ()) -> str:
    """Change the model in place, and return a note."""
    # Metric learning uses the same layer to make its vectors. Only names show that it has classes.
    if all(_UNNAMED.fullmatch(name) for name in class_names(label_names)):
        return (
            "It has no named classes, so its vectors are its own outputs. To embed with a "
            "classifier's features, name its classes in config.json, or drop it without its head."
        )
    if hasattr(model, "reset_classifier"):
        model.reset_classifier(0)  # timm's own way, which knows each of its heads.
    else:
        model.set_submodule(_scoring_layer(model, example), torch.nn.Identity())
    model.register_forward_hook(lambda _, __, outputs: {FEATURES: _first(outputs)})
    return "Its classifier was left out, so the output embedding holds the vectors that it read."


def _first(outputs: Any) -> torch.Tensor:
    return next(flatten(outputs))[1]


def _scoring_layer(model: torch.nn.Module, example: Example) -> str:
    """The name of the linear layer whose output the model returns."""
    names = {
        layer: name for name, layer in model.named_modules() if isinstance(layer, torch.nn.Linear)
    }
    outputs: dict[str, torch.Tensor] = {}
    hooks = [
        layer.register_forward_hook(lambda layer, _, output: outputs.update({names[layer]: output}))
        for layer in names
    ]
    flat = Flat(model.eval(), example)
    with torch.no_grad():
        logits = _first(flat.call(*flat.inputs.values()))
    for hook in hooks:
        hook.remove()
    for name, output in outputs.items():
        if output is logits:
            return name
    raise StageError(
        "options",
        f'task = "embed" leaves out a classifier\'s last linear layer, and {type(model).__name__} '
        "does not end in one.",
        "Drop its weights with a model.py that returns the vectors, and with no `architecture`.",
    )
