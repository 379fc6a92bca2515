"""Build a model from `architecture = "…"`, and name the architectures that fit bare weights."""

import difflib
import importlib.util
import inspect
import pkgutil
import re
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from onnxd.messages import CodePolicy, StageError
from onnxd.worker.errors import explained, require_trust
from onnxd.worker.export.formats import weights
from onnxd.worker.export.formats.weights import State

_SEARCH_SECONDS = 45
_COCO_CLASSES = 91
_FORMS = 'Write "torchvision:NAME", "timm:NAME" or "package.module:factory".'


@dataclass
class Architecture:
    module: torch.nn.Module
    image_size: tuple[int, ...] | None = None
    image_defaults: dict[str, Any] = field(default_factory=dict)
    label_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _torchvision(name: str, **arguments: Any) -> torch.nn.Module:
    from torchvision import models

    builder = models.get_model_builder(name)
    if "weights_backbone" in inspect.signature(builder).parameters:
        arguments["weights_backbone"] = None  # Its default would download.
    if name in ("googlenet", "inception_v3"):
        # The published weights, and all that is tuned from them, expect the inputs rescaled.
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


def _arguments(state: State, expected: State, library: str) -> dict[str, Any]:
    """The class count, and timm's input channels, where the weights differ from the default."""
    state, _ = weights.unwrap(state, expected)
    arguments: dict[str, Any] = {}
    shared = [key for key in expected if key in state and state[key].ndim == expected[key].ndim > 0]
    if resized := [key for key in shared if len(state[key]) != len(expected[key])]:
        last = resized[-1]
        if any(key.startswith(("roi_heads.", "head.classification_head.")) for key in resized):
            last = min(resized, key=lambda key: len(expected[key]))
        # A detector's head has a row for each class of each anchor.
        anchors = len(expected[last]) // _COCO_CLASSES if "classification_head" in last else 1
        arguments["num_classes"] = len(state[last]) // max(anchors, 1)
    if library == "timm":
        if expected and list(expected)[-1] not in state:
            arguments["num_classes"] = 0
        stem = next((key for key in shared if expected[key].ndim == 4), None)
        if stem and expected[stem].shape[1] == 3 != state[stem].shape[1]:
            arguments["in_chans"] = state[stem].shape[1]
    elif library == "torchvision":
        extra, absent = (
            " ".join(keys).lower()
            for keys in (state.keys() - expected.keys(), expected.keys() - state.keys())
        )
        arguments |= {"aux_loss": True} if "aux_classifier." in extra else {}
        arguments |= {"aux_logits": False} if re.search(r"aux(1|logits)\.", absent) else {}
    return arguments


def build_architecture(spec: str, state: State, policy: CodePolicy, **given: Any) -> Architecture:
    library, _, name = spec.partition(":")
    if not name:
        raise StageError("options", f'architecture = "{spec}" names no library.', _FORMS)
    with explained("architecture", f'architecture = "{spec}" cannot be built', _FORMS):
        if library not in _LIBRARIES:
            require_trust(policy, f'architecture = "{spec}"')
            factory = pkgutil.resolve_name(spec)
            count = inspect.signature(factory).parameters.get("num_classes")
            if count and count.default is count.empty:
                return Architecture(factory(num_classes=len(list(state.values())[-1])))
            module = factory()
            arguments = _arguments(state, weights.tensors_of(module), library)
            return Architecture(factory(**arguments) if arguments else module)
        if name.split(".")[0] not in (names := _names(library)):
            nearest = difflib.get_close_matches(name, names, n=3)
            hint = f"Did you mean {', '.join(nearest)}?" if nearest else _FORMS
            raise StageError("options", f'{library} has no architecture "{name}".', hint)

        def build(**arguments: Any) -> torch.nn.Module:
            return _LIBRARIES[library](name, **given | arguments)

        module = build()
        if arguments := _arguments(state, weights.tensors_of(module), library):
            module = build(**arguments)
        if library == "timm":
            return _describe_timm(module)
        return _describe_torchvision(module, name, "num_classes" not in arguments)


def _channels(module: torch.nn.Module) -> int:
    return next((m.in_channels for m in module.modules() if isinstance(m, torch.nn.Conv2d)), 3)


def _describe_timm(module: Any) -> Architecture:
    config = module.pretrained_cfg
    size = tuple(
        getattr(getattr(module, "patch_embed", None), "img_size", None) or config["input_size"][1:]
    )
    defaults = {key: config[key] for key in ("mean", "std", "interpolation") if key in config}
    sides = size if config.get("crop_mode") == "squash" else (min(size),)
    defaults |= {
        "resize": tuple(int(own / config.get("crop_pct", 1)) for own in sides),
        "crop": size,
    }
    return Architecture(module, (_channels(module), *size), defaults)


def _describe_torchvision(module: torch.nn.Module, name: str, same_head: bool) -> Architecture:
    from torchvision import models

    trained = models.get_model_weights(name).DEFAULT
    preset = trained.transforms()
    side = getattr(preset, "crop_size", [224])[0]
    defaults = {key: getattr(preset, key) for key in ("mean", "std") if hasattr(preset, key)}
    defaults |= {
        "resize": tuple(getattr(preset, "resize_size", None) or [side]),
        "crop": (side, side),
    }
    if hasattr(preset, "interpolation"):
        defaults["interpolation"] = preset.interpolation.value
    names = trained.meta.get("categories", [])
    built = Architecture(module, (3, side, side), defaults, names if same_head else [])
    if re.fullmatch(r"(\w+rcnn|retinanet)_resnet50_fpn", name):
        built.notes.append(
            "Its batch norms have eps=1e-5. torchvision sets 0 when it loads its first COCO "
            "weights: if yours were tuned from those, drop a definition that calls overwrite_eps."
        )
    if getattr(module, "transform_input", False):
        built.notes.append(
            "It was built with transform_input=True, as torchvision's own weights expect. "
            "If yours were trained from scratch without that, drop a definition instead."
        )
    return built


def _families(library: str) -> Iterator[list[str]]:
    """Names grouped by the source file that they share, and so by their kind of keys."""
    if library == "timm":
        from timm.models import model_entrypoint as builder
    else:
        from torchvision.models import get_model_builder as builder
    families: dict[str, list[str]] = {}
    for name in _names(library):
        home = builder(name).__module__
        if home.count(".") == 2 or ".detection." in home or ".segmentation." in home:
            families.setdefault(home, []).append(name)
    yield from families.values()


def matching(state: State) -> list[str]:
    """Architectures whose keys and shapes are exactly these, as far as a time limit allows."""
    if sum(tensor.numel() for tensor in state.values()) < 300_000:
        return []  # Below the smallest that either library has.
    end = time.monotonic() + _SEARCH_SECONDS
    found: list[str] = []
    words = {word for key in state for word in re.split(r"[.\d]+", key)}
    for library in filter(importlib.util.find_spec, _LIBRARIES):
        ranked = []
        for family in _families(library):
            first = _skeleton(library, min(family, key=len))
            own = {word for key in first for word in re.split(r"[.\d]+", key)}
            ranked.append((len(words & own) / len(words | own), family))
        for likeness, family in sorted(ranked, reverse=True)[:6]:
            for name in sorted(family, key=len) if likeness > 0.4 else ():
                if time.monotonic() > end:
                    return found
                if _fits(library, name, state):
                    found.append(f"{library}:{name}")
            if any(spec.startswith(library) for spec in found):
                break
    return found


def _skeleton(library: str, name: str, **arguments: Any) -> State:
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            return weights.tensors_of(_LIBRARIES[library](name, **arguments))
    except Exception:
        return {}  # A few need real tensors in order to be built.


def _fits(library: str, name: str, state: State) -> bool:
    expected = _skeleton(library, name)
    if abs(len(expected) - len(state)) > len(state) / 4:
        return False
    if arguments := _arguments(state, expected, library):
        expected = _skeleton(library, name, **arguments)
    return bool(expected) and not weights.mismatches(*weights.unwrap(state, expected), expected)
