"""From recordings to the input of a classifier or of a CTC model."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from .audio import BYTES, read_audio
from .batches import Batch
from .mel import log_mel
from .session import Model
from .settings import SoundInput

# Attention over a whole recording takes memory in proportion to the square of its length.
MAX_WHOLE_SECONDS = 120
# An array [samples, channels] has at most this many channels. With more, each row is a recording.
_MAX_CHANNELS = 8
_VARIANCE_FLOOR = 1e-7
# Kaldi's filter bank: its sizes in samples, and its constants.
FRAME_SAMPLES, _HOP_SAMPLES, _FFT_SAMPLES = 400, 160, 512
_LOWEST_HERTZ, _PREEMPHASIS, _POVEY_EXPONENT = 20, 0.97, 0.85


def is_one_sound(items: Any) -> bool:
    """Whether a method was given a lone recording, and not several."""
    if hasattr(items, "__array__") and np.asarray(items).dtype.kind in "biuf":
        shape = np.shape(items)
        return len(shape) < 2 or (len(shape) == 2 and shape[1] <= _MAX_CHANNELS)
    if isinstance(items, list | tuple):
        return bool(items) and isinstance(items[0], float | int | np.number)
    is_file = isinstance(items, str | BYTES) or hasattr(items, "read")
    return is_file or isinstance(items, Mapping) or not isinstance(items, Iterable)


def with_sampling_rate(items: Any, sampling_rate: int | None) -> Any:
    """The same recordings, of which each array says that it has this rate."""
    if sampling_rate is None:
        return items
    if not is_one_sound(items):
        return (_with_rate(item, sampling_rate) for item in items)
    return _with_rate(items, sampling_rate)


def transcribe_each(audio: Any, sampling_rate: int | None, transcript: Callable[[Any], str]) -> Any:
    """The text of one recording, or a list for several. An array with two rows is in stereo."""
    is_stereo = getattr(audio, "ndim", 0) == 2 and len(audio) <= 2
    recordings = with_sampling_rate(audio.T if is_stereo else audio, sampling_rate)
    return transcript(recordings) if is_one_sound(recordings) else [*map(transcript, recordings)]


def _with_rate(item: Any, sampling_rate: int) -> Any:
    return item if isinstance(item, Mapping) else {"array": item, "sampling_rate": sampling_rate}


def _filter_bank(audio: Any, window: Any, sound: SoundInput) -> Any:
    """Kaldi's log energies, with a row for each frame."""
    frames = np.lib.stride_tricks.sliding_window_view(audio.astype(np.float64), FRAME_SAMPLES)
    frames = frames[::_HOP_SAMPLES]
    frames = frames - frames.mean(1, keepdims=True)
    frames -= _PREEMPHASIS * np.c_[frames[:, :1], frames[:, :-1]]
    power = np.square(np.abs(np.fft.rfft(frames * window, _FFT_SAMPLES)))
    # On Kaldi's mel scale, without its constant factor, which cancels.
    bins = np.log1p(np.fft.rfftfreq(_FFT_SAMPLES, 1 / sound.sampling_rate) / 700)
    ends = np.log1p(np.array([_LOWEST_HERTZ, sound.sampling_rate // 2]) / 700)
    edges, spacing = np.linspace(ends[0], ends[1], sound.mel_bands + 2, retstep=True)
    triangles = (1 - np.abs(bins - edges[1:-1, None]) / spacing).clip(0)
    # Not a matrix product, whose idle threads would take the cores from the model.
    energies = np.einsum("fb,mb->fm", power, triangles)
    return np.log(np.maximum(energies, np.finfo(np.float32).eps)).astype(np.float32)


def _ast_features(audio: Any, sound: SoundInput) -> Any:
    heard = audio[: FRAME_SAMPLES + (sound.frames - 1) * _HOP_SAMPLES]
    bank = _filter_bank(heard, np.hanning(FRAME_SAMPLES), sound)
    return (np.pad(bank, ((0, sound.frames - len(bank)), (0, 0))) - sound.mean) / sound.std


def _w2v_bert_features(audio: Any, sound: SoundInput) -> tuple[Any, Any]:
    """With their mask. The filter bank takes samples on the scale of 16-bit integers."""
    bank = _filter_bank(audio * 2**15, np.hanning(FRAME_SAMPLES) ** _POVEY_EXPONENT, sound)
    variance = bank.var(0, ddof=min(len(bank) - 1, 1))
    bank = (bank - bank.mean(0)) / np.sqrt(variance + _VARIANCE_FLOOR)
    padded = np.pad(bank, ((0, len(bank) % 2), (0, 0)), constant_values=sound.padding_value)
    return padded.reshape(-1, 2 * sound.mel_bands), np.arange(1, len(padded), 2) < len(bank)


def prepare_sound(audio: Any, sound: SoundInput) -> tuple[Any, Any]:
    """The model's input for one channel at its own rate, and that input's attention mask."""
    if len(audio) < FRAME_SAMPLES:
        message = f"The recording is too short: it has {len(audio)} of {FRAME_SAMPLES} samples."
        raise ValueError(message)
    if len(audio) > MAX_WHOLE_SECONDS * sound.sampling_rate and not sound.has_fixed_size:
        raise ValueError(
            f"The model hears at most {MAX_WHOLE_SECONDS} seconds at once, and was given "
            f"{len(audio) / sound.sampling_rate:,.0f}. Cut the recording into parts."
        )
    if sound.features == "w2v-bert":
        return _w2v_bert_features(audio, sound)
    if sound.features == "ast":
        features = _ast_features(audio, sound)
    elif sound.whisper:
        features = log_mel(audio[: sound.whisper.n_samples], sound.whisper)[0]
    elif sound.normalize:
        features = (audio - audio.mean()) / np.sqrt(audio.var() + _VARIANCE_FLOOR)
    else:
        features = audio
    return features, np.ones(len(features), bool)


def sound_batches(model: Model, items: Any) -> Iterator[Batch]:
    """One recording in each, since padding changes the answers of many such models."""
    sound = model.settings.sound
    for position, item in enumerate(items):
        features, mask = prepare_sound(read_audio(item, sound.sampling_rate), sound)
        arrays = {model.inputs[0]: features[None], "attention_mask": mask[None]}
        yield Batch([position], arrays, [None])
