"""Images and sound are prepared as each model's own library prepares them."""

import hashlib
import io
import tracemalloc
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from PIL import Image

from onnxd.messages import Port, Preprocess, StageError
from onnxd.runtime.images import prepare_image
from onnxd.runtime.resampling import resized_part
from onnxd.runtime.settings import ImageInput
from onnxd.runtime.sound import prepare_sound
from onnxd.worker.export.libraries.sounds import made_up_sound
from onnxd.worker.export.source import ultralytics_images
from onnxd.worker.samples import images, sounds
from onnxd.worker.samples.context import ASSETS, Context
from onnxd.worker.samples.image_steps import chosen_steps
from sites import assert_close
from torch_models import torch

SHAPES = [(256, 343), (299, 256), (256, 341), (500, 375), (23, 30)]


def context(defaults=None, height="height", width="width"):
    return Context(
        "samples", [Port("x", "float32", ("batch", 3, height, width))], None, defaults or {}
    )


@pytest.mark.parametrize(
    ("spec", "settings"),
    [
        ("timm:test_resnet", {"crop_pct": 0.935}),
        ("timm:test_resnet", {"crop_pct": 1.15}),
        ("timm:test_resnet", {"crop_mode": "squash"}),
        ("timm:test_resnet", {"crop_mode": "border"}),
        ("timm:test_resnet", {"input_size": (3, 96, 160)}),
        ("torchvision:squeezenet1_1", {}),
        ("torchvision:efficientnet_b0", {}),
        ("torchvision:mobilenet_v2.IMAGENET1K_V1", {}),
        ("torchvision:lraspp_mobilenet_v3_large", {}),
    ],
)
def test_the_pixels_are_the_librarys(spec, settings):
    import timm
    from torchvision import models

    from onnxd.worker.export.sources.architectures import build_architecture

    library, _, name = spec.partition(":")
    name, _, tag = name.partition(".")
    given = {"pretrained_cfg_overlay": settings} if settings else {}
    built = build_architecture(spec, {"unused": torch.ones(1)}, "refuse", **given)
    if library == "timm":
        module = timm.create_model(name, **given)
        theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    else:
        theirs = models.get_model_weights(name)[tag or "DEFAULT"].transforms()
    steps = chosen_steps(context(built.image_defaults), Preprocess())
    assert ImageInput.from_dict(steps.to_dict()) == steps
    for shape in SHAPES:
        image = Image.fromarray(images.made_up_picture(*shape))
        assert_close(prepare_image(image, steps).pixels, theirs(image))


def test_a_crop_alone_resizes_nothing():
    from torchvision import transforms

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 51, 3), np.uint8))
    steps = chosen_steps(context(height=64, width=64), Preprocess(crop=(64,)))
    wanted = transforms.ToTensor()(transforms.CenterCrop(64)(image))
    assert_close(prepare_image(image, steps)[0], wanted.numpy())


def test_a_mean_on_the_scale_of_255_is_refused():
    with pytest.raises(StageError, match="mean above 1"):
        chosen_steps(context(height=64, width=64), Preprocess(mean=(123.7, 116.3, 103.5)))


def test_torchvisions_weights_are_known_by_their_digest_or_else_noted(tmp_path):
    from onnxd.worker.export.sources.presets import torchvision_weights

    (file := tmp_path / "net.pth").write_bytes(b"tuned")
    weights, (note,) = torchvision_weights("resnet50", "", file)
    assert weights.name == "IMAGENET1K_V2" and "torchvision:resnet50.IMAGENET1K_V1" in note
    with mock.patch.object(hashlib, "file_digest") as digest:
        digest().hexdigest.return_value = "0676ba61" + "0" * 56
        weights, notes = torchvision_weights("resnet50", "", file)
    assert (weights.name, notes) == ("IMAGENET1K_V1", [])


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("ConvNext", {"size": {"shortest_edge": 64}}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("EfficientNet", {"rescale_offset": True, "resample": 0}),
        ("Yolos", {"size": {"shortest_edge": 100, "longest_edge": 130}}),
        (
            "Detr",
            {"size": {"max_height": 80, "max_width": 90}, "pad_size": {"height": 96, "width": 96}},
        ),
        ("RfDetr", {}),
        ("DINOv3ViT", {}),
        ("PPLCNet", {}),
        (
            "DPT",
            {
                "keep_aspect_ratio": True,
                "ensure_multiple_of": 14,
                "do_pad": True,
                "size_divisor": 32,
            },
        ),
        ("ViT", {"do_resize": False, "do_rescale": False}),
    ],
)
def test_the_pixels_are_the_preprocessors(name, settings):
    import transformers

    processor = getattr(transformers, f"{name}ImageProcessor")(**settings)
    steps = images.repeated_steps(processor, context())
    for shape in SHAPES:
        image = Image.fromarray(images.made_up_picture(*shape))
        wanted, got = images.processed(processor, image), prepare_image(image, steps)
        assert images.pixel_error(wanted["pixel_values"], got.pixels, steps) < 1e-3
        assert np.array_equal(wanted.get("pixel_mask", got.mask), got.mask)


@pytest.mark.parametrize(("resample", "name"), [(1, "lanczos"), (2, "bilinear"), (3, "bicubic")])
def test_a_resize_rounds_as_pytorch_does(resample, name):
    rng = np.random.default_rng(resample)
    steps = chosen_steps(context(), Preprocess(resize=(8, 8)))
    steps = replace(steps, resample=resample, pixel_rounding="pytorch")
    for _ in range(40):
        *shape, height, width = np.geomspace(1, 400, 100).astype(int)[rng.integers(100, size=4)]
        pixels = rng.integers(0, 256, (*shape, rng.choice([1, 3])), np.uint8)
        planes = torch.from_numpy(pixels).permute(2, 0, 1)[None]
        wanted = torch.nn.functional.interpolate(planes, (height, width), mode=name, antialias=True)
        columns, rows = range(width // 4, width), range(height - height // 3)
        image = Image.fromarray(pixels if pixels.shape[2] == 3 else pixels[..., 0])
        got = np.atleast_3d(resized_part(image, (width, height), columns, rows, steps))
        assert np.array_equal(got, wanted[0].permute(1, 2, 0)[: rows.stop, columns.start :])


def test_a_preprocessor_that_does_more_is_refused():
    import transformers

    with pytest.raises(ValueError, match="cannot repeat what PerceiverImageProcessor"):
        images.repeated_steps(transformers.PerceiverImageProcessor(), context())


def test_a_letterbox_resizes_as_opencv_does_and_reads_arrays_as_bgr():
    import cv2

    defaults, rng = ultralytics_images("detect", 64, 64, 8), np.random.default_rng(0)
    steps = chosen_steps(context(defaults, 64, 64), Preprocess())
    for shape in [*rng.integers(8, 300, (30, 2)), (128, 128), (120, 384)]:
        pixels = rng.integers(0, 256, (*shape, 3), np.uint8)
        height, width = (round(side * (64 / max(shape))) for side in shape)
        top, left = (64 - height) // 2, (64 - width) // 2
        wanted = np.full((64, 64, 3), 114)
        wanted[top : top + height, left : left + width] = cv2.resize(pixels, (width, height))
        for item in (Image.fromarray(pixels), pixels[..., ::-1]):
            got = prepare_image(item, steps).pixels.transpose(1, 2, 0) * 255
            assert np.abs(got - wanted).max() < 1e-3
    any_size = chosen_steps(context(defaults), Preprocess())
    assert prepare_image(pixels, any_size).pixels.shape == (3, 24, 64)


@pytest.mark.parametrize("pixel_rounding", ["pillow", "pytorch"])
def test_a_thin_image_is_cropped_without_being_enlarged_whole(pixel_rounding):
    steps = chosen_steps(context(), Preprocess(resize=(256,), crop=(224,)))
    steps = replace(steps, pixel_rounding=pixel_rounding)
    ramp = np.linspace(0, 255, 1000).astype(np.uint8)[None]
    tracemalloc.start()
    pixels = prepare_image(ramp, steps).pixels
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6 and np.abs(pixels - 0.5).max() < 0.01
    with pytest.raises(ValueError, match="too thin"):
        prepare_image(ramp, replace(steps, crop=None))


def huge_png():
    Image.new("1", (10_000, 10_000)).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (huge_png, "too large"),
        (lambda: np.full((9, 9, 3), 200.0), "floats from 0 to 1"),
        (lambda: Image.new("F", (9, 9), 200), "which value is white"),
        (lambda: Image.new("I", (9, 9), 200), "which value is white"),
        (lambda: np.zeros((0, 9, 3), np.uint8), "empty"),
        (lambda: io.StringIO("photo"), "rb"),
    ],
)
def test_a_wrong_image_is_refused_with_the_reason(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        prepare_image(make(), chosen_steps(context(), Preprocess(resize=(8, 8))))


@pytest.mark.parametrize("name", ["Whisper", "SeamlessM4T"])
def test_the_spectrogram_is_the_extractors(name):
    import transformers

    extractor = getattr(transformers, f"{name}FeatureExtractor")()
    for seconds in (0.5, 0.51):  # An even and an odd number of frames.
        audio = made_up_sound(seconds, 0.1, 16_000)
        features, _ = prepare_sound(audio, sounds.extractor_steps(extractor))
        assert_close(features, sounds.extracted(extractor, audio)["input_features"][0])


@pytest.mark.parametrize(
    ("given", "settings"),
    [
        ({"resize": (24, 24)}, {"size": {"height": 24, "width": 24}}),
        ({"mean": (0.2, 0.3, 0.4)}, {"image_mean": [0.2, 0.3, 0.4]}),
    ],
)
def test_the_preprocessor_supplies_what_the_options_leave_out(job_folder, given, settings):
    import transformers

    own = {"size": {"height": 32, "width": 32}, "image_std": [0.3] * 3, "resample": Image.BICUBIC}
    transformers.ViTImageProcessor(**own).save_pretrained(ASSETS)
    steps = images.image_steps(context(), Preprocess(**given))
    image = Image.fromarray(images.made_up_picture(50, 70))
    wanted = images.processed(transformers.ViTImageProcessor(**own | settings), image)
    pixels = prepare_image(image, steps).pixels
    assert images.pixel_difference(wanted["pixel_values"], pixels, steps) is None


def test_a_crop_that_is_larger_than_the_architectures_resize_is_refused():
    with pytest.raises(StageError, match=r"crops \[384, 384\] from images that are resized"):
        chosen_steps(context({"resize": (256,), "crop": (224, 224)}), Preprocess(crop=(384,)))
