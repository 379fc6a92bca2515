"""Prompts, chats and sound files as samples, each with the float model's own answer."""

import random
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from onnxd.catalog.tasks import TASKS
from onnxd.messages import SNAPSHOT, Gate, Port, Preprocess, StageError
from onnxd.runtime.cache import encode_prompt
from onnxd.runtime.transcribe import log_mel, read_audio, spoken, windows
from onnxd.worker.errors import explained
from onnxd.worker.samples import readers, split, tables
from onnxd.worker.samples.batches import Samples
from onnxd.worker.samples.context import Context, file_name
from onnxd.worker.samples.text_files import read_rows
from onnxd.worker.values import Array, Values

_SOUNDS = (".wav", ".flac", ".ogg", ".mp3")
_MAX_PROMPT_TOKENS, _MAX_ANSWER_TOKENS = 512, 64
# Enough to know an agreement of 96% to within half a point.
_ENOUGH_TOKENS = 4096
_MIN_SAMPLES, _MAX_SAMPLES = 20, 320
# Answering the prompts may take this many times the effort's time for samples.
_TIME_FACTOR = 8
# What an .npz of prompts holds.
_TOKEN_PORTS = [Port(name, "int64", ("rows", "tokens")) for name in ("input_ids", "attention_mask")]
_SOUND_PORTS = [Port("input_features", "float32", ("rows", "bands", "frames"))]


def write(model: Any, path: str, gate: Gate, seconds: float, notes: list[str]) -> split.Splits:
    """`model` is the portable one, with its method."""
    is_speech = model.serving["method"] == "transcribe"
    ports = _SOUND_PORTS if is_speech else _TOKEN_PORTS
    context = Context(path, ports, None, max_rows=4 * _MAX_SAMPLES, notes=notes)
    context.defaults = {} if is_speech else {"attention_mask": 1}
    prompts = _distinct(_sounds(model, context) if is_speech else _texts(model, context))
    needed = TASKS[model.serving["method"]].samples_needed(gate.min_samples)
    least, end = max(_MIN_SAMPLES, needed * 5 // 4), time.monotonic() + _TIME_FACTOR * seconds
    answered: list[Values] = []
    tokens = 0
    for prompt in prompts:
        answered.append(_transcribed(model, prompt) if is_speech else _continued(model, prompt))
        tokens += answered[-1]["answer"].size
        is_plenty = tokens >= _ENOUGH_TOKENS or len(answered) >= _MAX_SAMPLES
        if len(answered) >= least and (is_plenty or time.monotonic() > end):
            break
    if not answered:
        raise StageError("samples", f"{context.name} holds no samples.", "Add some, or remove it.")
    if next(prompts, None) is not None:
        count = len(answered)
        notes.append(f"{count} of the samples were used; their answers hold {tokens:,} tokens.")
    feeds = [Port(name, value.dtype.name, None) for name, value in answered[0].items()]
    samples = Samples(range(len(answered)), lambda rows: answered[rows[0]], one_at_a_time=True)
    context = replace(context, inputs=feeds, defaults={})
    return split.write_splits(samples, context, split.Batching(), needed)


def _distinct(prompts: Iterator[Array]) -> Iterator[Array]:
    seen = set()
    for prompt in prompts:
        if (key := hash(prompt.tobytes())) not in seen:
            seen.add(key)
            yield prompt


def _shuffled(items: Any) -> list[Any]:
    """With a seed. Only the first samples may be used, and a file is often sorted."""
    return random.Random(0).sample(items, len(items))


def _transcribed(model: Any, features: Array) -> Values:
    tokens = spoken(model, model.settings, encode_prompt(model, features), None)
    start, answer = np.split(np.array([tokens]), [len(model.serving["start"])], 1)
    answer = answer[:, :_MAX_ANSWER_TOKENS]
    return {"prompt": features, "start": start, "answer": answer, "free": np.True_}


def _continued(model: Any, prompt: Array) -> Values:
    feeds = {"prompt": prompt}
    if start := model.serving["start"]:
        feeds["start"] = np.array([start])
    return feeds | {"answer": np.array([model.generate(prompt[0].tolist(), _max_tokens(model)[1])])}


def _max_tokens(model: Any) -> tuple[int, int]:
    """Of a prompt, and of its answer."""
    room = model.serving["context"] or 2**31
    answer = min(_MAX_ANSWER_TOKENS, room // 2)
    return min(_MAX_PROMPT_TOKENS, room - answer), answer


def _files(context: Context, suffixes: tuple[str, ...], kind: str) -> list[Path]:
    """Those with these endings. There are none if the samples are in an .npz."""
    every = readers.files_in(Path(SNAPSHOT, context.path))
    if files := [file for file in every if file.suffix.lower() in suffixes]:
        readers.note_unread(context, files)
    elif not any(file.suffix.lower() == ".npz" for file in every):
        hint = f"Put files of these kinds there: {', '.join(suffixes)}."
        raise StageError("samples", f"{context.name} holds no {kind}.", hint)
    return files


def _npz_rows(context: Context) -> Iterator[Array]:
    samples = readers.read_samples(context, Preprocess())
    for row in _shuffled(range(len(samples.identities))):
        feeds = samples.feeds([row])
        prompt, mask = feeds[context.inputs[0].name][0], feeds.get("attention_mask")
        yield prompt if mask is None else prompt[mask[0] > 0]


def _sounds(model: Any, context: Context) -> Iterator[Array]:
    if not (files := _files(context, _SOUNDS, "sound")):
        yield from (features.astype(np.float32)[None] for features in _npz_rows(context))
    settings, hint = model.settings.audio, "Save it again as WAV or FLAC, or remove it."
    for file in _shuffled(files):
        problem = f"{file_name(file)} cannot be read as sound"
        with explained("samples", problem, hint, reads_samples=True):
            audio = read_audio(file, settings.sampling_rate)
        for window in windows(audio, settings):
            yield np.asarray(log_mel(window, settings), np.float32)


def _texts(model: Any, context: Context) -> Iterator[Array]:
    files, half = _files(context, readers.TEXT, "prompts"), _max_tokens(model)[0] // 2
    ids: Any
    for ids in _tokenized(files, model, context) if files else _npz_rows(context):
        if len(ids):  # Of a long prompt both ends are kept, since instructions stand there.
            yield np.array([[*ids[:half], *ids[half:][-half:]]], np.int64)


def _tokenized(files: list[Path], model: Any, context: Context) -> Iterator[list[int]]:
    if model.serving["input"] == "ids":
        message = f"{context.name} holds text, but there is no tokenizer that run.py can use."
        raise StageError("samples", message, "Add tokenizer.json, or give input_ids in an .npz.")
    every = (row for file in files for row in read_rows(file))
    rows = tables.thinned(every, context.max_rows, lambda row: (ascii(row.texts).encode(), None))
    for number, row in enumerate(_shuffled(list({row.texts: row for row in rows}.values()))):
        text, chat = "\n\n".join(row.texts), row.chat
        if not chat and number % 2:  # A chat model may get a plain text either way: judge both.
            chat = [{"role": "user", "content": text}]
        problem = f"A chat in {context.name} does not suit the model"
        with explained("samples", problem, "Check its roles.", reads_samples=True):
            ids = model.token_ids(chat if chat and "chat_template" in model.serving else text)
        yield ids
