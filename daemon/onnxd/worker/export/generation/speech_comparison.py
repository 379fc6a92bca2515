"""Give the same sound to `transcribe` and to Whisper's own `generate`, and compare the text."""

import functools
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch

from onnxd.messages import WORK
from onnxd.runtime.audio import read_audio
from onnxd.runtime.mel import log_mel
from onnxd.runtime.rules import with_arguments
from onnxd.runtime.transcribe import LANGUAGE_POSITION, decode_recording, with_language
from onnxd.worker.export.generation.library import (
    Library,
    RefusedError,
    TieBreaker,
    Trial,
    compare_all,
    tie_margin,
)
from onnxd.worker.export.generation.method import DifferenceError
from onnxd.worker.values import Array

_TOKENS_PER_WINDOW = 12
_SAMPLE_TOKENS_PER_WINDOW = 32
# If the model's own length is no longer than this, transcripts run to it.
_MAX_UNCUT_TOKENS = 64
_COMPARED_SAMPLES = 2
_MAX_FEATURE_ERROR = 1e-4
# A model whose timestamps hardly advance would keep transformers in one recording for ever.
_MAX_WINDOWS = 24


def sweep(length: int, rate: int) -> Array:
    """A tone that rises once each second."""
    times = np.arange(length) / rate % 1
    return np.asarray(0.1 * np.sin(20_000 * times**2), np.float32)


@dataclass(frozen=True)
class _Recording:
    description: str
    # One channel at the model's rate, which is all that transformers' processor takes.
    samples: Array
    # The same sound as a file, which `transcribe` then gets instead.
    file: Path | None = None
    language: str | None = None
    is_sample: bool = False


class SpeechComparison:
    def __init__(self, model: Any, library: Library, tokenizer: Any, extractor: Any) -> None:
        self._model, self._library = model, library
        self._tokenizer, self._extractor = tokenizer, extractor
        self._rate, self._window = extractor.sampling_rate, extractor.n_samples

    def require_same(self, sample_files: Sequence[Path]) -> list[str]:
        """Or raise DifferenceError. Return notes on what could not be compared."""
        with tempfile.TemporaryDirectory(dir=WORK) as scratch:
            recordings = [*self._short_recordings(Path(scratch)), *self._samples(sample_files)]
            compare_all([functools.partial(self._compare, item) for item in recordings])
        seconds = f"{self._window / self._rate:g} s"
        if self._model.settings.no_timestamps_token_id is None:
            return [f"Its transcribe() takes at most {seconds}, as the model has no timestamps."]
        long_sound = sweep(self._window * 11 // 10, self._rate)
        try:
            self._compare(_Recording(f"a recording of more than {seconds}", long_sound))
        except RefusedError as error:
            return [f"Its transcribe() was compared only up to {seconds}, since {error}."]
        return []

    def _short_recordings(self, scratch: Path) -> Iterator[_Recording]:
        tone = sweep(min(self._rate, self._window), self._rate)
        noise = np.random.default_rng(0).normal(0, 0.3, len(tone)).astype(np.float32)
        yield _Recording("a rising tone", tone)
        channels = np.stack([tone, noise], 1) / 100
        soundfile.write(scratch / "stereo.wav", channels, self._rate, "FLOAT")
        mixed = channels.sum(1) * 0.5**0.5  # FFmpeg keeps the power of the pair.
        yield _Recording("a quiet stereo file", mixed, scratch / "stereo.wav")
        generation = self._library.model.generation_config
        language = None
        if getattr(generation, "is_multilingual", True) and hasattr(generation, "lang_to_id"):
            language = max(generation.lang_to_id, default=None)
        description = "loud noise in a given language" if language else "loud noise"
        yield _Recording(description, (3 * noise).clip(-1, 1), language=language)

    def _samples(self, files: Sequence[Path]) -> Iterator[_Recording]:
        """Their first window and a half. A file is given as such only if it needs no conversion."""
        for file in files[:_COMPARED_SAMPLES]:
            try:
                channels, rate = soundfile.read(file, dtype="float32", always_2d=True)
            except soundfile.SoundFileError:  # Reading the samples for the gate reports it.
                continue
            samples, longest = channels.mean(1), self._window * 3 // 2
            is_as_dropped = (rate, channels.shape[1]) == (self._rate, 1) and len(samples) <= longest
            if len(samples) and rate != self._rate:  # transformers needs torchaudio for this.
                length = min(len(samples) * self._rate // rate, longest)
                positions = np.arange(length) * rate / self._rate
                samples = np.interp(positions, np.arange(len(samples)), samples).astype(np.float32)
            if len(samples):
                whole_file = file if is_as_dropped else None
                yield _Recording("a sample", samples[:longest], whole_file, is_sample=True)

    def _arguments(self, recording: _Recording) -> dict[str, Any]:
        generation = self._library.model.generation_config
        usual_length = generation.max_new_tokens or generation.max_length or 0
        if min(usual_length, self._model.settings.context) <= _MAX_UNCUT_TOKENS:
            return {}
        count = _SAMPLE_TOKENS_PER_WINDOW if recording.is_sample else _TOKENS_PER_WINDOW
        return {"max_new_tokens": count}

    def _compare(self, recording: _Recording) -> None:
        trial, untipped = Trial(recording.description, recording.is_sample), TieBreaker()
        with trial.asking_library():
            inputs = self._library_inputs(recording.samples)
            theirs = self._library_text(inputs, recording, untipped)
        given, arguments = recording.file or recording.samples, self._arguments(recording)
        with trial.asking_onnxd():
            settings = with_language(self._model.settings, recording.language)
            settings = replace(settings, rules=with_arguments(settings.rules, **arguments))
            audio = read_audio(given, self._rate)
            features = log_mel(audio, settings.audio)
            ours = self._model.transcribe(given, recording.language, **arguments)
        self._require_same_features(features, inputs["input_features"].numpy(), recording)
        if ours == theirs:
            return
        windows = [tokens for tokens, _ in decode_recording(self._model, settings, audio)]
        our_start, their_start = windows[0][: len(untipped.start)], untipped.start
        if our_start != their_start:
            if self._is_language_tied(inputs, our_start, their_start):
                return
            names = map(self._tokenizer.convert_ids_to_tokens, (our_start, their_start))
            raise trial.difference("starts from the language and task", *names)
        if ours != self._library_text(inputs, recording, TieBreaker(windows)):
            raise trial.difference("hears", ours, theirs)

    def _require_same_features(self, ours: Array, theirs: Array, recording: _Recording) -> None:
        """A transcript of noise may not show that the features are wrong."""
        if ours.shape != theirs.shape or np.abs(ours - theirs).mean() > _MAX_FEATURE_ERROR:
            name = type(self._extractor).__name__
            raise DifferenceError(f"for {recording.description}, {name} gives other features")

    def _library_inputs(self, samples: Array) -> dict[str, Any]:
        """As transformers' speech recognition pipeline makes them."""
        options: dict[str, Any] = {"return_tensors": "pt", "return_attention_mask": True}
        if len(samples) > self._window:
            options |= {"truncation": False, "padding": "longest"}
        return dict(self._extractor(samples, sampling_rate=self._rate, **options))

    def _library_text(
        self, inputs: dict[str, Any], recording: _Recording, tie_breaker: TieBreaker
    ) -> str:
        windows = itertools.count(1)

        def count_window(_: Any) -> None:
            if next(windows) > _MAX_WINDOWS:
                raise ValueError(f"it has not reached the end after {_MAX_WINDOWS} windows")

        arguments = self._arguments(recording)
        if inputs["input_features"].shape[-1] > self._extractor.nb_max_frames:
            # Whisper's own settings turn timestamps off, and a long recording is then refused.
            arguments["return_timestamps"] = True
        tokens = self._library.generate(
            tie_breaker,
            **inputs,
            **arguments,
            language=recording.language,
            monitor_progress=count_window,
        )
        return str(self._tokenizer.decode(tokens, skip_special_tokens=True)).strip()

    def _is_language_tied(self, inputs: dict[str, Any], ours: list[int], theirs: list[int]) -> bool:
        """Whether the two starts differ only in a detected language, which is a near tie."""
        differing = [index for index, token in enumerate(ours) if token != theirs[index]]
        if differing != [LANGUAGE_POSITION] or self._model.settings.has_fixed_language:
            return False
        features = inputs["input_features"][..., : self._extractor.nb_max_frames]
        with torch.no_grad():
            first_token = torch.tensor([theirs[:LANGUAGE_POSITION]])
            scores = self._library.model(features, decoder_input_ids=first_token).logits[0, -1]
        gap = abs(float(scores[theirs[LANGUAGE_POSITION]] - scores[ours[LANGUAGE_POSITION]]))
        return gap < tie_margin(scores)
