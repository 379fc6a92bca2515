"""Rows of tables in any format, read as a stream so that a long file takes little memory."""

import csv
import itertools
import json
import re
import zlib
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from onnxd.messages import StageError
from onnxd.worker.samples import binary_tables
from onnxd.worker.samples.context import file_name

T = TypeVar("T")
Record = dict[str, Any]
Lines = Iterator[tuple[int, str]]
Rows = Iterator[tuple[int, list[Any]]]
SUFFIXES = (".tsv", ".csv", ".jsonl", ".xlsx", ".parquet")
# These name the cells in each row, and have no header to search for.
RECORD_SUFFIXES = (".jsonl", ".parquet")
# By ending, in the order in which they are tried.
_DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|", ".txt": ",;\t| "}
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_QUOTED = re.compile(r'"([^"]|"")*+"')
_OPENED = re.compile(r'(^|\t)"([^"]|"")*+$')
_CELLS = re.compile(r'(("([^"]|"")*+"|[^\t\n"]*)(\t|$))+')
_MAX_LINES_TO_HEADER = 20
_MAX_CELL_CHARACTERS = 1 << 24
_MAX_CELL_LINES = 200
_ROWS_KEPT_OF_EACH_LABEL = 50
_MAX_LABELS_COUNTED = 100


def refuse(path: Path, line: int, problem: str, hint: str) -> StageError:
    return StageError("samples", f"{file_name(path)}, line {line}, {problem}.", hint)


def lines(path: Path) -> Lines:
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, 1):
            if _NOT_TEXT.search(line):
                hint = 'Save it as UTF-8 ("CSV UTF-8" in Excel).'
                raise refuse(path, number, "is not UTF-8 text", hint)
            yield number, line.removesuffix("\n")


def records(path: Path) -> Iterator[tuple[int, Record]]:
    """Of a file with one of RECORD_SUFFIXES."""
    if path.suffix.lower() == ".parquet":
        return enumerate(binary_tables.parquet_records(path), 1)
    return _json_records(path)


def _json_records(path: Path) -> Iterator[tuple[int, Record]]:
    for line, text in lines(path):
        if not text.strip():
            continue
        try:
            record = json.loads(text)
        except ValueError as error:
            hint = 'Write one object on each line, such as {"text": "…", "label": 1}.'
            raise refuse(
                path, line, f"is not JSON: {error.args[0].partition(':')[0]}", hint
            ) from error
        yield line, record if isinstance(record, dict) else {"text": record}


class Sheet(NamedTuple):
    header: list[str]
    # Each with its line's number. Cells are strings, or also numbers if the format has those.
    rows: Rows
    delimiter: str = ""


def table(path: Path, is_header: Callable[[list[str]], object]) -> Sheet | None:
    """The first line that `is_header` under some delimiter, and the rows of cells below it."""
    if path.suffix.lower() == ".xlsx":
        return _worksheet(path, is_header)
    csv.field_size_limit(_MAX_CELL_CHARACTERS)
    rest = lines(path)
    for _, line in itertools.islice(rest, _MAX_LINES_TO_HEADER):
        for delimiter in _DELIMITERS[path.suffix.lower()]:
            (cells,) = csv.reader([line], delimiter=delimiter, skipinitialspace=True)
            header = [cell.strip() for cell in cells]
            if not is_header(header):
                continue
            if delimiter == "\t":
                rows = _tab_rows(rest, len(header), quotes_all=line[0] == '"')
            else:
                rows = _rows(path, rest, delimiter)
            return Sheet(
                header, _filled(header, _checked(path, header, rows, delimiter)), delimiter
            )
    return None


def _worksheet(path: Path, is_header: Callable[[list[str]], object]) -> Sheet | None:
    """The first that has such a header. A workbook's rows leave out their last empty cells."""
    for worksheet in binary_tables.worksheets(path):
        rows = enumerate(worksheet, 1)
        for _, cells in itertools.islice(rows, _MAX_LINES_TO_HEADER):
            header = [str(cell).strip() for cell in cells]
            if header and is_header(header):
                blank = [""] * len(header)
                whole = ((line, [*cells, *blank][: len(blank)]) for line, cells in rows)
                return Sheet(header, _filled(header, whole))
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
            next_line = ahead[0][1] if ahead else ""
            tabs = {text.count("\t") for text in (line, next_line) if text}
            joined = itertools.accumulate(
                (text for _, text in ahead), "{}\n{}".format, initial=line
            )
            whole = next((text for text in joined if not _OPENED.search(text)), line)
            if tabs != {width - 1} and _CELLS.fullmatch(whole):
                line = whole
                for _ in range(whole.count("\n")):
                    ahead.popleft()
        ahead.extend(itertools.islice(rest, _MAX_CELL_LINES - len(ahead)))
        cells = line.split("\t")
        if "\n" in line or (len(cells) > width and '"' in line):
            yield number, next(csv.reader([line], delimiter="\t"))
        else:
            yield number, [_unquoted(cell, quotes_all) for cell in cells]


def _unquoted(cell: str, quotes_all: bool) -> str:
    if _QUOTED.fullmatch(cell) and (quotes_all or '""' in cell):
        return cell[1:-1].replace('""', '"')
    return cell


def _checked(path: Path, header: list[str], rows: Rows, delimiter: str) -> Rows:
    for line, cells in rows:
        cells = [delimiter.join(cells)] if len(header) == 1 else cells
        if any(cell.strip() for cell in cells[len(header) :]):
            problem = f"has {len(cells)} cells under {len(header)} headings"
            raise refuse(path, line, problem, f"Put quotes around text that holds {delimiter!r}.")
        yield line, cells[: len(header)]


def _filled(header: list[str], rows: Rows) -> Rows:
    """Without the rows that are empty, or that repeat the header."""
    for line, cells in rows:
        pairs = zip(cells, header, strict=False)
        repeats_header = all(str(cell).strip().lower() == name.lower() for cell, name in pairs)
        if any(str(cell).strip() for cell in cells) and not repeats_header:
            yield line, cells


def thinned(
    rows: Iterable[T], limit: int | None, key: Callable[[T], tuple[bytes, Hashable]]
) -> list[T]:
    """About `limit` rows from all over, in their order.

    `key` gives a row's identity and its label. Rows with the same identity stay or go together.
    The first few rows of each label stay, so that a rare label is not lost.
    """
    kept: list[tuple[int, T]] = []
    seen, cutoff = Counter[Hashable](), 1 << 32
    for number, row in enumerate(rows):
        identity, label = key(row)
        if label in seen or len(seen) < _MAX_LABELS_COUNTED:
            seen[label] += 1
        is_early = label is not None and 0 < seen[label] <= _ROWS_KEPT_OF_EACH_LABEL
        # The hash's seed changes every 1,000 rows, so that one huge group can be thinned too.
        lot = -1 if is_early else zlib.crc32(identity, number // 1000)
        if lot < cutoff:
            kept.append((lot, row))
        if limit and len(kept) > 2 * limit and cutoff:
            cutoff //= 2
            kept = [entry for entry in kept if entry[0] < cutoff]
    return [row for _, row in kept]
