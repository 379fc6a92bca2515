"""Images in class folders, prepared as the published method prepares them."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.messages import Preprocess, StageError
from onnxd.runtime.image_files import open_image
from onnxd.runtime.images import prepare_image
from onnxd.runtime.settings import ImageInput
from onnxd.worker.errors import brief, explained
from onnxd.worker.samples import preprocessors
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context, file_name, has_processor
from onnxd.worker.samples.image_steps import chosen_steps, processor_steps
from onnxd.worker.samples.labels import read_labels
from onnxd.worker.values import Array, Values

_JPEG, _TIFF = (".jpg", ".jpeg", ".jfif"), (".tif", ".tiff")
SUFFIXES = (*_JPEG, *_TIFF, ".png", ".bmp", ".webp", ".avif", ".gif", ".pgm", ".ppm")
# Two libraries round the same filter differently, which gives up to 0.55. Another filter, or a
# shift of one pixel, gives several levels.
_MAX_PIXEL_ERROR = 0.7
# These stay the preprocessor's when [preprocess] gives other sizes.
_STEPS_WITHOUT_OPTION = (
    "resample",
    "antialias",
    "pixel_rounding",
    "rounds_crop",
    "bgr",
    "whitens_transparent_colour",
)
_BLOCK_SIDE = 11


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    problem = f"{file_name(path)} cannot be read as an image"
    with explained("samples", problem, "Replace or remove it.", reads_samples=True):
        yield


def image_processor() -> Any:
    hint = "Save it again with processor.save_pretrained(), or use [preprocess] in the options."
    with explained("samples", "The image preprocessor does not load", hint):
        return preprocessors.load("AutoImageProcessor")


def uses_processor(given: Preprocess) -> bool:
    return given == Preprocess() and has_processor()


def made_up_picture(height: int, width: int, channels: int = 3) -> Array:
    """Coloured blocks with grain, which show a wrong filter or crop."""
    rng = np.random.default_rng(height)
    blocks = rng.integers(
        0, 224, (height // _BLOCK_SIDE + 1, width // _BLOCK_SIDE + 1, channels), np.uint8
    )
    picture = blocks.repeat(_BLOCK_SIDE, 0).repeat(_BLOCK_SIDE, 1)[:height, :width]
    return np.asarray(picture + rng.integers(0, 32, picture.shape, np.uint8))


def processed(processor: Any, image: Any) -> Values:
    """A preprocessor's own inputs for one Pillow image, without a batch axis."""
    made = processor(images=image, return_tensors="pt")
    return {name: np.asarray(value)[0] for name, value in made.items()}


def pixel_error(wanted: Array, got: Array, steps: ImageInput) -> float:
    """As a root mean square, in levels from 0 to 255."""
    level = steps.scale / np.max(np.abs(steps.std))
    return float(np.sqrt(np.mean(np.square(got - wanted.astype(np.float64)))) / level)


def pixel_difference(wanted: Array, got: Array, steps: ImageInput) -> str | None:
    if wanted.shape != got.shape:
        return f"the pixels have the shape {list(got.shape)}, not {list(wanted.shape)}"
    error = pixel_error(wanted, got, steps)
    return None if error <= _MAX_PIXEL_ERROR else f"the pixels are off by {error:.3g} in 255"


def _pixels_of_both(processor: Any, steps: ImageInput) -> Iterator[tuple[Array, Array]]:
    """The preprocessor's pixels and those of the steps, for a wide picture and a tall one."""
    for height, width in ((231, 407), (440, 253)):
        image = open_image(made_up_picture(height, width), "L" if steps.channels == 1 else "RGB")
        yield processed(processor, image)["pixel_values"], prepare_image(image, steps).pixels


def _with_closest_rounding(processor: Any, steps: ImageInput) -> ImageInput:
    """No setting tells whether a preprocessor turns the pixels into floats before it resizes."""

    def error(candidate: ImageInput) -> float:
        return sum(pixel_error(*pair, candidate) for pair in _pixels_of_both(processor, candidate))

    unrounded = replace(steps, pixel_rounding="none")
    return unrounded if error(unrounded) < error(steps) / 2 else steps


def _whitens_transparent_colour(processor: Any, steps: ImageInput) -> bool:
    """That depends on the preprocessor's class and on the release of transformers."""
    if steps.channels != 3:
        return False
    plain = open_image(np.zeros((224, 224, 3), np.uint8), "RGB")
    marked = plain.copy()
    marked.info["transparency"] = (0, 0, 0)
    return not np.array_equal(*(processed(processor, im)["pixel_values"] for im in (plain, marked)))


def repeated_steps(processor: Any, context: Context) -> ImageInput:
    """The steps that give this preprocessor's pixels. ValueError if there are none."""
    try:
        steps = processor_steps(processor, context)
        differences = (pixel_difference(*pair, steps) for pair in _pixels_of_both(processor, steps))
        difference = next(filter(None, differences), None)
    except Exception as error:  # Its settings or its results have another form than the usual.
        difference = brief(error, 100).removeprefix("ValueError: ")
    if difference:
        raise ValueError(f"onnxd cannot repeat what {type(processor).__name__} does: {difference}")
    whitens = _whitens_transparent_colour(processor, steps)
    return _with_closest_rounding(processor, replace(steps, whitens_transparent_colour=whitens))


def image_steps(context: Context, given: Preprocess) -> ImageInput:
    """The options' steps, with the preprocessor's for what they leave out.

    ValueError if that needs a preprocessor which cannot be repeated.
    """
    has_sizes = given.resize or given.crop
    if not has_processor() or (has_sizes and given.mean and given.std):
        return chosen_steps(context, given)
    own = repeated_steps(image_processor(), context)
    if given == Preprocess():
        return own
    defaults = {"resize": own.resize, "mean": own.mean, "std": own.std}
    chosen = chosen_steps(replace(context, image_defaults=defaults), given)
    if has_sizes:
        return replace(chosen, **{step: getattr(own, step) for step in _STEPS_WITHOUT_OPTION})
    return replace(own, mean=chosen.mean, std=chosen.std)


def read_images(root: Path, files: list[Path], context: Context, given: Preprocess) -> Samples:
    main_input = context.inputs[0].name
    processor = image_processor() if uses_processor(given) else None
    try:
        steps = image_steps(context, given)
    except ValueError as error:
        if not processor:
            hint = "Give `resize`, `mean` and `std` under [preprocess], or remove that table."
            raise StageError("options", f"{error}.", hint) from error
        steps = None

    def prepare(path: Path) -> Values:
        with _reading(path):
            if steps:
                pixels, mask, _ = prepare_image(path, steps)
                return {main_input: pixels, "pixel_mask": mask}
            image = open_image(path, "RGB").convert("RGB")
        # There will be no method, so users will call the preprocessor too.
        arrays = processed(processor, image)
        return {main_input: arrays["pixel_values"]} | arrays

    def feeds(picked: list[int]) -> Values:
        rows = [prepare(files[index]) for index in picked]
        if steps and steps.lone:
            return rows[0]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    if steps:
        is_batched = steps.has_fixed_size and not steps.lone
    else:
        is_batched = all(isinstance(size, int) for size in (context.inputs[0].shape or "??")[1:])
    in_folders = all(file.parent != root for file in files)
    labels = read_labels([file.parent.name for file in files], context) if in_folders else None
    identities = [hashlib.sha256(file.read_bytes()).digest() for file in files]
    return Samples(identities, feeds, labels, one_at_a_time=not is_batched, items=files)
