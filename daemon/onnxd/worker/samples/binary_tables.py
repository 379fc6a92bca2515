"""Excel workbooks and Parquet files, each read by its library."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnxd.worker.errors import explained
from onnxd.worker.samples.context import file_name

_PARQUET_ROWS_AT_ONCE = 1024


def _explained(path: Path, format: str) -> contextlib.AbstractContextManager[None]:
    problem = f"{file_name(path)} cannot be read as {format}"
    hint = "Save or copy it again, with no password, or save it as CSV."
    return explained("samples", problem, hint, reads_samples=True)


def worksheets(path: Path) -> Iterator[Iterator[list[Any]]]:
    """The rows of each visible sheet. A formula gives its value, and an empty cell is ""."""

    def rows(sheet: Any) -> Iterator[list[Any]]:
        with _explained(path, "an .xlsx workbook"):
            sheet.reset_dimensions()  # Some programs record a wrong size.
            for cells in sheet.iter_rows(values_only=True):
                yield ["" if cell is None else cell for cell in cells]

    with _explained(path, "an .xlsx workbook"):
        import openpyxl

        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    return (rows(sheet) for sheet in workbook.worksheets if sheet.sheet_state == "visible")


def parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    with _explained(path, "a .parquet file"):
        import pyarrow.parquet

        for batch in pyarrow.parquet.ParquetFile(path).iter_batches(_PARQUET_ROWS_AT_ONCE):
            yield from batch.to_pylist()
