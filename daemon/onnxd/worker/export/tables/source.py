"""A fitted model of tables as a `Source`. Its library gives every answer that is compared."""

import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxd.messages import StageError
from onnxd.runtime.dtypes import DTYPES
from onnxd.runtime.table import Column, Table
from onnxd.worker.export.libraries.tables import TableLibrary, feature_names
from onnxd.worker.export.source import Source, Strategy
from onnxd.worker.export.tables.conversion import convert
from onnxd.worker.export.tables.graph import GAP_TEXT, NUMBERS, Graph, RawColumn
from onnxd.worker.export.tables.made_up import RowMaker
from onnxd.worker.export.tables.wrappers import take_apart
from onnxd.worker.graph.facts import CLASSES, TABLE
from onnxd.worker.samples.cells import is_gap
from onnxd.worker.values import Array, Values, by_column, same

LARGE_BATCH_ROWS = 1000
_LABEL = "label"
_ROWS_PER_BATCH = 1024
_MAX_THRESHOLD_BATCHES, _MAX_THRESHOLD_CELLS = 30, 10_000_000


def _port(name: str, example: Array) -> onnx.ValueInfoProto:
    kind = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
    return onnx.helper.make_tensor_value_info(name, kind, ["batch", *example.shape[1:]])


class TableSource(Source):
    def __init__(self, format: str, name: str, model: Any, has_samples: bool) -> None:
        super().__init__(format, name)
        self._has_samples = has_samples
        self._parts = take_apart(model)
        self._library = TableLibrary(model, self._parts.estimator)
        self._names = feature_names(model)
        self._output = "probabilities" if self._library.classes else "values"
        self.hints.task = "classify" if self._library.classes else "regress"
        self.hints.versions, self.hints.table_library = self._library.versions, self._library
        # Whether skl2onnx has converted the estimator, which it may do in float32 as well.
        self._has_float32_form = False
        self._has_label = False
        # Whether the last graph must also give the library's answers to narrow dtypes.
        self._is_held_to_dtypes = False

    def strategies(self) -> Iterator[Strategy]:
        yield from self._forms("conversion", follows_dtypes=True)
        if self._is_held_to_dtypes:
            yield from self._forms("conversion for float64 columns", follows_dtypes=False)

    def _forms(self, name: str, follows_dtypes: bool) -> Iterator[Strategy]:
        write = functools.partial(self._write, follows_dtypes)
        yield f"{name} in float64", functools.partial(write, True)
        if self._has_float32_form:
            yield f"{name} with its estimator in float32", functools.partial(write, False)

    def _write(self, follows_dtypes: bool, in_doubles: bool, target: Path) -> None:
        graph, answer = convert(
            self._parts, self._names, self._library.classes, follows_dtypes, in_doubles
        )
        self._has_float32_form, self._has_label = answer.is_by_skl2onnx, bool(answer.label)
        self._is_held_to_dtypes = graph.reads_dtypes and not graph.has_skl2onnx_step
        if not follows_dtypes:
            for column in graph.columns_of(NUMBERS):
                column.needs_float64 = True
        self._rows = RowMaker(graph, answer.features, answer.splits)
        self._node_count = len(answer.splits.features)
        self._library.columns = graph.columns
        self._describe(graph)
        example = self.run(self._rows.feeds(self._rows.usual(1)))
        if self._has_float32_form and not self._has_samples:
            self._require_varied_answers()
        values = {_LABEL: answer.label, self._output: answer.matrix}
        model = graph.finish({values[name]: _port(name, array) for name, array in example.items()})
        described = {TABLE: self._table.to_dict(), CLASSES: self._library.classes}
        onnx.helper.set_model_props(
            model, {key: json.dumps(value, default=str) for key, value in described.items()}
        )
        onnx.save(model, target)

    def _require_varied_answers(self) -> None:
        """skl2onnx converts some estimators wrongly, and one answer to all rows would hide that."""
        usual = self._rows.feeds(self._rows.at_thresholds(LARGE_BATCH_ROWS))
        first, *others = self.run(usual)[self._output]
        if all(same(first, other) for other in others):
            raise StageError(
                "no-inputs",
                f"{self.name} gives one answer to every row that onnxd can make up, so its "
                "conversion cannot be verified.",
                "Drop a table of real rows beside it, as its samples.",
            )

    def _describe(self, graph: Graph) -> None:
        """Ask the library in which columns it takes a gap, and a category that it has not seen."""
        columns = graph.columns
        plain = [Column(name=column.name, input=column.input) for column in columns]
        self._table = Table(columns=tuple(plain), gap_text=GAP_TEXT, rows_per_batch=_ROWS_PER_BATCH)
        self._gaps, unseen = self._accepted(self._rows.gaps()), self._rows.unseen()
        self._unseen = self._accepted({c: cell for c, cell in unseen.items() if not c.is_closed})
        closed = unseen.keys() - self._unseen.keys()
        described = (
            replace(
                entry,
                takes_gaps=column in self._gaps,
                categories=tuple(column.categories) if column in closed else None,
                like_gaps=tuple(filter(is_gap, column.categories)) or None,
                needs_float64=column.needs_float64 or None,
            )
            for entry, column in zip(plain, columns, strict=True)
        )
        reads_dtypes = graph.reads_dtypes or None
        self._table = replace(self._table, columns=tuple(described), reads_dtypes=reads_dtypes)

    def _accepted(self, odd: dict[RawColumn, Any]) -> dict[RawColumn, Any]:
        """Those of the columns' odd cells that the library answers."""

        def answers(cells: dict[RawColumn, Any]) -> bool:
            try:
                outputs = self.run(self._rows.feeds(self._rows.with_cells(1, cells)))
            except Exception:
                return False
            return not np.isnan(outputs[self._output]).any()

        if answers(odd):
            return odd
        return {column: cell for column, cell in odd.items() if answers({column: cell})}

    def run(self, feeds: Values) -> Values:
        dtypes = feeds[DTYPES][0].tolist() if DTYPES in feeds else ()
        cells = by_column(self._table, feeds)
        labels = {_LABEL: self._library.labels(cells, dtypes)} if self._has_label else {}
        return labels | {self._output: self._library.answers(cells, dtypes)}

    def made_up_feeds(self) -> list[Values]:
        rows = self._rows
        batches = [rows.usual(1), rows.usual(1), rows.at_thresholds(LARGE_BATCH_ROWS)]
        batches.append(rows.with_cells(LARGE_BATCH_ROWS, self._gaps | self._unseen))
        return [*map(rows.feeds, batches)]

    def awkward_feeds(self) -> Iterator[tuple[str, Values]]:
        rows, count = self._rows, LARGE_BATCH_ROWS
        zeros = self._accepted(rows.zeros())
        for about, odd in {
            "gaps": self._gaps,
            "unseen categories": self._unseen,
            "zeros": zeros,
        }.items():
            if odd:
                yield f"with {about}", rows.feeds(rows.with_cells(count, odd))
        affordable = min(_MAX_THRESHOLD_BATCHES, _MAX_THRESHOLD_CELLS // (count * len(self._names)))
        for _ in range(min(-(-4 * self._node_count // count), affordable)):
            yield "at its trees' thresholds", rows.feeds(rows.at_thresholds(count))
        yield from self._narrow_feeds()

    def feeds_for_candidates(self) -> Iterator[tuple[str, Values]]:
        return itertools.islice(self._narrow_feeds(), 1)

    def _narrow_feeds(self) -> Iterator[tuple[str, Values]]:
        if not self._is_held_to_dtypes:
            return
        rows, count = self._rows, LARGE_BATCH_ROWS
        for dtypes in rows.dtype_mixes():
            for cells in (rows.at_thresholds(count), rows.with_cells(count, self._gaps)):
                yield "in narrow dtypes", rows.narrow_feeds(cells, dtypes)

    def failure(self, errors: dict[str, str]) -> StageError:
        parts = ", ".join(
            type(step).__name__ for step in [*self._parts.steps, self._parts.estimator]
        )
        return StageError(
            "mismatch",
            f"{self.name} ({parts}) does not convert to a graph with the answers of "
            f"{self._library.name}: {next(iter(errors.values()))}",
            "Replace its least usual step. docs/tables.md lists those that convert exactly.",
        )
