"""Rows as a table of 80 columns, as CSV and as JSON. Text from drops stays text in each."""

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

# A space at which no line breaks. It is a blank of Braille's until the lines are laid out.
GLUE = "\u2800"


class _Console(Console):
    def render(self, *parts: Any, **how: Any) -> Iterator[Segment]:
        for own in super().render(*parts, **how):
            yield own._replace(text=own.text.replace(GLUE, " "))

    def print(self, *parts: Any, **how: Any) -> None:
        super().print(*(printable(p, keep="\n") if isinstance(p, str) else p for p in parts), **how)


def console(stderr: bool = False) -> Console:
    # Nothing in a name may count as markup, and no variable may put colour into a pipe.
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return _Console(
        markup=False, emoji=False, highlight=False, stderr=stderr, force_terminal=terminal
    )


@contextlib.contextmanager
def spinner(out: Console | None = None) -> Iterator[Callable[..., None]]:
    """Yield a way to say what goes on now. Off a terminal, only waits are worth a line."""
    err, told = out or console(stderr=True), [""]
    with err.status("") if err.is_terminal else contextlib.nullcontext() as status:

        def tell(text: str, waiting: bool = False) -> None:
            if status:
                status.update(Text(printable(text)))
            elif waiting and text != told[0]:
                err.print(text, soft_wrap=True)
            told[0] = text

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


def _plain(value: object) -> object:
    return value.hex() if isinstance(value, bytes) else value


def print_rows(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    """As a table where that fits, and else as one block for each row."""

    def text(value: object) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if 1e4 <= abs(value) < 1e15 else f"{value:.4g}"
        return "" if value is None else printable(_plain(value))

    out, cells = console(), [[text(value) for value in row] for row in rows]
    words = [
        [w for c in (name, *own) for w in c.split()]
        for name, *own in zip(columns, *cells, strict=True)
    ]
    widths = [min(max(map(cell_len, own), default=0), 30) + 2 for own in words]
    if sum(widths) - 2 <= out.width:
        numbers = [
            i for i in range(len(columns)) if any(isinstance(r[i], int | float) for r in rows)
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
            return _plain(value)
        text = printable(value, keep="\n")
        # A spreadsheet would take these for the start of a formula.
        return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text

    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(cell, columns))
    writer.writerows(map(cell, row) for row in rows)


def as_json(columns: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def value(given: object) -> object:
        return None if isinstance(given, float) and not math.isfinite(given) else _plain(given)

    keys, seen = [], Counter[str]()
    for name in columns:  # A join may give two columns one name.
        keys.append(f"{name}:{seen[name]}" if seen[name] else name)
        seen[name] += 1
    return json.dumps([dict(zip(keys, map(value, row), strict=True)) for row in rows], indent=2)
