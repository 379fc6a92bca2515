"""Prompts, chats and sound files as samples, each with the source's own answer."""

import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.catalog.tasks import TASKS
from onnxd.messages import SNAPSHOT, Export, Port, StageError
from onnxd.runtime.cache import encode_prompt
from onnxd.runtime.transcribe import log_mel, read_audio, spoken, windows
from onnxd.worker.errors import explained
from onnxd.worker.export.formats.language_model import LanguageModel
from onnxd.worker.samples import readers, split, tables
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context, file_name
from onnxd.worker.samples.text_files import read_rows
from onnxd.worker.values import Array, Values

_SOUNDS = (".wav", ".flac", ".ogg", ".mp3")
_MAX_PROMPT, _ANSWER = 512, 64
# Enough to know an agreement of 96% to within half a point.
_TOKENS, _MAX_SAMPLES = 4096, 320
_MIN_SAMPLES, _TIMES_EFFORT = 20, 8


def write(
    request: Export, source: LanguageModel, model: Any, inputs: Sequence[Port], notes: list[str]
) -> split.Splits:
    if not request.drop.samples or not model.serving:
        return split.Splits()
    context = Context(request.drop.samples, inputs, None, max_rows=4 * _MAX_SAMPLES, notes=notes)
    prompts = _distinct(_prompts(request, source, model, context))
    needed = TASKS[source.task].samples_needed(request.accuracy.min_samples)
    least, end = (
        max(_MIN_SAMPLES, needed * 5 // 4),
        time.monotonic() + _TIMES_EFFORT * request.seconds,
    )
    found: list[Values] = []
    for prompt in prompts:
        found.append(_answered(source, model, prompt))
        tokens = sum(own["answer"].size for own in found)
        if len(found) >= least and (
            tokens >= _TOKENS or len(found) >= _MAX_SAMPLES or time.monotonic() > end
        ):
            break
    if not found:
        raise StageError("samples", f"{context.name} holds no samples.", "Add some, or remove it.")
    if next(prompts, None) is not None:
        notes.append(
            f"{len(found)} of the samples were used; their answers hold {tokens:,} tokens."
        )
    ports = [Port(name, own.dtype.name, None) for name, own in found[0].items()]
    samples = Samples(range(len(found)), lambda rows: found[rows[0]], one_at_a_time=True)
    return split.write_splits(samples, replace(context, inputs=ports), split.Batching(), needed)


def _distinct(prompts: Iterator[Array]) -> Iterator[Array]:
    seen = set()
    for prompt in prompts:
        if (key := hash(prompt.tobytes())) not in seen:
            seen.add(key)
            yield prompt


def _answered(source: LanguageModel, model: Any, prompt: Array) -> Values:
    """By the portable model, which is faster than the source and is verified on these answers."""
    if source.task == "transcribe":
        tokens = spoken(model, model.settings, encode_prompt(model, prompt), None)
        start, answer = np.split(np.array([tokens]), [len(model.serving["start"])], 1)
        return {"prompt": prompt, "start": start, "answer": answer[:, :_ANSWER], "free": np.True_}
    answer = np.array([model.generate(prompt[0].tolist(), _sizes(source)[1])])
    begun = {"start": np.array([source.start])} if source.start else {}
    return {"prompt": prompt, **begun, "answer": answer}


def _sizes(source: LanguageModel) -> tuple[int, int]:
    """The most tokens of a prompt and of its answer."""
    answer = min(_ANSWER, (room := source.context or 2**31) // 2)
    return min(_MAX_PROMPT, room - answer), answer


def _prompts(
    request: Export, source: LanguageModel, model: Any, context: Context
) -> Iterator[Array]:
    """In a seeded random order, since only the first may be used."""
    path, shuffle = Path(SNAPSHOT, context.path), random.Random(0).sample
    is_speech = source.task == "transcribe"
    kinds = _SOUNDS if is_speech else readers.TEXT
    files = [own for own in readers.files_in(path) if own.suffix.lower() in kinds]
    prompts: Any
    if not files and not any(own.suffix.lower() == ".npz" for own in readers.files_in(path)):
        message = f"{context.name} holds no {'sound' if is_speech else 'prompts'}."
        raise StageError("samples", message, f"Put files of these kinds there: {', '.join(kinds)}.")
    if files:
        readers.note_unread(context, files)
    if not files:
        samples = readers.read_samples(context, request.preprocess)
        count = len(samples.identities)
        rows = (samples.feeds([row]) for row in shuffle(range(count), count))
        prompts = (_unpadded(own, context.inputs[0].name) for own in rows)
    elif is_speech:
        prompts = (own for file in shuffle(files, len(files)) for own in _heard(file, model))
    else:
        prompts = _read(files, model, context)
    half = _sizes(source)[0] // 2
    for prompt in prompts:
        if is_speech:
            yield np.asarray(prompt, np.float32)[None]
        elif len(prompt):  # Instructions stand at either end of a long one.
            yield np.array([[*prompt[:half], *prompt[half:][-half:]]], np.int64)


def _unpadded(feeds: Values, name: str) -> Any:
    row, mask = feeds[name][0], feeds.get("attention_mask")
    return row if mask is None or row.ndim > 1 else row[mask[0] > 0]


def _heard(file: Path, model: Any) -> Iterator[Array]:
    how, hint = model.settings.audio, "Save it again as WAV or FLAC, or remove it."
    with explained(
        "samples", f"{file_name(file)} cannot be read as sound", hint, reads_samples=True
    ):
        audio = read_audio(file, how.sampling_rate)
    return (log_mel(own, how)[0] for own in windows(audio, how))


def _read(files: list[Path], model: Any, context: Context) -> Iterator[list[int]]:
    if model.serving["input"] == "ids":
        message = f"{context.name} holds text, but there is no tokenizer that run.py can use."
        raise StageError("samples", message, "Add tokenizer.json, or give input_ids in an .npz.")
    every = (row for file in files for row in read_rows(file))
    rows = tables.thinned(every, context.max_rows, lambda row: (ascii(row.texts).encode(), None))
    rows = list({row.texts: row for row in rows}.values())
    for number, row in enumerate(random.Random(0).sample(rows, len(rows))):
        text = "\n\n".join(row.texts)
        # A chat model may be given a plain text either way, so it is judged in both.
        chat = row.chat or [{"role": "user", "content": text}] * (number % 2)
        with explained(
            "samples",
            f"A chat in {context.name} does not suit the model",
            "Check its roles.",
            reads_samples=True,
        ):
            ids = model.token_ids(chat if chat and "chat_template" in model.serving else text)
        yield ids
