"""Operators that the exporters lack or get wrong, written with those that they get right.

The translations apply only while a module is exported. Its reference answers come from PyTorch's
operators. Each translation has the parameter names of its operator, and returns NotImplemented to
leave a call to that operator.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onnxd.worker.export.torch.operators import (
    arithmetic,
    fourier,
    grouping,
    linear_systems,
    order,
    pooling,
    scans,
)


def operator_name(function: Any) -> str:
    """One name for an operator's function, its method, and its overload in a captured program."""
    return str(getattr(function, "__name__", "")).partition(".")[0]


def _in_place(translation: Callable[..., Any]) -> Callable[..., Any]:
    def write(input: Tensor, *arguments: Any, **keywords: Any) -> Any:
        result = translation(input, *arguments, **keywords)
        return result if result is NotImplemented else input.copy_(result)

    return write


TRANSLATIONS = (
    arithmetic.TRANSLATIONS
    | fourier.TRANSLATIONS
    | grouping.TRANSLATIONS
    | linear_systems.TRANSLATIONS
    | order.TRANSLATIONS
    | pooling.TRANSLATIONS
    | scans.TRANSLATIONS
)
TRANSLATIONS |= {f"{name}_": _in_place(function) for name, function in TRANSLATIONS.items()}
# Which calls of a common operator may need its translation. Each takes the call's arguments.
_CONDITIONS = arithmetic.CONDITIONS | pooling.CONDITIONS
_NUMPY_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def may_need_translation(name: str, arguments: Any, keywords: dict[str, Any]) -> bool:
    """A strict capture fails under `Translating`, so an ordinary call must not turn that on."""
    condition = _CONDITIONS.get(name.removesuffix("_"))
    return name in TRANSLATIONS and bool(not condition or condition(*arguments, **keywords))


def _translated(translation: Callable[..., Any], arguments: Any, keywords: dict[str, Any]) -> Any:
    """A call in a form that the translation lacks, as with `out=`, is left to the operator."""
    keywords = {_NUMPY_KEYWORDS.get(name, name): value for name, value in keywords.items()}
    try:
        inspect.signature(translation).bind(*arguments, **keywords)
    except TypeError:
        return NotImplemented
    return translation(*arguments, **keywords)


class Translating(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator_name(func), kwargs or {}
        translation = TRANSLATIONS.get(name)
        # In a captured program, these two take other arguments than the functions of their names.
        if isinstance(func, torch._ops.OpOverload) and name in ("stft", "embedding_bag"):
            translation = None
        result = _translated(translation, args, kwargs) if translation else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result
