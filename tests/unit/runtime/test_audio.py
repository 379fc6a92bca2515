"""Recordings are read as transformers' pipelines read them."""

import io
import re
import subprocess

import numpy as np
import pytest
import soundfile

from onnxd.runtime.audio import read_audio
from torch_models import torch

RATES = [8000, 11_025, 16_000, 22_050, 44_100, 48_000]


def noise(*shape):
    return np.random.default_rng(shape).uniform(-0.5, 0.5, shape).astype("f")


@pytest.mark.parametrize("channels", [1, 2])
@pytest.mark.parametrize("rate", [*RATES, 44_101])
def test_a_file_is_read_as_ffmpeg_reads_it(rate, channels):
    from transformers.pipelines.audio_utils import ffmpeg_read

    soundfile.write(file := io.BytesIO(), noise(rate // 3, channels), rate, format="WAV")
    wanted, got = ffmpeg_read(file.getvalue(), 16_000), read_audio(file.getvalue(), 16_000)
    assert got.dtype == np.float32 and len(got) - len(wanted) in (0, 1)
    assert np.abs(got[: len(wanted)] - wanted).max() < 1e-5


@pytest.mark.parametrize("channels", range(3, 9))
@pytest.mark.parametrize("format", ["WAV", "WAVEX", "FLAC", "OGG", "AIFF"])
def test_many_channels_are_mixed_as_ffmpeg_mixes_them(format, channels):
    from transformers.pipelines.audio_utils import ffmpeg_read

    soundfile.write(file := io.BytesIO(), noise(4000, channels), 16_000, format=format)
    wanted, got = ffmpeg_read(file.getvalue(), 16_000), read_audio(file.getvalue(), 16_000)
    assert np.abs(got[:3000] - wanted[:3000]).max() < 1e-5


def test_a_telephone_codec_that_cannot_seek_is_read():
    soundfile.write(file := io.BytesIO(), noise(3200), 8000, "GSM610", format="WAV")
    assert len(read_audio(file.getvalue(), 8000)) == 3200


def encoded(*options):
    """Quiet sound after loud, as FFmpeg writes it to a pipe, where it cannot finish a header."""
    soundfile.write(
        file := io.BytesIO(),
        np.r_[noise(8000), noise(64_000) / 999],
        16_000,
        "PCM_16",
        format="WAV",
    )
    command = ["ffmpeg", "-v", "error", "-i", "-", *options, "-"]
    return subprocess.run(command, input=file.getvalue(), capture_output=True, check=True).stdout


def written(format):
    soundfile.write(file := io.BytesIO(), noise(32_000), 16_000, format=format)
    return file.getvalue()


@pytest.mark.parametrize(
    "make",
    [
        lambda: encoded("-q:a", "4", "-f", "mp3"),
        lambda: encoded("-f", "flac"),
        lambda: written("MP3") * 2,
        lambda: written("OGG") + written("OGG"),
        lambda: written("FLAC") * 2,
        lambda: (written("MP3") + b"TAG".ljust(128)) * 2,
        lambda: re.sub(b"data....", b"data" + bytes(4), written("WAV"), count=1, flags=re.DOTALL),
    ],
)
def test_a_file_that_would_be_read_only_in_part_is_refused(make):
    with pytest.raises(ValueError, match="does not give its whole length"):
        read_audio(make(), 16_000)


def test_a_piped_or_tagged_file_is_read_where_it_can_be_read_whole():
    for file in (encoded("-f", "wav"), encoded("-b:a", "32k", "-f", "mp3"), encoded("-f", "opus")):
        assert 72_000 <= len(read_audio(file, 16_000)) < 75_000
    assert len(read_audio(written("MP3") + b"APETAGEX" + bytes(9000), 16_000)) == 32_000


def test_more_channels_than_any_layout_has_are_averaged():
    soundfile.write(file := io.BytesIO(), channels := noise(100, 12), 16_000, "FLOAT", format="WAV")
    assert np.abs(read_audio(file.getvalue(), 16_000) - channels.mean(1)).max() < 1e-6


@pytest.mark.parametrize("length", [1, 5, 7001])
@pytest.mark.parametrize("rate", RATES)
def test_an_array_is_resampled_as_torchaudio_resamples_it(rate, length):
    from torchaudio.functional import resample

    audio = noise(length)
    wanted = resample(torch.from_numpy(audio), rate, 16_000).numpy()
    got = read_audio({"array": audio, "sampling_rate": rate}, 16_000)
    assert got.shape == wanted.shape and np.abs(got - wanted).max() < 1e-4


def test_a_damaged_file_and_an_absurd_rate_are_refused():
    soundfile.write(file := io.BytesIO(), noise(100), 2_000_000_000, format="WAV")
    with pytest.raises(ValueError, match="must be from 1 to 384,000"):
        read_audio(file.getvalue(), 16_000)
    with pytest.raises(ValueError, match=r"cannot be read.* must be WAV, FLAC"):
        read_audio(file.getvalue()[:20], 16_000)
