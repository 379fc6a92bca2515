"""Whisper: a language model whose prompt is audio.

If the feeds include `free`, a run also decodes a whole transcript, without teacher forcing.
"""

import functools
import json
import re
import string
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onnxd.messages import TOKENIZER, VERSION
from onnxd.runtime.session import Model
from onnxd.runtime.settings import TranscribeSettings
from onnxd.runtime.transcribe import decode_window
from onnxd.worker.reference.probes import load_rules
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.tasks import generate
from onnxd.worker.tasks.answers import Answer
from onnxd.worker.values import Array, Values

_FRAMES_PER_SECOND = 100


class _Listening(generate.Steps):
    def __call__(self, feeds: Values) -> Values:
        outputs = super().__call__(feeds)
        if "free" in feeds:
            settings = TranscribeSettings.from_dict(load_rules().settings)
            outputs["tokens"] = np.array(decode_window(self.model, settings, self.encoded))
        return outputs


@functools.cache
def _spellings() -> dict[int, str]:
    vocabulary = json.loads(Path(VERSION, TOKENIZER).read_bytes())["model"]["vocab"]
    return {token: spelling for spelling, token in vocabulary.items()}


def _words(tokens: Array, first_mark: int) -> list[str]:
    """The transcript's words, in lower case and without punctuation.

    Ids from `first_mark` on are special tokens, and are dropped. Byte-level BPE writes a space as
    Ġ.
    """
    text = "".join(_spellings().get(token, "") for token in tokens.tolist() if token < first_mark)
    return re.sub(f"[{re.escape(string.punctuation)}]", "", text).replace("Ġ", " ").lower().split()


class Task(generate.Task):
    needs = "the Hugging Face folder of a Whisper model"

    def drive(self, model: Model) -> generate.Steps:
        return _Listening(model)

    def pace(self, feeds: Values, first: float, last: float) -> dict[str, float]:
        seconds = feeds["prompt"].shape[-1] / _FRAMES_PER_SECOND
        return super().pace(feeds, first, last) | {"real_time_factor": last / seconds}

    def answers(
        self, rules: Rules, batch: Batch, source: Values, candidate: Values
    ) -> Iterator[Answer]:
        yield from super().answers(rules, batch, source, candidate)
        if "tokens" in source:
            source_words, candidate_words = (
                _words(outputs["tokens"], rules.settings["first_mark"])
                for outputs in (source, candidate)
            )
            yield Answer("tokens", "words", source_words, candidate_words)
