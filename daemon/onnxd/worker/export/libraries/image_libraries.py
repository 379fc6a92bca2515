"""transformers, timm and torchvision, as each answers an image's file."""

import functools
import io
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.runtime.settings import DetectSettings, ItemSettings, SegmentSettings
from onnxd.worker.export.libraries import media
from onnxd.worker.export.libraries.base import Library, Subject
from onnxd.worker.export.source import FEATURES
from onnxd.worker.samples import images
from onnxd.worker.samples.context import model_config
from onnxd.worker.samples.image_steps import timm_transform
from onnxd.worker.tasks.segment import masks_by_label
from onnxd.worker.values import Array, Values

# Resizing and normalizing in float32 gives an error below this, in levels from 0 to 255.
_MAX_ERROR_OF_EQUAL_PIXELS = 1e-3
# The pixels of a very thin image are rounded differently, which may move a score this far.
_ROUNDING_TOLERANCE = 0.02
# For each task, transformers' pipeline and the heads that it takes.
_PIPELINES = {
    "classify": ("image-classification", "ForImageClassification"),
    "tag": ("image-classification", "ForImageClassification"),
    "detect": ("object-detection", "ForObjectDetection"),
    "segment": ("image-segmentation", "ForSemanticSegmentation"),
}


def open_file(item: bytes | Path) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(item if isinstance(item, bytes) else item.read_bytes()))


class Transforms(Library):
    """A library's preparation, the model, and what that library's users do with the outputs."""

    def __init__(
        self,
        name: str,
        subject: Subject,
        settings: ItemSettings,
        transform: Callable[[Any], Values],
    ) -> None:
        assert settings.image
        self.name, self._subject, self._settings = name, subject, settings
        self._steps, self._transform = settings.image, transform
        self._rounded_otherwise: set[bytes | Path] = set()

    def _load(self, item: bytes | Path) -> Any:
        """As transformers' pipelines load an image. timm and torchvision leave that to the user."""
        from PIL import ImageOps

        mode = "L" if self._steps.channels == 1 else "RGB"
        return ImageOps.exif_transpose(open_file(item)).convert(mode)

    def input_difference(self, item: Any, feeds: Values, **options: Any) -> str | None:
        wanted = self._transform(self._load(item))
        got = feeds if self._steps.lone else {name: array[0] for name, array in feeds.items()}
        has_masks = "pixel_mask" in wanted and "pixel_mask" in got
        pixels = got[self._subject.context.inputs[0].name]
        if difference := images.pixel_difference(wanted["pixel_values"], pixels, self._steps):
            return difference
        error = images.pixel_error(wanted["pixel_values"], pixels, self._steps)
        if self._steps.pixel_rounding != "pillow" and error > _MAX_ERROR_OF_EQUAL_PIXELS:
            self._rounded_otherwise.add(item)
        if has_masks and not np.array_equal(wanted["pixel_mask"], got["pixel_mask"]):
            return "pixel_mask differs"
        return None

    def tolerance(self, item: Any) -> float:
        return _ROUNDING_TOLERANCE if item in self._rounded_otherwise else 0

    def _run(self, arrays: Values) -> Values:
        pixels = arrays["pixel_values"]
        arrays = {"pixel_mask": np.ones(pixels.shape[1:])} | arrays
        arrays[self._subject.context.inputs[0].name] = pixels
        return media.run_source(self._subject, self._settings, arrays)

    def answer(self, item: Any, **options: Any) -> Any:
        image, settings = self._load(item), self._settings
        outputs = self._run(self._transform(image))
        if isinstance(settings, DetectSettings):
            boxes, scores, classes = self._detections(outputs, image)
            return [
                {
                    "label": media.label(settings, int(index)),
                    "score": float(score),
                    "box": box.tolist(),
                }
                for box, score, index in zip(boxes, scores, classes, strict=True)
            ]
        output = outputs[settings.outputs[0]]
        if isinstance(settings, SegmentSettings):
            mask = _best_classes(output, settings, image)
            return masks_by_label(mask, lambda index: media.label(settings, index))
        return media.read_plainly(self._subject.task, settings, output)

    def _detections(self, outputs: Values, image: Any) -> list[Any]:
        """Boxes, scores and classes. torchvision's detectors give them in the image's pixels."""
        return list(outputs.values())


def _best_classes(output: Array, settings: SegmentSettings, image: Any) -> Array:
    import torch

    planes = torch.tensor(output, dtype=torch.float32).movedim(settings.class_axis, 0)
    resized = torch.nn.functional.interpolate(planes[None], image.size[::-1], mode="bilinear")[0]
    if len(resized) == 1:
        return (resized[0] > (0.5 if settings.probabilities else 0)).int().numpy()
    return resized.argmax(0).numpy()


class TimmFolder(Transforms):
    """timm builds the model from the folder, and takes the transforms from what it has built."""

    def __init__(self, name: str, subject: Subject, settings: ItemSettings) -> None:
        import timm

        head = {"num_classes": 0} if settings.outputs == (FEATURES,) else {}
        self._model = timm.create_model(f"local-dir:{subject.folder}", True, **head).eval()
        transform = timm_transform(self._model)
        super().__init__(name, subject, settings, lambda image: _as_arrays(transform(image)))

    def _run(self, arrays: Values) -> Values:
        import torch

        with torch.no_grad():
            output = self._model(torch.from_numpy(arrays["pixel_values"])[None])
        return {self._settings.outputs[0]: output[0].numpy()}


def _as_arrays(pixels: Any) -> Values:
    return {"pixel_values": pixels.numpy()}


class Processor(Transforms):
    """A transformers preprocessor, for a model that no pipeline takes, such as an ONNX file."""

    def __init__(self, subject: Subject, settings: ItemSettings, name: str = "") -> None:
        self._processor = images.image_processor()
        name = media.transformers_name(name or type(self._processor).__name__)
        super().__init__(
            name, subject, settings, functools.partial(images.processed, self._processor)
        )

    def _detections(self, outputs: Values, image: Any) -> list[Any]:
        import torch

        tensors = {name: torch.tensor(array)[None] for name, array in outputs.items()}
        (found,) = self._processor.post_process_object_detection(
            types.SimpleNamespace(**tensors), threshold=0, target_sizes=[image.size[::-1]]
        )
        return [found["boxes"], found["scores"], found["labels"]]


class Pipeline(Processor):
    def __init__(self, subject: Subject, settings: ItemSettings, task: str) -> None:
        super().__init__(subject, settings, f"the {task} pipeline")
        self._pipeline = media.open_pipeline(subject, task, image_processor=self._processor)

    def answer(self, item: Any, **options: Any) -> Any:
        image = open_file(item)
        if self._subject.task == "detect":
            found = self._pipeline(image, threshold=0)
            return [entry | {"box": list(entry["box"].values())} for entry in found]
        if self._subject.task == "segment":
            masks: dict[str, Array] = {}
            for entry in self._pipeline(image, subtask="semantic"):
                masks[entry["label"]] = masks.get(entry["label"], False) | (
                    np.asarray(entry["mask"]) > 0
                )
            return masks
        return media.pipeline_scores(self._pipeline, self._subject, image)


def open_transformers(subject: Subject, settings: ItemSettings) -> Library | None:
    assert settings.image
    if isinstance(settings, DetectSettings) and "detr" not in settings.layout:
        return None  # transformers reads only DETR's outputs.
    task, head = _PIPELINES.get(subject.task, ("", ""))
    # A pipeline turns every image into colour, and gives one class to a segmenter with one score.
    has_one_mask = isinstance(settings, SegmentSettings) and len(settings.labels) == 1
    if task and media.has_head(subject, head) and settings.image.channels == 3 and not has_one_mask:
        return Pipeline(subject, settings, task)
    return Processor(subject, settings)


def open_architecture(subject: Subject, settings: ItemSettings) -> Library | None:
    """timm or torchvision, if the model is one of theirs."""
    hints = subject.source.hints
    name, transform = hints.image_library, hints.image_transform
    if subject.source.format == "timm" and "model_type" not in model_config():
        return TimmFolder(name, subject, settings)
    if not transform:
        return None
    return Transforms(name, subject, settings, lambda image: _as_arrays(transform(image)))
