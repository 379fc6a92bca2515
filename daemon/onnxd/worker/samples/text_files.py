"""Sentences and their labels from .txt, .tsv, .csv and .jsonl files."""

import csv
import io
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxd.messages import SNAPSHOT, StageError

_TEXT = ("text", "sentence", "review", "content", "document", "prompt", "comment", "tweet", "input")
_PAIRS = (
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "context"),
    ("query", "passage"),
)
_LABEL = ("label", "labels", "class", "target", "sentiment", "category")
_HINT = 'Start the file with a header such as "text,label"; the label column is optional.'


@dataclass(frozen=True)
class Row:
    texts: tuple[str, ...]
    label: str | None = None


def read_rows(path: Path) -> list[Row]:
    name = path.relative_to(SNAPSHOT).as_posix()
    try:
        content = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        message = f"{name} is not UTF-8 text (byte {error.start})."
        raise StageError("samples", message, 'Save it as UTF-8 ("CSV UTF-8" in Excel).') from error
    if "\0" in content:
        raise StageError("samples", f"{name} is not UTF-8 text.", "Save it as UTF-8.")
    suffix = path.suffix.lower()
    if suffix == ".txt":
        return [Row((line.strip(),)) for line in content.split("\n") if line.strip()]
    records = _json_records(content, name) if suffix == ".jsonl" else _table(content, name, suffix)
    rows = []
    for line, record in records:
        if not (columns := _text_columns(list(record))):
            message = f"{name}, line {line}, has no text column among {', '.join(record)}."
            raise StageError("samples", message, 'Name the column "text".')
        texts = tuple(str(record[column] or "").strip() for column in columns)
        label = next((record[key] for key in _LABEL if record.get(key) not in (None, "")), None)
        if any(texts):
            rows.append(Row(texts, None if label is None else str(label).strip()))
    return rows


def _text_columns(header: Sequence[str]) -> tuple[str, ...]:
    options = (*_PAIRS, *((name,) for name in _TEXT))
    return next((names for names in options if set(names) <= set(header)), ())


def _json_records(content: str, name: str) -> Iterator[tuple[int, Mapping[str, object]]]:
    for line, text in enumerate(content.split("\n"), 1):
        if text.strip():
            try:
                record = json.loads(text)
            except ValueError as error:
                hint = 'Write one object on each line, such as {"text": "…", "label": 1}.'
                raise StageError("samples", f"{name}, line {line}, is not JSON.", hint) from error
            fields = record if isinstance(record, dict) else {"text": record}
            yield line, {key.strip().lower(): value for key, value in fields.items()}


def _table(content: str, name: str, suffix: str) -> Iterator[tuple[int, Mapping[str, object]]]:
    """The header is the first line that names a text column, and shows the delimiter too."""
    lines = content.split("\n")
    headers = (
        (start, delimiter, [cell.strip().lower() for cell in cells])
        for start, line in enumerate(lines[:20])
        for delimiter in ("\t,;|" if suffix == ".tsv" else ",;\t|")
        for cells in csv.reader([line], delimiter=delimiter, skipinitialspace=True)
    )
    found = next((header for header in headers if _text_columns(header[2])), None)
    if found is None:
        first = next((line for line in lines if line.strip()), "")[:80]
        raise StageError("samples", f"{name} has no text column; it starts with {first!r}.", _HINT)
    start, delimiter, header = found
    body = lines[start + 1 :]
    stream = io.StringIO("\n".join(body))
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        numbered = [(start + 1 + reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        if delimiter != "\t":
            message = f"{name}, line {start + 1 + reader.line_num}: {error}."
            hint = 'Close every quote, and write a quote in a cell as "".'
            raise StageError("samples", message, hint) from error
        # Most .tsv files have no quoting, so a quote there is plain text.
        numbered = list(enumerate((line.split("\t") for line in body), start + 2))
    for line, cells in numbered:
        if len(header) == 1:
            cells = [delimiter.join(cells)]
        if any(cell.strip() for cell in cells[len(header) :]):
            message = f"{name}, line {line}, has {len(cells)} cells under {len(header)} headings."
            raise StageError(
                "samples", message, f"Put quotes around text that holds {delimiter!r}."
            )
        if [cell.strip().lower() for cell in cells] != header:
            yield line, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
