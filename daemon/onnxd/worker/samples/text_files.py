"""Sentences, pairs and their labels from a .txt file or a table."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxd.messages import StageError, private
from onnxd.worker.samples import labels, tables
from onnxd.worker.samples.context import file_name
from onnxd.worker.samples.tables import Record

_TEXT = ("text", "sentence", "review", "content", "document", "prompt", "comment", "tweet", "input")
_QUERIES, _PASSAGES = ("query", "question"), ("passage", "context", "document", "text", "answer")
_PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    *((query, passage) for query in _QUERIES for passage in _PASSAGES),
)
# A query's passages as lists, with the label that each list implies.
_LISTS = {"passages": None, "documents": None, "positive": 1, "negative": 0}
_HINT = 'Start the file with a header such as "text,label"; the label column is optional.'


@dataclass(frozen=True)
class Row:
    texts: tuple[str, ...]
    label: Any = None
    # Messages, up to the last that is not the assistant's.
    chat: Sequence[Record] = ()


def read_rows(path: Path, names: Sequence[str] = ()) -> Iterator[Row]:
    """Where the model's label `names` are all columns, those are the labels."""
    if path.suffix.lower() == ".txt":
        yield from (Row((line.strip(),)) for _, line in tables.lines(path) if line.strip())
        return
    for line, whole in _records(path):
        if chat := _chat(whole):
            yield Row(("\n".join(message["content"] for message in chat),), chat=chat)
            continue
        for record in _by_passage(whole):
            if not (columns := _text_columns(tuple(record))):
                problem = f"has no text column among {private(', '.join(record))}"
                raise tables.refuse(path, line, problem, 'Name the column "text".')
            if nested := [name for name in columns if isinstance(record[name], list | dict)]:
                problem = f'has a list or an object as its "{nested[0]}"'
                raise tables.refuse(path, line, problem, "Give each text as a string, by name.")
            texts = tuple(str(record[name] or "").strip() for name in columns)
            if any(texts):
                yield Row(texts, _label(record, names))


def holds_text(path: Path) -> bool:
    """Whether it is a text file, or a table with a column whose name says text."""
    try:
        return path.suffix.lower() in (".txt", *tables.SUFFIXES) and any(read_rows(path))
    except StageError:
        return False


def _is_message(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value and isinstance(value.get("content"), str)


def _chat(record: Record) -> list[Record]:
    """The record's first list of messages, without the assistant's at its end."""
    chat: list[Record] = []
    for value in record.values():
        if isinstance(value, list) and value and all(map(_is_message, value)):
            chat = list(value)
            break
    while chat and chat[-1]["role"] == "assistant":
        chat.pop()
    return chat


def _records(path: Path) -> Iterator[tuple[int, Record]]:
    """With their keys in lower case."""
    if path.suffix.lower() in tables.RECORD_SUFFIXES:
        for line, record in tables.records(path):
            yield line, {key.strip().lower(): value for key, value in record.items()}
        return
    if not (sheet := tables.table(path, lambda cells: _text_columns((*map(str.lower, cells),)))):
        message = f"{file_name(path)} has no text column"
        if path.suffix.lower() != ".xlsx":
            first = next((line for _, line in tables.lines(path) if line.strip()), "")[:80]
            message += f"; it starts with {private(repr(first))}"
        raise StageError("samples", f"{message}.", _HINT)
    header = [heading.lower() for heading in sheet.header]
    for line, cells in sheet.rows:
        yield line, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))


def _by_passage(record: Record) -> Iterator[Record]:
    query = next((record[key] for key in _QUERIES if key in record), None)
    lists = {
        key: value
        for key, value in record.items()
        if key in _LISTS or (key in _PASSAGES and isinstance(value, list))
    }
    if not query or not lists:
        yield record
        return
    for key, value in lists.items():
        passages = value if isinstance(value, list) else [value]
        marks = record.get("labels")
        if not isinstance(marks, list) or len(marks) != len(passages):
            marks = [_LISTS.get(key)] * len(passages)
        for passage, label in zip(passages, marks, strict=True):
            fields = passage if isinstance(passage, dict) else {"passage": passage}
            yield {"query": query, "label": label} | fields


def _label(record: Record, names: Sequence[str]) -> Any:
    if 1 < len(names) < len(record):
        columns = {labels.plain(key): value for key, value in record.items()}
        if all(name in columns for name in names):
            return [labels.plain(columns[name]) in ("1", "1.0", "true", "yes") for name in names]
    label = next((record[key] for key in labels.COLUMNS if record.get(key) not in (None, "")), None)
    return label if label is None or isinstance(label, list) else str(label).strip()


@functools.lru_cache
def _text_columns(header: tuple[str, ...]) -> tuple[str, ...]:
    options = (*_PAIRS, *((name,) for name in (*_TEXT, "comment_text", "instruction", "question")))
    return next((names for names in options if all(name in header for name in names)), ())
