"""Rows of a table or of numbers. Only a model that was converted from tables has a library."""

import functools
from dataclasses import replace
from typing import Any

from onnxd.messages import LibrarySpeed
from onnxd.runtime.settings import ItemSettings
from onnxd.runtime.table import Table
from onnxd.worker.benchmark import timing
from onnxd.worker.export.libraries.base import Item, ItemKind, Library
from onnxd.worker.export.source import Source
from onnxd.worker.values import Values, by_column

_ROWS_COMPARED_OF_EACH_KIND = 12
_SECONDS_FOR_EACH_TIMING = 1.5


class Rows(ItemKind):
    def fits(self) -> bool:
        return True

    def add_preparation(self, settings: ItemSettings) -> ItemSettings:
        context = self.subject.context
        is_flat = all(len(port.shape or ()) <= 2 for port in context.inputs)
        table = context.table if is_flat else None
        # Without names or strings, the rows go to the graph as they are.
        has_strings = any(port.type == "string" for port in context.inputs)
        if table and not (
            table.has_names or has_strings or self.subject.source.hints.table_library
        ):
            table = None
        return replace(settings, input="rows", table=table)

    def proof_items(self, settings: ItemSettings) -> Any:
        return self.subject.example

    def open_library(self, settings: ItemSettings) -> Library | None:
        library: Library | None = self.subject.source.hints.table_library
        return library

    def items(self, settings: ItemSettings) -> list[Item]:
        """Dicts in the reverse of the model's order, or else lists. A gap is None."""
        source, items = self.subject.source, []
        table = _own_table(source, settings)
        batches = {"a usual row": source.made_up_feeds()[0]}
        batches |= {f"a row {about}": feeds for about, feeds in source.awkward_feeds()}
        for about, feeds in batches.items():
            first = {name: array[:_ROWS_COMPARED_OF_EACH_KIND] for name, array in feeds.items()}
            columns = by_column(table, first)
            for cells in zip(*(column.tolist() for column in columns.values()), strict=True):
                row = {
                    key: None if cell != cell else cell
                    for key, cell in zip(columns, cells, strict=True)
                }
                if table.has_names:
                    items.append(Item(dict(reversed(row.items())), about))
                else:
                    items.append(Item([*map(row.get, range(len(table.columns)))], about))
        return items


def _own_table(source: Source, settings: ItemSettings) -> Table:
    """Without the names that only the samples have given, which the library does not know."""
    assert settings.table
    pairs = zip(settings.table.columns, source.hints.table_library.columns, strict=True)
    columns = tuple(replace(column, name=own.name) for column, own in pairs)
    return replace(settings.table, columns=columns)


def library_speeds(source: Source, model: Any) -> tuple[LibrarySpeed, ...]:
    """The library and `predict` get the same DataFrame or array, and `run` the same cells."""
    library, table, speeds = source.hints.table_library, _own_table(source, model.settings), []
    one_row, _, many_rows, *_ = source.made_up_feeds()
    for feeds in (one_row, many_rows):
        rows = library.rows(by_column(table, feeds))
        own_call, predict = (
            functools.partial(_call_on, rows, call) for call in (library.call, model.predict)
        )
        by_method, by_run = timing.measure(
            own_call, [predict, model.run], feeds, _SECONDS_FOR_EACH_TIMING, timing.is_decided
        )
        assert by_method.baseline_p50_ms and by_method.speedup and by_run.speedup
        speeds.append(
            LibrarySpeed(len(rows), by_method.baseline_p50_ms, by_method.speedup, by_run.speedup)
        )
    return tuple(speeds)


def _call_on(rows: Any, call: Any, _: Values) -> Any:
    return call(rows)
