"""Example inputs for a PyTorch model: from its definition, its samples or its options."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from onnxd.messages import SNAPSHOT, Export, StageError
from onnxd.worker.export.sources.definition import Script
from onnxd.worker.export.torch.example import Example, is_detector, named, parameter_names
from onnxd.worker.samples.labels import COLUMNS
from onnxd.worker.samples.npz import open_arrays

_PHOTO = (480, 640)


def _from_mapping(module: Any, given: Mapping[str, Any]) -> Example:
    if set(given) <= set(parameter_names(module)):
        return Example(dict(given), 0)
    return Example(dict(given), len(given))


def example_inputs(
    request: Export, module: Any, script: Script | None, image: tuple[int, ...] | None = None
) -> Example:
    if script and script.has("example_inputs"):
        given = script.call("example_inputs")
        if isinstance(given, Mapping):
            takes_keywords = (
                set(given) <= set(parameter_names(module)) or len(parameter_names(module)) != 1
            )
            return named(module, (), given) if takes_keywords else named(module, (given,), {})
        return named(module, tuple(given) if isinstance(given, tuple | list) else (given,), {})
    samples = request.drop.samples
    if samples and samples.lower().endswith(".npz"):
        arrays = open_arrays(Path(SNAPSHOT, samples))
        arrays.pop("labels", None)
        if len(arrays) > len(takes := parameter_names(module)):
            arrays = {
                n: a for n, a in arrays.items() if n in takes or n not in (*COLUMNS, "groups")
            }
        tensors = {
            name: torch.tensor(a[:2] if a.ndim else a)
            for name, a in arrays.items()
            if a.dtype.kind in "biuf"
        }
        if len(tensors) == 1:
            return named(module, tuple(tensors.values()), {})
        return _from_mapping(module, tensors)
    if request.shapes:
        # A model that starts with a table takes indices.
        leaves = (inner for inner in module.modules() if not any(inner.children()))
        first = next(leaves, module)
        indexed = getattr(first, "original_name", type(first).__name__) == "Embedding"
        make: Any = functools.partial(torch.ones, dtype=torch.int64) if indexed else torch.randn
        return _from_mapping(
            module, {name: make(shape.opt) for name, shape in request.shapes.items()}
        )
    if image:
        size = request.preprocess.crop or request.preprocess.resize or image[1:]
        if is_detector(module):  # Its answer is a list, with an entry for each image.
            return named(module, (torch.rand(1, image[0], *_PHOTO),), {})
        return named(module, (torch.randn(2, image[0], size[0], size[-1]),), {})
    first_name = next(iter(parameter_names(module)), "input")
    raise StageError(
        "no-example",
        f"Nothing says what inputs {request.drop.source} takes.",
        f"Define example_inputs() in {request.drop.definition or 'a .py file of the same name'}, "
        f"or drop an .npz of samples, or give [shapes] in the options file, such as "
        f"{first_name} = [1, 3, 224, 224].",
    )
