"""Speech as text, from a model that scores each token at each frame, such as wav2vec 2.0."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from .answer_text import clean_spaces
from .audio import read_audio
from .methods import TaskModel, only_output
from .settings import CtcSettings
from .sound import FRAME_SAMPLES, transcribe_each

# A longer recording is heard in chunks, so that memory stays bounded.
_MAX_UNCHUNKED_SECONDS = 60
_CHUNK_SECONDS = 30
# This share of a chunk, at either end, is only context. Its neighbour spells that part.
_CONTEXT_SHARE = 1 / 6


def spell(tokens: Any, settings: CtcSettings) -> str:
    """From the best token of each frame. A run of one token counts once."""
    pieces = (settings.spellings[token] for token, _ in itertools.groupby(tokens))
    text = settings.separator.join(piece for piece in pieces if piece).strip()
    return clean_spaces(text) if settings.cleans_spaces else text


class CtcTranscriber(TaskModel):
    settings: CtcSettings

    def transcribe(
        self, audio: Any, *, sampling_rate: int | None = None, chunk_seconds: float | None = None
    ) -> Any:
        """The words in a sound file, or in floats at the model's rate or at `sampling_rate`.

        A list of recordings gives a list. One of over a minute is heard in chunks of 30 seconds,
        unless `chunk_seconds` gives another length.
        """
        return transcribe_each(
            audio, sampling_rate, lambda one: self._transcript(one, chunk_seconds)
        )

    def _transcript(self, recording: Any, chunk_seconds: float | None) -> str:
        assert self.settings.sound
        rate = self.settings.sound.sampling_rate
        audio = read_audio(recording, rate)
        if chunk_seconds is None and len(audio) > _MAX_UNCHUNKED_SECONDS * rate:
            chunk_seconds = _CHUNK_SECONDS
        if chunk_seconds is None:
            return spell(self._best_tokens(audio), self.settings)
        return spell(self._tokens_by_chunk(audio, chunk_seconds * rate), self.settings)

    def _best_tokens(self, audio: Any) -> Any:
        if len(audio) < FRAME_SAMPLES:
            return []
        return self._answer_each(audio, lambda outputs, _: only_output(outputs).argmax(-1))

    def _tokens_by_chunk(self, audio: Any, chunk_samples: float) -> Iterator[int]:
        """The chunks are cut and joined as in transformers' pipeline."""
        frame = self.settings.samples_per_frame
        length = round(chunk_samples / frame) * frame
        context = round(chunk_samples * _CONTEXT_SHARE / frame) * frame
        if length < FRAME_SAMPLES or length <= 2 * context:
            raise ValueError("chunk_seconds is too short for this model.")
        for start in range(0, len(audio), length - 2 * context):
            chunk = audio[start : start + length]
            is_last = start + length >= len(audio)
            frames = round(len(chunk) / frame)
            context_frames = round(context / len(chunk) * frames)
            first = context_frames if start else 0
            end = frames if is_last else frames - context_frames
            yield from self._best_tokens(chunk)[first:end]
            if is_last:
                return

    def _answer_command_line(self, words: Sequence[str]) -> Any:
        return "\n".join(self.transcribe(list(words)))


MODEL, SETTINGS = CtcTranscriber, CtcSettings
