"""Rows of .csv, .tsv and .jsonl files, read as a stream so that a long file takes little memory."""

import csv
import itertools
import json
import re
import zlib
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

from onnxd.messages import StageError
from onnxd.worker.samples.context import file_name

T = TypeVar("T")
Record = dict[str, Any]
Lines = Iterator[tuple[int, str]]
SUFFIXES = (".tsv", ".csv", ".jsonl")
# By ending, in the order in which they are tried.
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".txt": ",;\t| "}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_QUOTED = re.compile(r'"([^"]|"")*+"')
_OPENED = re.compile(r'(^|\t)"([^"]|"")*+$')
_CELLS = re.compile(r'(("([^"]|"")*+"|[^\t\n"]*)(\t|$))+')
_HEADER_LINES, _MAX_CELL, _MAX_CELL_LINES = 20, 1 << 24, 200
_KEPT_OF_EACH, _MAX_LABELS = 50, 100


def refuse(path: Path, line: int, problem: str, hint: str) -> StageError:
    return StageError("samples", f"{file_name(path)}, line {line}, {problem}.", hint)


def lines(path: Path) -> Lines:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if _NOT_TEXT.search(line):
                hint = 'Save it as UTF-8 ("CSV UTF-8" in Excel).'
                raise refuse(path, number, "is not UTF-8 text", hint)
            yield number, line.removesuffix("\n")


def json_records(path: Path) -> Iterator[tuple[int, Record]]:
    for line, text in (own for own in lines(path) if own[1].strip()):
        try:
            record = json.loads(text)
        except ValueError as error:
            hint = 'Write one object on each line, such as {"text": "…", "label": 1}.'
            raise refuse(
                path, line, f"is not JSON: {error.args[0].partition(':')[0]}", hint
            ) from error
        fields = record if isinstance(record, dict) else {"text": record}
        yield line, {key.strip().lower(): value for key, value in fields.items()}


def table(
    path: Path, is_header: Callable[[list[str]], object]
) -> tuple[list[str], Iterator[tuple[int, list[str]]]] | None:
    """The first line that `is_header` under some delimiter, and the rows of cells below it."""
    csv.field_size_limit(_MAX_CELL)
    rest = lines(path)
    for _, line in itertools.islice(rest, _HEADER_LINES):
        for delimiter in _DELIMITERS[path.suffix.lower()]:
            (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            if is_header(header := [cell.strip().lower() for cell in cells]):
                is_tsv = delimiter == "\t"
                rows = (
                    _tab_rows(rest, len(header), line[0] == '"')
                    if is_tsv
                    else _rows(path, rest, delimiter)
                )
                return header, _under(path, header, rows, delimiter)
    return None


def _rows(path: Path, rest: Lines, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    numbers: list[int] = []

    def noted() -> Iterator[str]:
        for number, line in rest:
            numbers.append(number)
            yield line + "\n"

    try:
        for cells in csv.reader(noted(), delimiter=delimiter, skipinitialspace=True, strict=True):
            yield numbers[0], cells
            numbers.clear()
    except csv.Error as error:
        hint = 'Close every quote, and write a quote in a cell as "".'
        raise refuse(path, numbers[0], f"has a stray quote ({error})", hint) from error


def _tab_rows(rest: Lines, width: int, quotes_all: bool) -> Iterator[tuple[int, list[str]]]:
    """Most such files have no quoting, so a quote is text unless nothing else would explain it."""
    ahead = deque(itertools.islice(rest, _MAX_CELL_LINES))
    while ahead:
        number, line = ahead.popleft()
        if _OPENED.search(line):
            tabs = {own.count("\t") for own in (line, ahead[0][1] if ahead else "") if own}
            joined = itertools.accumulate((own for _, own in ahead), "{}\n{}".format, initial=line)
            whole = next((own for own in joined if not _OPENED.search(own)), line)
            if tabs != {width - 1} and _CELLS.fullmatch(whole):
                line = whole
                for _ in range(whole.count("\n")):
                    ahead.popleft()
        ahead.extend(itertools.islice(rest, _MAX_CELL_LINES - len(ahead)))
        cells = line.split("\t")
        if "\n" in line or (len(cells) > width and '"' in line):
            yield number, next(csv.reader([line], delimiter="\t"))
        else:
            quoted = [_QUOTED.fullmatch(own) and (quotes_all or '""' in own) for own in cells]
            unquoted = (own[1:-1].replace('""', '"') for own in cells)
            yield number, [b if q else a for a, b, q in zip(cells, unquoted, quoted, strict=True)]


def _under(
    path: Path, header: list[str], rows: Iterator[tuple[int, list[str]]], delimiter: str
) -> Iterator[tuple[int, list[str]]]:
    for line, cells in rows:
        cells = [delimiter.join(cells)] if len(header) == 1 else cells
        if any(cell.strip() for cell in cells[len(header) :]):
            problem = f"has {len(cells)} cells under {len(header)} headings"
            raise refuse(path, line, problem, f"Put quotes around text that holds {delimiter!r}.")
        repeats_header = all(a.strip().lower() == b for a, b in zip(cells, header, strict=False))
        if any(cell.strip() for cell in cells) and not repeats_header:
            yield line, cells[: len(header)]


def thinned(
    rows: Iterable[T], limit: int | None, key: Callable[[T], tuple[bytes, Hashable]]
) -> list[T]:
    """About `limit` rows from all over, in their order.

    `key` gives what keeps rows together, and their label. The first few of each label stay, so
    that a rare one is not lost.
    """
    kept: list[tuple[int, T]] = []
    seen, cutoff = Counter[Hashable](), 1 << 32
    for number, row in enumerate(rows):
        identity, label = key(row)
        if label in seen or len(seen) < _MAX_LABELS:
            seen[label] += 1
        is_early = label is not None and 0 < seen[label] <= _KEPT_OF_EACH
        # The lot is drawn anew now and then, so that one huge group can be thinned too.
        if (lot := -1 if is_early else zlib.crc32(identity, number // 1000)) < cutoff:
            kept.append((lot, row))
        if limit and len(kept) > 2 * limit and cutoff:
            cutoff //= 2
            kept = [own for own in kept if own[0] < cutoff]
    return [row for _, row in kept]
