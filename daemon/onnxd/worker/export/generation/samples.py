"""Prompts, chats and sound files as samples, each with the float model's own answer."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxd.catalog.tasks import TASKS
from onnxd.messages import SNAPSHOT, Bundle, Gate, Port, Preprocess, StageError
from onnxd.runtime.cache import encode_prompt
from onnxd.runtime.mel import log_mel
from onnxd.runtime.transcribe import decode_window
from onnxd.worker.errors import explained
from onnxd.worker.samples import readers, sounds, split, tables
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context
from onnxd.worker.samples.text_files import Row, read_rows
from onnxd.worker.values import Array, Values

_MAX_PROMPT_TOKENS = 512
_MIN_ANSWER_TOKENS, _MAX_ANSWER_TOKENS = 8, 64
# The prompt is the unit of the gate's confidence bound, so many short answers beat a few long ones.
_MIN_PROMPTS, _MAX_PROMPTS = 64, 320
_MAX_ROWS = 4 * _MAX_PROMPTS
# Enough to know an agreement of 96% to within half a point.
_ENOUGH_TOKENS = 4096
# Tokens times parameters, for each of the effort's seconds. With the standard effort's 6 s, a model
# of 135M parameters answers with _ENOUGH_TOKENS.
_WORK_PER_SECOND = _ENOUGH_TOKENS * 135e6 / 6
# What an .npz of prompts holds.
_TOKEN_PORTS = [Port(name, "int64", ("rows", "tokens")) for name in ("input_ids", "attention_mask")]
_SOUND_PORTS = [Port("input_features", "float32", ("rows", "bands", "frames"))]


@dataclass(frozen=True)
class Budget:
    """How much is answered. It never depends on the clock, so that the gate's verdict does not."""

    min_prompts: int
    total_tokens: int

    @classmethod
    def for_model(cls, bundle: Bundle, task: str, gate: Gate, effort_seconds: float) -> "Budget":
        parameters = 0
        for graph in bundle.rewritable:
            model = onnx.load(Path(bundle.folder, graph), load_external_data=False)
            parameters += sum(math.prod(weight.dims) for weight in model.graph.initializer)
        # A fifth of the samples may tune the candidates, and the rest must suffice to judge them.
        min_prompts = max(_MIN_PROMPTS, TASKS[task].samples_needed(gate.min_samples) * 5 // 4)
        tokens = round(_WORK_PER_SECOND * effort_seconds / parameters)
        return cls(min_prompts, min(tokens, _ENOUGH_TOKENS))

    @property
    def answer_tokens(self) -> int:
        share = math.ceil(self.total_tokens / _MIN_PROMPTS)
        return min(max(share, _MIN_ANSWER_TOKENS), _MAX_ANSWER_TOKENS)

    def is_spent(self, prompts: int, tokens: int) -> bool:
        is_plenty = tokens >= self.total_tokens or prompts >= _MAX_PROMPTS
        return prompts >= self.min_prompts and is_plenty


class SampleReader:
    """Reads the samples at `path` for `model`, which is the portable model with its method."""

    def __init__(self, model: Any, path: str, budget: Budget, notes: list[str]) -> None:
        self._model, self._budget = model, budget
        self._is_speech = model.settings.input == "audio"
        self._context = _context(path, self._is_speech, notes)
        room = model.settings.context or 2**31
        self._answer_tokens = min(budget.answer_tokens, room // 2)
        self._prompt_tokens = min(_MAX_PROMPT_TOKENS, room - self._answer_tokens)

    def prompts(self) -> Iterator[Array]:
        """Each distinct prompt once, in a shuffled order that is always the same."""
        seen = set()
        for prompt in self._sounds() if self._is_speech else self._token_lists():
            if (key := hash(prompt.tobytes())) not in seen:
                seen.add(key)
                yield prompt
        if not seen:
            message = f"{self._context.name} holds no samples."
            raise StageError("samples", message, "Add some, or remove it.")

    def answer(self, prompt: Array) -> Values:
        """The feeds of one sample."""
        model, settings = self._model, self._model.settings
        if self._is_speech:
            rules = replace(settings.rules, max_new_tokens=self._answer_tokens, num_beams=1)
            encoded = encode_prompt(model, prompt)
            tokens = decode_window(model, replace(settings, rules=rules), encoded)
            start, answer = np.split(np.array([tokens]), [len(settings.start)], 1)
            return {"prompt": prompt, "start": start, "answer": answer, "free": np.True_}
        feeds = {"prompt": prompt}
        if settings.start:
            feeds["start"] = np.array([settings.start])
        answer = model.generate(prompt[0].tolist(), self._answer_tokens, num_beams=1)
        return feeds | {"answer": np.array([answer])}

    def answer_within_budget(self) -> list[Values]:
        answered, tokens, prompts = [], 0, self.prompts()
        for prompt in prompts:
            answered.append(self.answer(prompt))
            tokens += answered[-1]["answer"].size
            if self._budget.is_spent(len(answered), tokens):
                break
        if next(prompts, None) is not None:
            note = (
                f"{len(answered)} of the samples were used; their answers hold {tokens:,} tokens."
            )
            self._context.notes.append(note)
        return answered

    def write_splits(self, gate: Gate) -> split.Splits:
        answered = self.answer_within_budget()
        ports = [Port(name, value.dtype.name, None) for name, value in answered[0].items()]
        samples = Samples(range(len(answered)), lambda rows: answered[rows[0]], one_at_a_time=True)
        context = replace(self._context, inputs=ports, defaults={})
        needed = TASKS[self._model.settings.method].samples_needed(gate.min_samples)
        return split.write_splits(samples, context, split.Batching(), needed)

    def _sounds(self) -> Iterator[Array]:
        files = _files(self._context, sounds.SUFFIXES, "sound")
        if not files:
            for features in _npz_rows(self._context):
                yield features.astype(np.float32)[None]
        sound = self._model.settings.audio
        for file in _shuffled(files):
            audio = sounds.read_file(file, sound.sampling_rate)
            for first in range(0, len(audio), sound.n_samples):
                yield np.asarray(log_mel(audio[first : first + sound.n_samples], sound), np.float32)

    def _token_lists(self) -> Iterator[Array]:
        files, half = _files(self._context, readers.TEXT, "prompts"), self._prompt_tokens // 2
        ids: Any
        for ids in self._tokenized(files) if files else _npz_rows(self._context):
            if len(ids):  # Of a long prompt both ends are kept, since instructions stand there.
                yield np.array([[*ids[:half], *ids[half:][-half:]]], np.int64)

    def _tokenized(self, files: list[Path]) -> Iterator[list[int]]:
        name, settings = self._context.name, self._model.settings
        if settings.input == "ids":
            message = f"{name} holds text, but there is no tokenizer that run.py can use."
            raise StageError(
                "samples", message, "Add tokenizer.json, or give input_ids in an .npz."
            )
        for number, row in enumerate(_text_rows(files)):
            prompt: Any = _text(row)
            if settings.chat_template and row.chat:
                prompt = row.chat
            elif settings.chat_template and number % 2:
                # A chat model may get a plain text either way, so both ways are judged.
                prompt = [{"role": "user", "content": prompt}]
            problem = f"A chat in {name} does not suit the model"
            with explained("samples", problem, "Check its roles.", reads_samples=True):
                ids = self._model.token_ids(prompt)
            yield ids


def as_dropped(path: str, is_speech: bool) -> list[Any]:
    """The sound files, or the texts and chats, with nothing prepared. An .npz gives none."""
    context = _context(path, is_speech, notes=[])
    if is_speech:
        return _shuffled(_files(context, sounds.SUFFIXES, "sound"))
    rows = _text_rows(_files(context, readers.TEXT, "prompts"))
    return [list(row.chat) or _text(row) for row in rows]


def _context(path: str, is_speech: bool, notes: list[str]) -> Context:
    if is_speech:
        return Context(path, _SOUND_PORTS, None, max_rows=_MAX_ROWS, notes=notes)
    defaults = {"attention_mask": 1}
    return Context(path, _TOKEN_PORTS, None, max_rows=_MAX_ROWS, notes=notes, defaults=defaults)


def _shuffled(items: Any) -> list[Any]:
    """With a seed. Only the first samples may be used, and a file is often sorted."""
    return random.Random(0).sample(items, len(items))


def _files(context: Context, suffixes: tuple[str, ...], kind: str) -> list[Path]:
    """The files with these endings. There are none if the samples are in an .npz."""
    every_file = readers.files_in(Path(SNAPSHOT, context.path))
    if files := [file for file in every_file if file.suffix.lower() in suffixes]:
        readers.note_unread(context, files)
    elif not any(file.suffix.lower() == ".npz" for file in every_file):
        hint = f"Put files of these kinds there: {', '.join(suffixes)}."
        raise StageError("samples", f"{context.name} holds no {kind}.", hint)
    return files


def _npz_rows(context: Context) -> Iterator[Array]:
    samples = readers.read_samples(context, Preprocess())
    for row in _shuffled(range(len(samples.identities))):
        feeds = samples.feeds([row])
        prompt, mask = feeds[context.inputs[0].name][0], feeds.get("attention_mask")
        yield prompt if mask is None else prompt[mask[0] > 0]


def _text_rows(files: list[Path]) -> list[Row]:
    every_row = (row for file in files for row in read_rows(file))
    rows = tables.thinned(every_row, _MAX_ROWS, lambda row: (ascii(row.texts).encode(), None))
    return _shuffled(list({row.texts: row for row in rows}.values()))


def _text(row: Row) -> str:
    return "\n\n".join(row.texts)
