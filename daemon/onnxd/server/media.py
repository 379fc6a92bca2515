"""Images and sound in a request. Their sizes are read from their headers, before any is decoded."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import soundfile
from PIL import Image

from onnxd.config.schema import Serve
from onnxd.server.errors import RequestError, require_within

# Not all that Pillow has: it hands some formats to other programs.
_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM")
# A second with more samples than stereo at 48 kHz counts as longer.
_SAMPLES_PER_SECOND = 96_000


def file_bytes(instance: Any) -> bytes:
    """From {"b64": …}, which may be the only value of a dict, as in {"image": {"b64": …}}."""
    if isinstance(instance, dict) and len(instance) == 1 and "b64" not in instance:
        (instance,) = instance.values()
    if not isinstance(instance, dict) or instance.keys() != {"b64"}:
        message = 'This model takes a file as {"b64": "…"}. The server opens no path or URL.'
        raise RequestError(400, message, "instances")
    try:
        return base64.b64decode("".join(instance["b64"].split()), validate=True)
    except (ValueError, AttributeError):
        raise RequestError(400, '"b64" does not hold base64.', "instances") from None


def check_images(files: Sequence[bytes], limits: Serve) -> None:
    pixels = 0
    for file in files:
        try:
            with Image.open(io.BytesIO(file), formats=_IMAGE_FORMATS) as image:
                pixels += image.width * image.height
        except Image.DecompressionBombError as error:
            raise RequestError(413, str(error), code="request_too_large") from None
        except Exception:
            message = f"A file is no image in {', '.join(_IMAGE_FORMATS)}."
            raise RequestError(400, message, "instances") from None
        require_within(limits.megapixels * 1e6, "megapixels", pixels, "pixels")


def check_sounds(files: Sequence[bytes], limits: Serve) -> None:
    seconds = 0
    for file in files:
        try:
            sound = soundfile.info(io.BytesIO(file))
        except soundfile.SoundFileError:
            message = "A file is no sound in WAV, FLAC, Ogg, Opus, AIFF or MP3."
            raise RequestError(400, message, "file") from None
        seconds += max(sound.duration, sound.frames * sound.channels / _SAMPLES_PER_SECOND)
        require_within(limits.sound_seconds, "sound_seconds", seconds, "seconds of sound")
