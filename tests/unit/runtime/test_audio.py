"""Recordings are read as transformers' pipelines read them."""

import io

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
