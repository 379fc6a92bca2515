"""Read a recording as one channel at the model's rate, as transformers' pipelines do.

They give a file to FFmpeg and an array to torchaudio. Another filter would change unsure words.
"""

import io
import math
import os
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

BYTES = bytes | bytearray | memoryview
_FORMATS = "WAV, FLAC, Ogg, Opus, AIFF or MP3"
# libsndfile reads only as much as the header states or suggests. This is more MP3 after that part.
# An ID3 tag with the flag 0x10 ends a file, and any other starts one.
_MORE_MP3 = re.compile(rb"(TAG.{125})?(ID3..[^\x10]|\xff[\xe0-\xff]).{2000}", re.DOTALL)
# Of Ogg or FLAC files that were joined, it reads the first.
_STREAM_START = re.compile(rb"OggS\x00\x02|fLaC[\x00\x80]\x00\x00\x22")
_UNKNOWN_FRAMES = 2**63 - 1
_WRONG_LENGTH = (
    "The sound file's header does not give its whole length, as in a file that was piped, joined "
    "or left unfinished. Rewrite it first, such as with `ffmpeg -i FILE out.wav`."
)
# FFmpeg's gain for each kind of speaker: front, centre, surround and low frequencies.
_SPEAKER_GAINS = {"F": math.sqrt(0.5), "C": 1, "S": 0.5, "L": 0}
# The speakers that the bits of a WAV file's channel mask stand for, lowest bit first.
_MASK_SPEAKERS = "FFCLSSFFSSS"
# Without a mask, the format and the number of channels say which speakers they are.
_USUAL_LAYOUTS = "FFL FFCS FFCSS FFCLSS FFCLSSS FFCLSSSS"
_LAYOUTS = {
    "FLAC": "FFC FFSS FFCSS FFCLSS FFCLSSS FFCLSSSS",
    "OGG": "FCF FFSS FCFSS FCFSSL FCFSSSL FCFSSSSL",
}
# Each filter's cutoff as a share of the lower Nyquist frequency, and its zero crossings on a side.
_FFMPEG_CUTOFF, _FFMPEG_CROSSINGS, _FFMPEG_KAISER_BETA = 0.97, 16, 9
_TORCHAUDIO_CUTOFF, _TORCHAUDIO_CROSSINGS = 0.99, 6
# A filter grows with the rate, and an odd rate has other weights for each sample of a second.
_MAX_RATE, _PHASES_PER_BLOCK = 384_000, 512


def read_audio(item: Any, rate: int, given_rate: int | None = None) -> Any:
    """From a file, an array at `given_rate`, or a dict of an array and its rate."""
    if isinstance(item, Mapping):
        if "sampling_rate" not in item or not item.keys() & {"array", "raw"}:
            raise ValueError('A dict of sound has the keys "array" and "sampling_rate".')
        item, given_rate = item.get("array", item.get("raw")), item["sampling_rate"]
    if isinstance(item, str | os.PathLike):
        with open(item, "rb") as file:  # noqa: PTH123
            return _read_file(file, rate)
    if isinstance(item, BYTES):
        return _read_file(io.BytesIO(item), rate)
    if hasattr(item, "read"):
        return _read_file(item, rate)
    audio = _checked(np.asarray(item))
    if audio.ndim == 2:  # The shorter axis is the channels.
        audio = audio.mean(int(np.argmin(audio.shape))) if audio.size else audio.ravel()
    return _resampled(audio.astype(np.float32), round(given_rate or rate), rate, _torchaudio_filter)


def _checked(audio: Any) -> Any:
    if audio.dtype.kind != "f" or audio.ndim not in (1, 2) or not np.isfinite(audio).all():
        raise ValueError("Audio is a file's path, or an array of floats from -1 to 1.")
    return audio


def _read_whole(sound: Any, file: Any) -> Any:
    position = file.tell()
    file.seek(0)
    streams = len(_STREAM_START.findall(file.read()))
    file.seek(position)
    if sound.frames == _UNKNOWN_FRAMES or streams > 1:
        raise ValueError(_WRONG_LENGTH)
    channels = sound.read(sound.frames, "float32", always_2d=True)
    unread = file.read(4096)
    if _MORE_MP3.match(unread) if sound.format == "MP3" else unread and not sound.frames:
        raise ValueError(_WRONG_LENGTH)
    return _checked(channels)


def _read_file(file: Any, rate: int) -> Any:
    import soundfile

    try:
        with soundfile.SoundFile(file) as sound:
            channels, gains = _read_whole(sound, file), _channel_gains(sound)
    except soundfile.LibsndfileError as error:
        message = f"The sound file cannot be read: {error.error_string} It must be {_FORMATS}."
        raise ValueError(message) from None
    mixed = np.einsum("tc,c->t", channels, np.array(gains, np.float32))
    return _resampled(mixed, sound.samplerate, rate, _ffmpeg_filter)


def _channel_gains(sound: Any) -> list[float]:
    """As FFmpeg mixes the channels into one. Those of an unknown layout are averaged."""
    layouts = ["C", "FF"]
    if found := re.search(r"Channel Mask *: 0x([0-9A-F]+)", sound.extra_info):
        mask = int(found[1], 16)
        layouts.append("".join(kind for bit, kind in enumerate(_MASK_SPEAKERS) if mask >> bit & 1))
    for layout in layouts + _LAYOUTS.get(sound.format, _USUAL_LAYOUTS).split():
        if len(layout) == sound.channels:
            return [_SPEAKER_GAINS[kind] for kind in layout]
    return [1 / sound.channels for _ in range(sound.channels)]


class _Filter(NamedTuple):
    # Each new sample weighs this many old ones on either side.
    reach: int
    # From distances in old samples to their weights.
    weights_at: Callable[[Any], Any]
    # NumPy's modes for padding the start and the end.
    padding: tuple[Any, Any]


def _ffmpeg_filter(ratio: float) -> _Filter:
    bandwidth = min(ratio * _FFMPEG_CUTOFF, 1)
    reach = math.ceil(_FFMPEG_CROSSINGS / bandwidth)

    def unscaled(distances: Any) -> Any:
        window = np.i0(_FFMPEG_KAISER_BETA * np.sqrt(1 - np.square(distances / reach)))
        return np.sinc(distances * bandwidth) * window

    total = unscaled(np.arange(1 - reach, reach + 1)).sum()
    return _Filter(reach, lambda distances: unscaled(distances) / total, ("reflect", "symmetric"))


def _torchaudio_filter(ratio: float) -> _Filter:
    bandwidth = min(ratio, 1) * _TORCHAUDIO_CUTOFF

    def weights_at(distances: Any) -> Any:
        crossings = (distances * bandwidth).clip(-_TORCHAUDIO_CROSSINGS, _TORCHAUDIO_CROSSINGS)
        window = np.square(np.cos(crossings / _TORCHAUDIO_CROSSINGS * np.pi / 2))
        return np.sinc(crossings) * window * bandwidth

    return _Filter(math.ceil(_TORCHAUDIO_CROSSINGS / bandwidth), weights_at, ("constant",) * 2)


def _resampled(audio: Any, old_rate: int, rate: int, filter_for: Callable[[float], _Filter]) -> Any:
    if not 0 < old_rate <= _MAX_RATE:
        raise ValueError(f"The sampling rate is {old_rate:,}, and must be from 1 to {_MAX_RATE:,}.")
    if old_rate == rate or not len(audio):
        return audio
    reach, weights_at, (before, after) = filter_for(rate / old_rate)
    padded = np.pad(np.pad(audio, (reach - 1, 0), before), (0, reach), after)
    windows = sliding_window_view(padded, 2 * reach)
    # After `period` new samples and `stride` old ones, the weights repeat.
    period, stride = (each // math.gcd(old_rate, rate) for each in (rate, old_rate))
    resampled = np.empty(-(-len(audio) * period // stride), np.float32)
    all_phases = np.arange(min(period, len(resampled)))
    for phases in np.array_split(all_phases, math.ceil(len(all_phases) / _PHASES_PER_BLOCK)):
        starts, remainders = np.divmod(phases * stride, period)
        weights = weights_at(np.arange(1 - reach, reach + 1) - remainders[:, None] / period)
        for phase, start, row in zip(phases, starts, weights.astype(np.float32), strict=True):
            # Not a matrix product, whose idle threads would take the cores from the model.
            resampled[phase::period] = np.einsum("st,t->s", windows[start::stride], row)
    return resampled
