"""Speech as text."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .cache import encode_prompt, open_cache
from .decoding import Decoder, new_tokens
from .session import Model
from .settings import AudioInput, TranscribeSettings

# Among the tokens that a transcript starts from, the one that names the language.
_LANGUAGE_POSITION = 1


def read_audio(audio: Any, rate: int, given_rate: int | None = None) -> Any:
    """One channel of floats at `rate`, from a file, or from an array at `given_rate`."""
    if isinstance(audio, str | os.PathLike):
        import soundfile

        with open(audio, "rb") as file:  # noqa: PTH123
            audio, given_rate = soundfile.read(file, dtype="float32")
    audio = np.asarray(audio)
    if audio.dtype.kind != "f" or audio.ndim not in (1, 2) or not np.isfinite(audio).all():
        raise ValueError("Audio is a file's path, or an array of floats from -1 to 1.")
    if audio.ndim == 2:  # The shorter axis is the channels.
        audio = audio.mean(int(np.argmin(audio.shape))) if audio.size else audio.ravel()
    size = round(len(audio) * rate / (given_rate or rate))
    if size not in (0, len(audio)):
        audio = np.fft.irfft(np.fft.rfft(audio)[: size // 2 + 1], size) * (size / len(audio))
    return audio[:size].astype(np.float32)


def windows(audio: Any, sound: AudioInput) -> Iterator[Any]:
    """Parts that the model can hear at once, each cut at the quietest moment of its last third."""
    size, pause = sound.n_samples, sound.sampling_rate // 5
    last_third = size * 2 // 3
    while len(audio) > size:
        energy = np.square(audio[last_third:size], dtype=np.float64).cumsum()
        cut = last_third + pause // 2 + int(np.argmin(energy[pause:] - energy[:-pause]))
        yield audio[:cut]
        audio = audio[cut:]
    if len(audio):
        yield audio


def _mel_filters(sound: AudioInput) -> Any:
    """Slaney's mel scale is linear up to 1 kHz, and logarithmic above."""
    log_step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(8) / log_step, sound.feature_size + 2)[:, None]
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * log_step))
    low, middle, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(sound.n_fft, 1 / sound.sampling_rate)
    triangles = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle)).clip(0)
    return (triangles * 2 / (high - low)).astype(np.float32)


def log_mel(audio: Any, sound: AudioInput) -> Any:
    """Whisper's features."""
    size, hop = sound.n_fft, sound.hop_length
    padded = np.pad(np.pad(audio, (0, sound.n_samples - len(audio))), size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop][:-1]
    # The frames after these hold only padding.
    audible = frames[: (len(audio) + size) // hop + 1] * np.hanning(size + 1)[:-1].astype("f")
    spectrum = np.square(np.abs(np.fft.rfft(audible)))
    power = np.zeros((sound.feature_size, len(frames)), np.float32)
    # Not a matrix product, whose idle threads would take the cores from the model.
    for row, weights in enumerate(_mel_filters(sound)):
        power[row, : len(audible)] = (spectrum[:, weights > 0] * weights[weights > 0]).sum(1)
    logs = np.log10(np.maximum(power, 1e-10))
    return (np.maximum(logs, logs.max() - 8)[None] + 4) / 4


def spoken(
    model: Model, settings: TranscribeSettings, encoded: Any, language: int | None
) -> list[int]:
    """The tokens of one window, with those that it starts from. No `language` means detect it."""
    cache, start = open_cache(model, settings.context, encoded), list(settings.start)
    if settings.languages:
        if not language:
            tokens = list(settings.languages.values())
            language = tokens[cache.feed(start[:_LANGUAGE_POSITION])[0, tokens].argmax()]
        start[_LANGUAGE_POSITION] = language
    return [*start, *new_tokens(cache, settings.rules, start, settings.context - len(start))]


class Transcriber(Decoder):
    settings: TranscribeSettings

    def transcribe(
        self, audio: Any, language: str | None = None, sampling_rate: int | None = None
    ) -> str:
        """The words in a sound file, or in floats at 16 kHz or `sampling_rate`.

        `language` is a code or a name, such as "de" or "german". Without one it is detected.
        """
        settings, sound = self.settings, self.settings.audio
        language_token = None if language is None else self._language_token(language)
        parts = []
        for window in windows(read_audio(audio, sound.sampling_rate, sampling_rate), sound):
            encoded = encode_prompt(self, log_mel(window, sound))
            tokens = spoken(self, settings, encoded, language_token)
            # The first window's language holds for the rest.
            language_token = tokens[_LANGUAGE_POSITION]
            generated = tokens[len(settings.start) :]
            words = [token for token in generated if token < settings.first_mark]
            parts.append(self._tokenizer.decode(words).strip())
        return " ".join(part for part in parts if part)

    def _language_token(self, language: str) -> int:
        known = self.settings.languages or {"en": 0, "english": 0}
        if language.lower() not in known:
            raise ValueError(f'The model has no language "{language}". It has {", ".join(known)}.')
        return known[language.lower()]

    def _answer_command_line(self, words: Sequence[str]) -> Any:
        return "\n".join(self.transcribe(path) for path in words)


MODEL, SETTINGS = Transcriber, TranscribeSettings
