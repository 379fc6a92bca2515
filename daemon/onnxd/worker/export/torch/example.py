"""The arguments with which a module is run and exported."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Example:
    """Arguments by name. The first `positional` of them are passed by position."""

    arguments: dict[str, Any]
    positional: int
    # Dynamic axes by input, where the format knows them; else they are found by trial.
    axes: dict[str, dict[int, str]] | None = None
    constants: dict[str, Any] = field(default_factory=dict)


def is_detector(module: Any) -> bool:
    """One of torchvision's, which resizes and normalizes its images itself."""
    return any(type(layer).__name__ == "GeneralizedRCNNTransform" for layer in module.modules())


def parameter_names(module: Any) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        return [argument.name for argument in module.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def named(module: Any, values: tuple[Any, ...], keywords: Mapping[str, Any]) -> Example:
    names = parameter_names(module)
    names += [f"input_{i}" if len(values) > 1 else "input" for i in range(len(names), len(values))]
    return Example(dict(zip(names, values, strict=False)) | dict(keywords), len(values))
