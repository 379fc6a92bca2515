"""Weights in any PyTorch container, and whole pickled modules."""

import contextlib
import importlib.util
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from onnxd.messages import SNAPSHOT, Export, StageError
from onnxd.worker.errors import explained, listed, require_trust
from onnxd.worker.export.sources import (
    architectures,
    distributed,
    features,
    leftovers,
    presets,
    run_files,
    shown,
    sniff,
    unpickle,
    weights,
    yolo,
)
from onnxd.worker.export.sources.definition import TEMPLATE, Script, builds_model
from onnxd.worker.export.sources.examples import example_inputs
from onnxd.worker.export.sources.unpickle import Inert
from onnxd.worker.export.torch.example import Example
from onnxd.worker.export.torch.flat import Flat, varied
from onnxd.worker.export.torch.torch_source import TorchSource
from onnxd.worker.inputs.dimensions import BATCH
from onnxd.worker.samples.context import model_config
from onnxd.worker.values import same

HUB_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def read_checkpoint(path: Path) -> Any:
    kind = sniff(path)
    if kind == "distributed":
        return distributed.read_distributed(path)
    hint = "Copy it again, and compare its size with the original's."
    with explained("corrupt", f"{shown(path)} is truncated or damaged", hint):
        if path.name.endswith(".index.json"):
            shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
            parts = [read_checkpoint(path.with_name(shard)) for shard in shards]
            return {key: tensor for part in parts for key, tensor in part.items()}
        if kind == "safetensors":
            return safetensors.torch.load_file(path)
        return unpickle.load_inert(path)


def open_checkpoint(request: Export, path: Path) -> TorchSource:
    checkpoint = read_checkpoint(path)
    modules = dict(_pickled_modules(checkpoint))
    has_weights = any("." in key for _, state in weights.state_dicts(checkpoint) for key in state)
    if request.weights is not None and request.weights in modules:
        place = request.weights
    elif "" in modules or (modules and not has_weights):
        if request.weights:
            held = listed([repr(key) if key else "one whole model" for key in modules])
            raise weights.not_found(shown(path), request.weights, held)
        place = next(iter(modules))
        if "ema" in modules and yolo.is_ultralytics(modules["ema"].origin[0]):
            place = "ema"  # Ultralytics predicts with the averaged model, where there is one.
    else:
        return from_weights(request, shown(path), checkpoint, request.architecture)
    source = _whole_module(request, path, place, modules[place])
    source.notes += leftovers.unused_weights_notes(checkpoint, place, list(modules))
    return source


def _definition_name(request: Export) -> str:
    drop = request.drop
    return "model.py" if "/" in drop.source else f"{drop.model}.py"


def from_weights(
    request: Export, name: str, checkpoint: Any, architecture: str | None, **arguments: Any
) -> TorchSource:
    states = weights.choose(checkpoint, request.weights, name)
    state = next(iter(states.values()))
    if not request.drop.definition and not architecture:
        raise _no_definition_error(request, name, state)
    if request.drop.definition and not architecture:
        run_files.require_same_model(request, request.drop.definition, states)
    # Plain weights of a known architecture need no code, unless a script builds a model too.
    script, definition = None, request.drop.definition
    if definition and (not architecture or request.code == "trust" or builds_model(definition)):
        script = Script(definition, request.code)
    if architecture:
        file = Path(SNAPSHOT, name)
        if architecture.startswith("timm:"):
            architecture = presets.timm_architecture(architecture, checkpoint, name)
            arguments = presets.timm_training_arguments(checkpoint) | arguments
        elif architecture.startswith("torchvision:"):
            arguments = presets.torchvision_training_arguments(architecture, checkpoint, name)
        built = architectures.build_architecture(
            architecture, state, request.code, file, checkpoint, **arguments
        )
    else:
        assert script
        built = presets.Architecture(script.call("build_model"))
    if not isinstance(built.module, torch.nn.Module):
        message = f"The model was built as {type(built.module).__name__}, not a torch.nn.Module."
        raise StageError("definition", message, "Return the module itself.")
    place, notes = weights.load_strictly(built.module, states, name)
    choices = [choice for choice, _ in weights.state_dicts(checkpoint)]
    notes += leftovers.unused_weights_notes(checkpoint, place, choices)
    example = example_inputs(request, built.module, script, built.image_size)
    if built.is_segmenter and not request.shapes and not request.preprocess.crop:
        # Its transforms keep a photo's proportions.
        example.axes = {key: {0: BATCH, 2: "height", 3: "width"} for key in example.arguments}
    if architecture and script and script.has("build_model"):
        _require_same_answers(script, built.module, states, example, name)
    if built.is_classifier and request.task == "embed":
        notes.append(features.leave_out_classifier(built.module, example, built.label_names))
        built.label_names = []
    source = TorchSource("state dict", name, request, built.module, example)
    source.notes += notes + built.notes
    hints = source.hints
    hints.label_names = built.label_names
    if source.flat.is_detector:
        presets.state_detector_transform(hints)
    elif built.image_size:
        hints.image_defaults = built.image_defaults
        hints.image_transform, hints.image_library = built.image_transform, built.image_library
        if built.is_segmenter:
            hints.task = "segment"
    hints.classifier = built.is_classifier and request.task != "embed"
    return source


def _require_same_answers(
    script: Script, module: Any, states: dict[str, weights.State], example: Example, name: str
) -> None:
    """The same weights may fit both the architecture and the script's model, as with dilation."""
    try:
        own = script.call("build_model")
        weights.load_strictly(own, states, name)
    except StageError:
        return  # The script makes no model of these weights.
    inputs = Flat(module, example).inputs
    feeds = {key: varied(tensor, shift=1) for key, tensor in inputs.items()}
    with contextlib.suppress(Exception):
        if same(*(Flat(model.eval(), example).run(feeds) for model in (module, own))):
            return
    raise StageError(
        "ambiguous",
        f"{script.name} and `architecture` make different models of {name}.",
        "If the script is right, remove `architecture`, and give the images' steps under "
        "[preprocess]. Otherwise, remove build_model() from the script.",
    )


def _no_definition_error(request: Export, name: str, state: weights.State) -> StageError:
    message = f"{name} holds weights, but nothing says what model they belong to."
    options_file = "onnxd.toml" if "/" in request.drop.source else f"{request.drop.model}.toml"
    to_add = (
        f"{_definition_name(request)} beside it, with {TEMPLATE}; or for a torchvision or "
        f'timm model add {options_file} with a line such as architecture = "torchvision:resnet50".'
    )
    hint = f"Add {to_add}"
    if "/" in request.drop.source and Path(name).name.startswith(HUB_WEIGHT_FILES):
        model_config()  # This raises if config.json is damaged, which is then the real cause.
        hint = f"For a Hugging Face model, add its config.json. Otherwise, add {to_add}"
    if matches := architectures.matching(state):
        message += f" Their keys and shapes match {listed(matches, 12)}."
        hint = (
            f'Add {options_file} beside it with the line architecture = "{matches[0]}", or with '
            "the other match that it was trained as: the same weights can compute different things."
        )
    return StageError("no-definition", message, hint)


def _pickled_modules(checkpoint: Any) -> Iterator[tuple[str, Inert]]:
    """Whole modules by key, with "model" first. The checkpoint itself has an empty key."""
    if isinstance(checkpoint, Inert) and "_modules" in checkpoint:
        yield "", checkpoint
    elif isinstance(checkpoint, Mapping):
        for key in sorted(checkpoint, key=lambda key: key != "model"):
            if isinstance(checkpoint[key], Inert) and "_modules" in checkpoint[key]:
                yield key, checkpoint[key]


def _classes(module: Inert) -> Iterator[tuple[str, str]]:
    """The Python module and the class name of this layer and of every layer inside it."""
    yield module.origin
    for child in module.get("_modules", {}).values():
        if isinstance(child, Inert):
            yield from _classes(child)


def _is_importable(python_module: str) -> bool:
    package = python_module.partition(".")[0]
    if package == "__main__":
        return False
    return package in sys.modules or importlib.util.find_spec(package) is not None


def _whole_module(request: Export, path: Path, place: str, inert: Inert) -> TorchSource:
    name, definition = shown(path), request.drop.definition
    script = Script(definition, request.code) if definition else None
    python_module, _ = inert.origin
    is_ultralytics = yolo.is_ultralytics(python_module)
    if is_ultralytics or python_module == "models.yolo":
        yolo.require_package(name, python_module)
    for python_module, class_name in _classes(inert):
        if not _is_importable(python_module) and not (script and script.has(class_name)):
            raise StageError(
                "no-definition",
                f"{name} is a whole pickled model, and its class {class_name} "
                f"(from {python_module}) is not here.",
                f"Add the class {class_name} to {definition or _definition_name(request)} "
                "beside it, with example_inputs(), which returns a tuple of tensors.",
            )
    require_trust(request.code, f"{name}, a whole pickled model,")
    with explained("corrupt", f"{name} cannot be unpickled", "Save model.state_dict() instead."):
        loaded = unpickle.load_trusted(path, script.module if script else None)
    module = loaded[place] if place else loaded
    while isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        module = module.module
    if is_ultralytics:
        train_args = loaded.get("train_args") if place else None
        return yolo.open_model(request, name, module, train_args)
    return TorchSource(
        "pickled module", name, request, module, example_inputs(request, module, script)
    )
