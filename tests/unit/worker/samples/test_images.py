"""A known architecture's images are prepared as its own library prepares them."""

import numpy as np
import pytest
from PIL import Image

from onnxd.messages import Port, Preprocess
from onnxd.runtime.images import prepare_image
from onnxd.runtime.settings import ImageInput
from onnxd.worker.samples.context import Context
from onnxd.worker.samples.images import chosen_steps
from sites import assert_close


@pytest.mark.parametrize(
    ("spec", "settings"),
    [
        ("timm:test_resnet", {"crop_pct": 0.935}),
        ("timm:test_resnet", {"crop_mode": "squash"}),
        ("torchvision:squeezenet1_1", {}),
        ("torchvision:efficientnet_b0", {}),
    ],
)
def test_the_pixels_are_the_librarys(spec, settings):
    import timm
    from torchvision import models

    from onnxd.worker.export.sources.architectures import build_architecture

    library, _, name = spec.partition(":")
    given = {"pretrained_cfg_overlay": settings} if settings else {}
    module = timm.create_model(name, **given) if library == "timm" else models.get_model(name)
    built = build_architecture(spec, module.state_dict(), "refuse", **given)
    if library == "timm":
        theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    else:
        theirs = models.get_model_weights(name).DEFAULT.transforms()
    port = Port("x", "float32", ("batch", *built.image_size))
    how = chosen_steps(Context("it", [port], None, built.image_defaults), Preprocess())
    assert ImageInput.from_dict(how).to_dict() == how
    rng = np.random.default_rng(0)
    for shape in [(256, 343), (299, 256), (256, 341), (500, 375)]:
        image = Image.fromarray(rng.integers(0, 256, (*shape, 3), np.uint8))
        assert_close(prepare_image(image, ImageInput.from_dict(how))[0], theirs(image))
