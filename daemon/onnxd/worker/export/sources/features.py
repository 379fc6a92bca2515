"""With `task = "embed"`, a library's classifier gives its features in place of its logits."""

from typing import Any

import torch

from onnxd.messages import StageError
from onnxd.worker.export.torch.example import Example
from onnxd.worker.export.torch.flat import Flat, flatten, restoring_attributes


def leave_out_classifier(model: Any, example: Example) -> str:
    """Change the model in place, and return a note."""
    if hasattr(model, "reset_classifier"):
        model.reset_classifier(0)  # timm's own way, which knows each of its heads.
    else:
        model.set_submodule(_scoring_layer(model, example), torch.nn.Identity())
    model.register_forward_hook(lambda _, __, outputs: {"embedding": _first(outputs)})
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
    with torch.no_grad(), restoring_attributes(model):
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
        "Add a model.py whose model returns the vectors that you want.",
    )
