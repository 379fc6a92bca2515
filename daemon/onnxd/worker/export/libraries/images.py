"""Images, prepared as the drop's preprocessor, its architecture or `[preprocess]` says."""

import io
from dataclasses import replace
from typing import Any

from onnxd.messages import Preprocess
from onnxd.runtime.images import prepare_image
from onnxd.runtime.settings import ImageInput, ItemSettings
from onnxd.worker.export.libraries import image_libraries, media
from onnxd.worker.export.libraries.base import Item, ItemKind, Library
from onnxd.worker.samples import images
from onnxd.worker.samples.images import made_up_picture

# A model whose input has more pixels takes seconds for an image, so it answers only a few.
_MAX_PIXELS_TO_ANSWER_ALL = 250_000
_EXIF_ORIENTATION, _TURNED_RIGHT = 0x0112, 6


def _file(height: int, width: int, mode: str = "RGB", is_turned: bool = False) -> bytes:
    from PIL import Image

    image = Image.fromarray(made_up_picture(height, width, 4 if mode == "RGBA" else 3))
    exif, file = Image.Exif(), io.BytesIO()
    if is_turned:
        exif[_EXIF_ORIENTATION] = _TURNED_RIGHT
    image = image.convert(mode)
    if mode == "P":
        image.info["transparency"] = max(image.getcolors() or ())[1]  # Its commonest colour.
    image.save(file, "PNG", exif=exif, compress_level=0)
    return file.getvalue()


class Images(ItemKind):
    def fits(self) -> bool:
        context, preprocess = self.subject.context, self.subject.request.preprocess
        first = context.inputs[0]
        says_how = images.uses_processor(preprocess) or preprocess != Preprocess()
        is_image = len(first.shape or ()) == 4 and (says_how or first.type == "uint8")
        return is_image or bool(context.image_defaults)

    def add_preparation(self, settings: ItemSettings) -> ItemSettings:
        context = self.subject.context
        steps = images.image_steps(context, self.subject.request.preprocess)
        if steps.bgr_arrays:
            context.notes.append("As in Ultralytics, predict() reads an array of pixels as BGR.")
        if steps.spans_image and (steps.crop or steps.pad_to) and self.subject.task == "segment":
            context.notes.append(
                "Its preprocessor crops or pads. As in transformers, predict() still stretches "
                "the mask over the whole image, so the two do not line up."
            )
        return replace(media.with_labels(self.subject, settings), input="image", image=steps)

    def proof_items(self, settings: ItemSettings) -> Any:
        assert settings.image
        pictures = [made_up_picture(231, 308), made_up_picture(440, 253)]
        return pictures if settings.image.has_fixed_size else pictures[:1]

    def open_library(self, settings: ItemSettings) -> Library | None:
        preprocess = self.subject.request.preprocess
        if images.uses_processor(preprocess):
            return image_libraries.open_transformers(self.subject, settings)
        if preprocess != Preprocess():  # The options overrule the library.
            return None
        return image_libraries.open_architecture(self.subject, settings)

    def items(self, settings: ItemSettings) -> list[Item]:
        steps = settings.image
        assert steps
        turned = _file(251, 333, is_turned=True)
        is_slow = prepare_image(turned, steps).mask.size > _MAX_PIXELS_TO_ANSWER_ALL
        # A segmenter's library holds a score for each class at each pixel of the photo.
        is_heavy = is_slow or self.subject.task == "segment" or not steps.resize
        items = [
            Item(turned, "an oblong photo that its EXIF data turns"),
            Item(_file(23, 30), "a small image"),
            Item(_file(1201, 1604), "a large photo", inputs_only=is_heavy),
            Item(_file(160, 160, "L"), "a grey image", inputs_only=is_slow),
            Item(_file(190, 143, "RGBA"), "an image with transparency", inputs_only=is_slow),
            Item(
                _file(97, 130, "P"),
                "an image with a transparent colour in its palette",
                inputs_only=True,
            ),
            Item(_file(61, 420), "a wide and narrow image", inputs_only=is_slow),
            Item(_file(415, 66), "a tall and narrow image", inputs_only=True),
        ]
        samples = [path for path in media.some_samples(self.subject) if _has_eight_bits(path)]
        for index, path in enumerate(samples):
            skips_model = self.subject.task == "segment" or (is_heavy and index > 0)
            items.append(Item(path, "a sample", inputs_only=skips_model))
        return [item for item in items if _fits_padding(item, steps)]


def _has_eight_bits(path: Any) -> bool:
    """The libraries clip deeper grey at 255, where the method keeps its depth."""
    return not image_libraries.open_file(path).mode.startswith(("I", "F"))


def _fits_padding(item: Item, steps: ImageInput) -> bool:
    """A preprocessor refuses an image that is larger than its `pad_size`, as the method does."""
    if not steps.pad_to:
        return True
    height, width = prepare_image(item.value, replace(steps, pad_to=None)).mask.shape
    return bool(height <= steps.pad_to[0] and width <= steps.pad_to[1])
