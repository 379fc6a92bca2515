"""Speech as text."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxd.runtime.cache import encode_prompt, open_cache
from onnxd.runtime.decoding import Decoder, new_tokens
from onnxd.runtime.session import MODELS, Model


def read_audio(audio: Any, rate: int, own_rate: int | None = None) -> Any:
    """One channel of floats at `rate`, from a file or an array."""
    if isinstance(audio, str | os.PathLike):
        import soundfile

        with open(audio, "rb") as file:  # noqa: PTH123
            audio, own_rate = soundfile.read(file, dtype="float32")
    audio = np.asarray(audio)
    if audio.dtype.kind != "f" or audio.ndim not in (1, 2) or not np.isfinite(audio).all():
        raise ValueError("Audio is a file's path, or an array of floats from -1 to 1.")
    if audio.ndim == 2:
        audio = audio.mean(int(np.argmin(audio.shape))) if audio.size else audio.ravel()
    if (size := round(len(audio) * rate / (own_rate or rate))) not in (0, len(audio)):
        audio = np.fft.irfft(np.fft.rfft(audio)[: size // 2 + 1], size) * (size / len(audio))
    return audio[:size].astype(np.float32)


def windows(audio: Any, how: Mapping[str, int]) -> Iterator[Any]:
    """Parts that the model can hear at once, each cut at the quietest moment of its last third."""
    size, pause = how["n_samples"], how["sampling_rate"] // 5
    while len(audio) > size:
        energy = np.square(audio[size * 2 // 3 : size], dtype=np.float64).cumsum()
        cut = size * 2 // 3 + pause // 2 + int(np.argmin(energy[pause:] - energy[:-pause]))
        yield audio[:cut]
        audio = audio[cut:]
    if len(audio):
        yield audio


def log_mel(audio: Any, how: Mapping[str, int]) -> Any:
    """Whisper's features. Slaney's mel scale is linear up to 1 kHz, and logarithmic above."""
    size, hop, step = how["n_fft"], how["hop_length"], np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / step, how["feature_size"] + 2)[:, None]
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(size, 1 / how["sampling_rate"])
    filters = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    padded = np.pad(np.pad(audio, (0, how["n_samples"] - len(audio))), size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop][:-1]
    heard = frames[: (len(audio) + size) // hop + 1] * np.hanning(size + 1)[:-1].astype("f")
    power = np.zeros((len(filters), len(frames)), np.float32)
    spectrum = np.square(np.abs(np.fft.rfft(heard)))
    # Not a matrix product, whose idle threads would take the cores from the model.
    for row, weights in enumerate((filters * 2 / (high - low)).astype(np.float32)):
        power[row, : len(heard)] = (spectrum[:, weights > 0] * weights[weights > 0]).sum(1)
    logs = np.log10(np.maximum(power, 1e-10))
    return (np.maximum(logs, logs.max() - 8)[None] + 4) / 4


def spoken(model: Model, how: Mapping[str, Any], encoded: Any, language: int | None) -> list[int]:
    """The tokens of one window, with those that it starts from."""
    cache, start = open_cache(model, how["context"], encoded), list(how["start"])
    if known := list(how["languages"].values()):
        start[1] = language or known[cache.feed(start[:1])[0, known].argmax()]
    return [*start, *new_tokens(cache, how["rules"], start, how["context"] - len(start))]


class Transcriber(Decoder):
    def transcribe(
        self, audio: Any, language: str | None = None, sampling_rate: int | None = None
    ) -> str:
        """The words in a sound file, or in floats at 16 kHz or `sampling_rate`.

        `language` is a code or a name, such as "de" or "german". Without one it is detected.
        """
        how, known = self.serving["audio"], self.serving["languages"] or {"en": 0, "english": 0}
        if language is not None and language.lower() not in known:
            raise ValueError(f'The model has no language "{language}". It has {", ".join(known)}.')
        token, parts = known[language.lower()] if language else None, []
        for window in windows(read_audio(audio, how["sampling_rate"], sampling_rate), how):
            tokens = spoken(self, self.serving, encode_prompt(self, log_mel(window, how)), token)
            token = tokens[1]  # The first window's language holds for the rest.
            said = tokens[len(self.serving["start"]) :]
            words = [own for own in said if own < self.serving["first_mark"]]
            parts.append(self.tokenizer.decode(words).strip())
        return " ".join(filter(None, parts))

    def command(self, words: Sequence[str]) -> Any:
        return "\n".join(map(self.transcribe, words))


MODELS["transcribe"] = Transcriber
