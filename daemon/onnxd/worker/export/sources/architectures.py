"""Build a model from `architecture = "…"`, and name the architectures that fit bare weights."""

import difflib
import importlib.util
import inspect
import os
import pkgutil
import re
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from onnxd.messages import CodePolicy, StageError
from onnxd.worker.errors import explained, require_trust
from onnxd.worker.export.sources import presets, weights
from onnxd.worker.export.sources.presets import Architecture
from onnxd.worker.export.sources.weights import State

_MAX_SEARCH_SECONDS = 45
# No architecture in either library is smaller.
_MIN_PARAMETERS = 300_000
# The families to try in each library, and the share of their keys' words that must match.
_MAX_FAMILIES = 6
_MIN_FAMILY_SIMILARITY = 0.4
_COCO_CLASSES = 91
_HEAD_WEIGHT = re.compile(r"(head|head\.fc|fc|classifier)\.weight")
_SPEC_HINT = 'Write "torchvision:NAME", "timm:NAME" or "package.module:factory".'


def _torchvision(name: str, **arguments: Any) -> torch.nn.Module:
    from torchvision import models

    builder = models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        arguments["weights_backbone"] = None  # Its default would download.
    if name in ("googlenet", "inception_v3"):
        # The published weights, and any that are tuned from them, expect rescaled inputs.
        arguments = {"init_weights": False, "transform_input": True} | arguments
    module: torch.nn.Module = builder(weights=None, **arguments)
    return module


def _timm(name: str, **arguments: Any) -> torch.nn.Module:
    import timm

    module: torch.nn.Module = timm.create_model(name, pretrained=False, **arguments)
    return module


_LIBRARIES: dict[str, Callable[..., torch.nn.Module]] = {"torchvision": _torchvision, "timm": _timm}


def _names(library: str) -> list[str]:
    module = importlib.import_module("timm" if library == "timm" else "torchvision.models")
    return list(module.list_models())


def _infer_arguments(state: State, default: State, library: str) -> dict[str, Any]:
    """The builder's arguments that the weights need. `default` is what it builds without any."""
    state, _ = weights.unwrap(state, default)
    arguments: dict[str, Any] = {}
    shared = [key for key in default if key in state and state[key].ndim == default[key].ndim > 0]
    if resized := [key for key in shared if len(state[key]) != len(default[key])]:
        arguments["num_classes"] = _num_classes(state, default, resized)
    if library == "timm":
        has_no_head = default and list(default)[-1] not in state
        if has_no_head:
            arguments["num_classes"] = 0
        # Some, such as DINOv2, have no head until they are given a number of classes.
        added = [key for key in state if key not in default and _HEAD_WEIGHT.fullmatch(key)]
        if default and added and not resized:
            arguments["num_classes"] = len(state[added[-1]])
        stem = next((key for key in shared if default[key].ndim == 4), None)
        if stem and default[stem].shape[1] == 3 and state[stem].shape[1] != 3:
            arguments["in_chans"] = state[stem].shape[1]
    elif library == "torchvision":
        if any("aux_classifier." in key.lower() for key in state.keys() - default.keys()):
            arguments["aux_loss"] = True
        if any(re.search(r"aux(1|logits)\.", key.lower()) for key in default.keys() - state.keys()):
            arguments["aux_logits"] = False
    return arguments


def _num_classes(state: State, default: State, resized: list[str]) -> int:
    """`resized` has the keys whose number of rows differs from the default's."""
    head = resized[-1]
    if any(key.startswith(("roi_heads.", "head.classification_head.")) for key in resized):
        # A detector's boxes and masks may be resized too. Its class scores have the fewest rows.
        head = min(resized, key=lambda key: len(default[key]))
    if "classification_head" in head:  # This head has a row for each class of each anchor.
        anchors = max(len(default[head]) // _COCO_CLASSES, 1)
        return len(state[head]) // anchors
    return len(state[head])


def build_architecture(
    spec: str,
    state: State,
    policy: CodePolicy,
    file: Path | None = None,
    checkpoint: Any = (),
    **given: Any,
) -> Architecture:
    """`file` holds `checkpoint`, which holds `state`. `given` is for the library's builder."""
    library, _, name = spec.partition(":")
    if not name:
        raise StageError("options", f'architecture = "{spec}" names no library.', _SPEC_HINT)
    with explained("architecture", f'architecture = "{spec}" cannot be built', _SPEC_HINT):
        if library not in _LIBRARIES:
            require_trust(policy, f'architecture = "{spec}"')
            factory = pkgutil.resolve_name(spec)
            if hasattr(factory, "load_from_checkpoint") and "hyper_parameters" in checkpoint:
                return Architecture(_from_lightning(factory, file))
            return Architecture(_from_factory(factory, state, library))
        names = _names(library)
        if name.split(".")[0] not in names:
            nearest = difflib.get_close_matches(name, names, n=3)
            hint = f"Did you mean {', '.join(nearest)}?" if nearest else _SPEC_HINT
            raise StageError("options", f'{library} has no architecture "{name}".', hint)
        if library == "timm":
            return presets.describe_timm(_build_to_fit(library, name, state, given)[0])
        return _build_torchvision(name, state, file, **given)


def _build_to_fit(
    library: str, name: str, state: State, given: dict[str, Any]
) -> tuple[torch.nn.Module, dict[str, Any]]:
    """The module, and the arguments that the weights needed beyond those given."""
    build = _LIBRARIES[library]
    module = build(name, **given)
    if inferred := _infer_arguments(state, weights.tensors_of(module), library):
        module = build(name, **(given | inferred))
    return module, inferred


def _build_torchvision(
    tagged_name: str, state: State, file: Path | None, transforms: dict[str, Any] | None = None
) -> Architecture:
    """`transforms` replaces arguments of the published weights' transforms."""
    name, _, tag = tagged_name.partition(".")
    published, notes = presets.torchvision_weights(name, tag, file)
    preset, given = published.transforms(**transforms or {}), {}
    if transforms:
        notes = []  # They are no longer a guess.
    if name.startswith("vit_") and not notes:  # Its position embeddings depend on the size.
        given = {"image_size": preset.crop_size[0]}
    module, inferred = _build_to_fit("torchvision", name, state, given)
    label_names = [] if "num_classes" in inferred else published.meta.get("categories", [])
    built = presets.describe_torchvision(module, name, preset, label_names)
    built.notes += notes
    return built


def _from_lightning(module_class: Any, file: Path | None) -> Any:
    """With the checkpoint's hyperparameters, which may change the model but none of its shapes."""
    hint = "To change one, remove `architecture`, and drop a definition that builds the model."
    with (
        explained("architecture", "The checkpoint's hyperparameters make no model here", hint),
        # They may be objects, and not every Lightning has the argument that allows those.
        mock.patch.dict(os.environ, TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD="1"),
    ):
        return module_class.load_from_checkpoint(file, map_location="cpu", strict=False)


def _from_factory(factory: Callable[..., Any], state: State, package: str) -> Any:
    num_classes = inspect.signature(factory).parameters.get("num_classes")
    if num_classes and num_classes.default is num_classes.empty:
        last_tensor = list(state.values())[-1]
        return factory(num_classes=len(last_tensor))
    module = factory()
    arguments = _infer_arguments(state, weights.tensors_of(module), package)
    return factory(**arguments) if arguments else module


def _families(library: str) -> Iterator[list[str]]:
    """Architectures' names, grouped by source file. Those in one file have similar keys."""
    if library == "timm":
        from timm.models import model_entrypoint as builder
    else:
        from torchvision.models import get_model_builder as builder
    families: dict[str, list[str]] = {}
    for name in _names(library):
        python_module = builder(name).__module__
        is_top_level = python_module.count(".") == 2  # Such as timm.models.resnet.
        if is_top_level or ".detection." in python_module or ".segmentation." in python_module:
            families.setdefault(python_module, []).append(name)
    yield from families.values()


def _key_words(state: State) -> set[str]:
    return {word for key in state for word in re.split(r"[.\d]+", key)}


def _similar_families(library: str, state: State) -> list[list[str]]:
    """The families whose keys use most nearly the same words as these keys, the nearest first."""
    words = _key_words(state)
    ranked = []
    for family in _families(library):
        family_words = _key_words(_meta_state(library, min(family, key=len)))
        similarity = len(words & family_words) / len(words | family_words)
        if similarity > _MIN_FAMILY_SIMILARITY:
            ranked.append((similarity, family))
    return [family for _, family in sorted(ranked, reverse=True)[:_MAX_FAMILIES]]


def matching(state: State) -> list[str]:
    """Architectures with exactly these keys and shapes, as far as a time limit allows."""
    if sum(tensor.numel() for tensor in state.values()) < _MIN_PARAMETERS:
        return []
    deadline = time.monotonic() + _MAX_SEARCH_SECONDS
    matches: list[str] = []
    for library in filter(importlib.util.find_spec, _LIBRARIES):
        for family in _similar_families(library, state):
            for name in sorted(family, key=len):
                if time.monotonic() > deadline:
                    return matches
                if _fits(library, name, state):
                    matches.append(f"{library}:{name}")
            if any(spec.startswith(library) for spec in matches):
                break
    return matches


def _meta_state(library: str, name: str, **arguments: Any) -> State:
    """An architecture's state dict, with shapes but no data."""
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return weights.tensors_of(_LIBRARIES[library](name, **arguments))
    except Exception:
        return {}  # A few architectures need real tensors in order to be built.


def _fits(library: str, name: str, state: State) -> bool:
    expected = _meta_state(library, name)
    if abs(len(expected) - len(state)) > len(state) / 4:
        return False
    if arguments := _infer_arguments(state, expected, library):
        expected = _meta_state(library, name, **arguments)
    if not expected:
        return False
    inside, outside = weights.unwrap(state, expected)
    return not weights.mismatches(inside, outside, expected)
