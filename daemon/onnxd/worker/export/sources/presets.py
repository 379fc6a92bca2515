"""What timm and torchvision know of their architectures: sizes, transforms and class names."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from onnxd.messages import StageError
from onnxd.worker.errors import explained, listed
from onnxd.worker.export.source import Hints
from onnxd.worker.export.torch.example import is_detector
from onnxd.worker.samples.image_steps import timm_data_config, timm_defaults, timm_transform

_USUAL_SIDE = 224
_TIMM_IMAGE_ARGUMENTS = ("input_size", "mean", "std", "crop_pct", "interpolation")
_TORCHVISION_IMAGE_ARGUMENTS = ("val_resize_size", "val_crop_size", "interpolation")


@dataclass
class Architecture:
    module: torch.nn.Module
    image_size: tuple[int, ...] | None = None
    image_defaults: dict[str, Any] = field(default_factory=dict)
    # See the fields of `Hints` that have these names.
    image_transform: Any = None
    image_library: str = ""
    label_names: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def is_segmenter(self) -> bool:
        return type(self.module).__module__.startswith("torchvision.models.segmentation")

    @property
    def is_classifier(self) -> bool:
        has_head = getattr(self.module, "num_classes", 1) != 0
        finds_objects = self.is_segmenter or is_detector(self.module)
        return bool(self.image_size) and has_head and not finds_objects


def _channels(module: torch.nn.Module) -> int:
    for layer in module.modules():
        if isinstance(layer, torch.nn.Conv2d):
            return layer.in_channels
    return 3


def _imagenet_names(module: Any) -> list[str]:
    """As timm's own inference does, take a head of the size of ImageNet's for ImageNet's."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": module.num_classes})
    return list(ImageNetInfo(subset).label_descriptions()) if subset else []


def _other_architecture(name: str, trained: str, architecture: str) -> StageError:
    message = f"{name} was trained as {trained}, and the options say {architecture}."
    return StageError("weights-mismatch", message, f'Write architecture = "{trained}".')


def _timm_run(checkpoint: Any) -> Mapping[str, Any]:
    """The checkpoint if timm's train.py wrote it, and otherwise nothing."""
    is_run = isinstance(checkpoint, Mapping) and checkpoint.keys() >= {"arch", "args"}
    return checkpoint if is_run else {}


def timm_architecture(architecture: str, checkpoint: Any, name: str) -> str:
    """The one that timm's train.py recorded, whose tag sets the preprocessing."""
    recorded = _timm_run(checkpoint).get("arch")
    if not isinstance(recorded, str):
        return architecture
    with explained("architecture", "timm does not load", "Install timm."):
        import timm
    if not timm.is_model(recorded):  # It has been renamed since, or came from the hub.
        return architecture
    trained = f"timm:{recorded}"
    if trained.partition(".")[0] != architecture.partition(".")[0]:
        raise _other_architecture(name, trained, architecture)
    return architecture if "." in architecture else trained


def timm_training_arguments(checkpoint: Any) -> dict[str, Any]:
    """For timm's builder: what a checkpoint of timm's train.py says of its model and images."""
    run = _timm_run(checkpoint).get("args")
    if not isinstance(run, Mapping):
        return {}
    images = {key: run[key] for key in _TIMM_IMAGE_ARGUMENTS if run.get(key)}
    model_arguments = dict(run.get("model_kwargs") or {})
    if size := run.get("img_size") or model_arguments.get("img_size"):
        images.setdefault("input_size", (3, *((size, size) if isinstance(size, int) else size)))
    arguments = {
        "global_pool": run.get("gp"),
        "bn_eps": run.get("bn_eps"),
        "pretrained_cfg_overlay": images,
    }
    given = {key: value for key, value in arguments.items() if value}
    return given | model_arguments


def torchvision_training_arguments(architecture: str, checkpoint: Any, name: str) -> dict[str, Any]:
    """How a checkpoint of torchvision's train.py for classifiers prepared its validation images."""
    run = checkpoint.get("args") if isinstance(checkpoint, Mapping) else None
    if not isinstance(run, Mapping) or not run.keys() >= {"model", *_TORCHVISION_IMAGE_ARGUMENTS}:
        return {}
    from torchvision import models, transforms

    trained = f"torchvision:{run['model']}"
    if run["model"] in models.list_models() and trained != architecture.partition(".")[0]:
        raise _other_architecture(name, trained, architecture)
    resize, crop, interpolation = (run[key] for key in _TORCHVISION_IMAGE_ARGUMENTS)
    mode = transforms.InterpolationMode(interpolation)
    return {"transforms": {"resize_size": resize, "crop_size": crop, "interpolation": mode}}


def describe_timm(module: Any) -> Architecture:
    import timm

    config = timm_data_config(module)
    return Architecture(
        module,
        image_size=(_channels(module), *config["input_size"][1:]),
        image_defaults=timm_defaults(config),
        image_transform=timm_transform(module),
        image_library=f"timm {timm.__version__}, its model and transforms",
        label_names=_imagenet_names(module),
    )


def _torchvision_name() -> str:
    import torchvision

    return f"torchvision {torchvision.__version__}, its model and transforms"


def state_detector_transform(hints: Hints) -> None:
    """Every detector of torchvision has the same transform, which only scales the pixels."""
    from torchvision.models.detection import RetinaNet_ResNet50_FPN_Weights

    hints.image_transform = RetinaNet_ResNet50_FPN_Weights.DEFAULT.transforms()
    hints.image_library = _torchvision_name()


def torchvision_weights(name: str, tag: str, file: Path | None) -> tuple[Any, list[str]]:
    """The published weights whose transforms apply, and a note if that is a guess.

    `tag` names them, as "IMAGENET1K_V1" does. Without it they are those in `file`, or the default.
    """
    from torchvision import models

    published = models.get_model_weights(name)
    if tag:
        if tag not in published.__members__:
            message = f'torchvision has no weights "{tag}" for {name}.'
            hint = f"Write one of {listed(list(published.__members__))} after the dot."
            raise StageError("options", message, hint)
        return published[tag], []
    default = published.DEFAULT
    usual = repr(default.transforms())
    others = [weights for weights in published if repr(weights.transforms()) != usual]
    if not others:
        return default, []
    if file and file.is_file():
        with file.open("rb") as opened:
            digest = hashlib.file_digest(opened, "sha256").hexdigest()
        for weights in published:  # Each file's name ends in the start of its digest.
            if digest.startswith(Path(weights.url).stem.rpartition("-")[2]):
                return weights, []
    note = (
        f"Images are resized and cropped as for torchvision's {default.name} weights. If yours "
        f'come from others, name them, as in architecture = "torchvision:{name}.{others[0].name}".'
    )
    return default, [note]


def describe_torchvision(
    module: Any, name: str, preset: Any, label_names: list[str]
) -> Architecture:
    defaults = {key: getattr(preset, key) for key in ("mean", "std") if hasattr(preset, key)}
    resize = tuple(getattr(preset, "resize_size", None) or [_USUAL_SIDE])
    if hasattr(preset, "crop_size"):
        side = preset.crop_size[0]
        defaults |= {"resize": resize, "crop": (side, side)}
    else:
        side = resize[0]
        defaults |= {"resize": resize, "uncropped": True}
    if hasattr(preset, "interpolation"):
        defaults["interpolation"] = preset.interpolation.value
    built = Architecture(
        module, (3, side, side), defaults, preset, _torchvision_name(), label_names
    )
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
