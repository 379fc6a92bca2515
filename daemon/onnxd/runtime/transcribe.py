"""Speech as text, as Whisper's own `generate` in transformers gives it."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .answer_text import clean_spaces
from .audio import read_audio
from .beams import beam_search
from .cache import encode_prompt, open_cache
from .decoding import Decoder, new_tokens
from .mel import log_mel
from .rules import Constraints, with_arguments
from .session import Model
from .settings import TranscribeSettings
from .sound import transcribe_each
from .timestamps import apply_timestamp_rules, finished_phrases

# Among the tokens that a transcript starts from, the position of the language.
LANGUAGE_POSITION = 1
_TIMESTAMP = re.compile(r"<\|\d+\.\d+\|>")


def decode_window(
    model: Model,
    settings: TranscribeSettings,
    encoded: Any,
    window_index: int = 0,
    before_token: Callable[[], object] | None = None,
) -> list[int]:
    """The tokens of one window of sound, with those that it starts from."""
    rules, start = settings.rules, list(settings.start)
    new_cache = functools.partial(open_cache, model, settings.context, encoded)
    cache = new_cache()
    if settings.languages and not settings.has_fixed_language:
        languages = list(settings.languages.values())
        scores = cache.feed(start[:LANGUAGE_POSITION])[0, languages]
        start[LANGUAGE_POSITION] = languages[scores.argmax()]
    count = settings.context - len(start)
    if rules.max_new_tokens is not None:
        count = min(count, rules.max_new_tokens)
    elif rules.max_length is not None:
        # transformers lengthens max_length by the start once more for each window.
        count = min(count, rules.max_length + window_index * len(start))
    time_rule = None
    if settings.return_timestamps:
        time_rule = functools.partial(apply_timestamp_rules, settings)
    constraints = Constraints(rules, start, count, task_rule=time_rule, before_token=before_token)
    if (rules.num_beams or 1) > 1:
        return start + beam_search(new_cache, constraints)
    return [*start, *new_tokens(cache, constraints)]


def decode_recording(
    model: Model,
    settings: TranscribeSettings,
    audio: Any,
    before_token: Callable[[], object] | None = None,
) -> Iterator[tuple[list[int], list[int]]]:
    """For each window, all of its tokens, and those that belong to the transcript."""
    features = log_mel(audio, settings.audio)
    window_frames = settings.audio.n_samples // settings.audio.hop_length
    if features.shape[-1] > window_frames:
        settings = _with_timestamps(settings)
    first_frame = window_index = 0
    while first_frame < features.shape[-1]:
        window = features[..., first_frame : first_frame + window_frames]
        window = np.pad(window, [(0, 0), (0, 0), (0, window_frames - window.shape[-1])])
        encoded = encode_prompt(model, window)
        tokens = decode_window(model, settings, encoded, window_index, before_token)
        start, answer = tokens[: len(settings.start)], tokens[len(settings.start) :]
        if answer and answer[-1] in settings.rules.eos_token_id:
            answer.pop()
        kept, frames = finished_phrases(settings, answer)
        yield tokens, kept
        # The first window's language holds for the rest.
        settings = dataclasses.replace(settings, start=tuple(start), has_fixed_language=True)
        first_frame += frames or window_frames
        window_index += 1


def _with_timestamps(settings: TranscribeSettings) -> TranscribeSettings:
    if settings.no_timestamps_token_id is None:
        seconds = settings.audio.n_samples / settings.audio.sampling_rate
        raise ValueError(
            f"The model's generation_config.json has no no_timestamps_token_id, so it cannot "
            f"transcribe more than {seconds:g} s. Cut the recording into parts."
        )
    start = tuple(token for token in settings.start if token != settings.no_timestamps_token_id)
    return dataclasses.replace(settings, start=start, return_timestamps=True)


def with_language(settings: TranscribeSettings, language: str | None) -> TranscribeSettings:
    if language is None:
        return settings
    known = settings.languages if settings.start_with_language else ("en", "english")
    name = language.lower().strip("<|>")
    if name not in known:
        raise ValueError(f'The model has no language "{language}". It has {", ".join(known)}.')
    if not settings.start_with_language:
        return settings
    start = list(settings.start_with_language)
    start[LANGUAGE_POSITION] = settings.languages[name]
    return dataclasses.replace(settings, start=tuple(start), has_fixed_language=True)


class Transcriber(Decoder):
    settings: TranscribeSettings

    def transcribe(
        self,
        audio: Any,
        language: str | None = None,
        sampling_rate: int | None = None,
        *,
        max_new_tokens: int | None = None,
        num_beams: int | None = None,
        before_token: Callable[[], object] | None = None,
    ) -> Any:
        """The words in a sound file, or in floats at 16 kHz or `sampling_rate`.

        A list of recordings gives a list.
        `language` is a code or a name, such as "de" or "german". Without it, the model takes the
        language that it was saved with, or else detects one. `max_new_tokens` is for each window.
        `before_token` is called before each token is picked, and may raise to end the work.
        """
        rules = with_arguments(
            self.settings.rules, max_new_tokens=max_new_tokens, num_beams=num_beams
        )
        settings = dataclasses.replace(with_language(self.settings, language), rules=rules)
        transcript = functools.partial(self._transcript, settings, before_token)
        return transcribe_each(audio, sampling_rate, transcript)

    def _transcript(
        self, settings: TranscribeSettings, before_token: Callable[[], object] | None, audio: Any
    ) -> str:
        samples = read_audio(audio, settings.audio.sampling_rate)
        if not len(samples):
            return ""
        transcript = []
        for _, kept in decode_recording(self, settings, samples, before_token):
            transcript += kept
        text = self._tokenizer.decode(transcript)
        if settings.cleans_spaces:
            text = clean_spaces(text)
        return _TIMESTAMP.sub("", text).strip()

    def _answer_command_line(self, words: Sequence[str]) -> Any:
        return "\n".join(self.transcribe(path) for path in words)


MODEL, SETTINGS = Transcriber, TranscribeSettings
