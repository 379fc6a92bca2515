"""A checkpoint of Ultralytics. That package is AGPL, so only the user installs it."""

import importlib.util
import os
from typing import Any

import torch

from onnxd.messages import Export, StageError
from onnxd.worker.export.source import ultralytics_images
from onnxd.worker.export.torch.example import Example
from onnxd.worker.export.torch.flat import flatten
from onnxd.worker.export.torch.torch_source import TorchSource


def is_ultralytics(python_module: str) -> bool:
    return python_module.partition(".")[0] == "ultralytics"


def require_package(name: str, python_module: str) -> None:
    """A YOLO checkpoint that is not from the ultralytics package is from YOLOv5."""
    os.environ |= {"YOLO_OFFLINE": "true", "YOLO_AUTOINSTALL": "false"}
    if not is_ultralytics(python_module):
        hint = f"Run `python export.py --weights {name} --include onnx` there, and drop that file."
        raise StageError("no-definition", f"{name} needs the code of the YOLOv5 repository.", hint)
    if not importlib.util.find_spec("ultralytics"):
        raise StageError(
            "no-definition",
            f"{name} is an Ultralytics checkpoint, and the package ultralytics is not installed.",
            f"Run `yolo export model={name} format=onnx`, and drop the .onnx file. Or install "
            "ultralytics into onnxd's environment.",
        )


class _Predictions(torch.nn.Module):
    """The model's outputs, named as Ultralytics exports them, without the loss's feature maps."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        results = self.model(images)
        predictions = results[0] if isinstance(results, tuple | list) else results
        return {f"output{index}": tensor for index, (_, tensor) in enumerate(flatten(predictions))}


def open_model(request: Export, name: str, model: Any, train_args: Any) -> TorchSource:
    size = (train_args or {}).get("imgsz", 640)
    height, width = (size, size) if isinstance(size, int) else (size[0], size[-1])
    example = Example({"images": torch.rand(1, model.yaml.get("channels", 3), height, width)}, 1)
    source = TorchSource("ultralytics", name, request, _Predictions(model), example)
    hints = source.hints
    kind = type(model).__name__.removesuffix("Model").lower()
    hints.task = {"detection": "detect", "classification": "classify"}.get(kind, kind)
    hints.label_names = [str(model.names[key]) for key in sorted(model.names)]
    hints.image_defaults = ultralytics_images(hints.task, height, width)
    source.notes.append("The feature maps that it returns for training were left out.")
    return source
