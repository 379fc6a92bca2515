"""Print rows as a table, CSV or JSON. Text from drops is escaped in each format."""

import contextlib
import csv
import json
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment
from rich.table import Table
from rich.text import Text

from onnxd.outbox.phrases import printable

# A non-breaking space: a Braille blank, which becomes a space once the lines are laid out.
GLUE = "\u2800"
# A longer word may be folded, so it does not force a table into blocks.
_MAX_WORD_WIDTH = 30
_COLUMN_GAP_WIDTH = 2


class _Console(Console):
    def render(self, *parts: Any, **options: Any) -> Iterator[Segment]:
        for segment in super().render(*parts, **options):
            yield segment._replace(text=segment.text.replace(GLUE, " "))

    def print(self, *parts: Any, **options: Any) -> None:
        escaped = [printable(part, keep="\n") if isinstance(part, str) else part for part in parts]
        super().print(*escaped, **options)


def console(stderr: bool = False) -> Console:
    # Names must not be read as markup, and no environment variable may force colour into a pipe.
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return _Console(
        markup=False, emoji=False, highlight=False, stderr=stderr, force_terminal=terminal
    )


@contextlib.contextmanager
def spinner(out: Console | None = None) -> Iterator[Callable[..., None]]:
    """Yield a function that shows the current activity. Off a terminal it prints only waits."""
    err = out or console(stderr=True)
    last_text = ""
    with err.status("") if err.is_terminal else contextlib.nullcontext() as status:

        def tell(text: str, waiting: bool = False) -> None:
            nonlocal last_text
            if status:
                status.update(Text(printable(text)))
            elif waiting and text != last_text:
                err.print(text, soft_wrap=True)
            last_text = text

        yield tell


def grid(
    rows: Iterable[Sequence[str]], headings: Sequence[str] = (), right: Sequence[int] = ()
) -> Table:
    """The columns in `right` hold figures, which are never folded."""
    rows = list(rows)
    table = Table(box=None, show_header=bool(headings), pad_edge=False)
    for index in range(len(headings or rows[0])):
        heading = printable(headings[index]) if headings else ""
        figures = index in right
        table.add_column(
            heading, overflow="fold", justify="right" if figures else "left", no_wrap=figures
        )
    for row in rows:
        table.add_row(*map(printable, row))
    return table


def _bytes_as_hex(value: object) -> object:
    return value.hex() if isinstance(value, bytes) else value


def print_rows(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """Print a table if it fits the terminal, and otherwise one block for each row."""

    def text(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
        return "" if value is None else printable(_bytes_as_hex(value))

    out, cells = console(), [[text(value) for value in row] for row in rows]
    widths = []
    for column in zip(columns, *cells, strict=True):
        words = [word for cell in column for word in cell.split()]
        longest_word = max(map(cell_len, words), default=0)
        widths.append(min(longest_word, _MAX_WORD_WIDTH) + _COLUMN_GAP_WIDTH)
    if sum(widths) - _COLUMN_GAP_WIDTH <= out.width:
        numbers = [
            index
            for index in range(len(columns))
            if any(isinstance(row[index], int | float) for row in rows)
        ]
        out.print(grid(cells, columns, numbers))
    else:
        for row in cells:
            out.print(grid(zip(columns, row, strict=True)))
            out.print()
    if not rows:
        out.print("No rows.")


def write_csv(file: IO[str], columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    def cell(value: object) -> object:
        if not isinstance(value, str):
            return _bytes_as_hex(value)
        text = printable(value, keep="\n")
        # A spreadsheet would take these for the start of a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(cell, columns))
    writer.writerows(map(cell, row) for row in rows)


def as_json(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def value(given: object) -> object:
        if isinstance(given, float) and not math.isfinite(given):
            return None
        return _bytes_as_hex(given)

    keys, seen = [], Counter[str]()
    for name in columns:  # A join may give two columns one name.
        keys.append(f"{name}:{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return json.dumps([dict(zip(keys, map(value, row), strict=True)) for row in rows], indent=2)
