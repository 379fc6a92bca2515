"""Categories as numbers. An encoder fills the lookup table itself, so all its options hold."""

import copy
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from onnx import numpy_helper
from sklearn.preprocessing import OneHotEncoder

from onnxd.messages import StageError
from onnxd.worker.export.tables.graph import (
    GAP_TEXT,
    ML,
    NEVER_WIDER,
    NUMBERS,
    STRINGS,
    Feature,
    Features,
    Graph,
    no_converter,
)
from onnxd.worker.values import Array

# A one-hot encoder's dense output for so many categories at once is still small.
_CATEGORIES_AT_ONCE = 256
# Stands for any category that an encoder has not seen.
_UNSEEN_TEXT, _UNSEEN_NUMBER = "\0unseen", -(2**31) + 7


def is_textual(categories: Sequence[Any]) -> bool:
    return any(isinstance(category, str) for category in categories)


def look_up(
    graph: Graph, feature: Feature, categories: list[Any], table: Array, rows: dict[str, int | None]
) -> str:
    """The table's row for each cell. It starts with a row for each category.

    `rows` has the row for a "gap" and for an "unseen" category. With None, such a cell is an error.
    """
    gap_row, unseen_row = (
        len(table) if rows[key] is None else rows[key] for key in ("gap", "unseen")
    )
    row_of: dict[Any, Any]
    keys: dict[str, Any]
    if is_textual(categories):
        row_of = {str(text): row for row, text in enumerate(categories)} | {GAP_TEXT: gap_row}
        row_of |= {text: row_of.get(fill, unseen_row) for text, fill in feature.replaced.items()}
        cells, keys = graph.vector(feature, STRINGS), {"keys_strings": [*row_of]}
    else:
        row_of = {float(number): row for row, number in enumerate(categories)} | {np.nan: gap_row}
        keys_tensor = numpy_helper.from_array(np.array([*row_of], np.float64))
        cells, keys = graph.vector(feature, NUMBERS), {"keys_tensor": keys_tensor}
    if feature.origin:
        raw: Any = categories
        if not is_textual(categories):
            raw = feature.origin.to_raw(np.array(categories, np.float64))
        feature.origin.column.categories = np.asarray(raw, object).tolist()
    indices = graph.add(
        "LabelEncoder",
        cells,
        domain=ML,
        values_int64s=[*row_of.values()],
        default_int64=unseen_row,
        **keys,
    )
    return graph.add("Gather", table, indices)


def convert_encoder(graph: Graph, encoder: Any, features: Features) -> Features:
    """A OneHotEncoder, an OrdinalEncoder or a TargetEncoder."""
    is_one_hot, encoded = isinstance(encoder, OneHotEncoder), []
    output_count = len(encoder.get_feature_names_out())
    widths = [output_count // len(features.items)] * len(features.items)
    if is_one_hot:
        widths = encoder._n_features_outs
    is_narrow = np.can_cast(getattr(encoder, "dtype", np.float64), np.float32)
    dtype = NEVER_WIDER if is_narrow else None
    starts = np.cumsum([0, *widths])
    for index, feature in enumerate(features.items):
        every = encoder.categories_[index].tolist()
        categories = [category for category in every if not pd.isna(category)]
        if not all(isinstance(category, str | int | float) for category in categories):
            raise no_converter(encoder, ", whose categories are neither texts nor numbers")
        if not widths[index]:  # It had one category, which the encoder drops.
            if feature.origin:
                feature.origin.column.filler = every[0]
            continue
        if len(every) > len(categories) + 1:
            raise no_converter(encoder, ", which takes None and NaN for two categories")
        gap = None if None in every else np.nan
        if feature.origin:
            column = feature.origin.column
            if None in every and GAP_TEXT in feature.replaced:
                raise _none_was_not_imputed(column.name)
            if gap is None:
                column.gap = None
            column.holds_objects = encoder.categories_[index].dtype.kind == "O"
        outputs = slice(starts[index], starts[index + 1])
        table = list(_encode(encoder, index, categories, outputs))
        rows: dict[str, int | None] = {}
        unseen = _UNSEEN_TEXT if is_textual(categories) else _UNSEEN_NUMBER
        for kind, cell in (("gap", gap), ("unseen", unseen)):
            try:
                table += _encode(encoder, index, [cell], outputs)
                rows[kind] = len(table) - 1
            except ValueError:
                rows[kind] = None
        matrix = look_up(graph, feature, categories, np.array(table), rows)
        if is_one_hot:
            matrix = graph.to_double(graph.add("Equal", matrix, np.arange(widths[index])))
        encoded += graph.features_of(matrix, [None] * widths[index], dtype)
    return Features(encoded, is_one_hot and encoder.sparse_output)


def _none_was_not_imputed(name: str) -> StageError:
    return StageError(
        "no-converter",
        f"The column {name!r} held None, which its SimpleImputer did not take for a gap. So the "
        "model answers None otherwise than NaN, and a version has only one kind of gap.",
        "Fit it again with NaN for the gaps, or with SimpleImputer(missing_values=None).",
    )


def _encode(encoder: Any, index: int, cells: list[Any], outputs: slice) -> Iterator[Any]:
    """What the encoder gives for each cell of one column.

    A one-hot encoder's row is given as the position of its one, or as -1 if it is all zeros.
    """
    encoder = copy.copy(encoder)
    encoder._sklearn_output_config = {"transform": "default"}
    names = getattr(encoder, "feature_names_in_", range(encoder.n_features_in_))
    for start in range(0, len(cells), _CATEGORIES_AT_ONCE):
        part = cells[start : start + _CATEGORIES_AT_ONCE]
        columns = [known[:1].tolist() * len(part) for known in encoder.categories_]
        columns[index] = part
        series = (
            pd.Series(column, dtype=object if known.dtype.kind in "OU" else None)
            for column, known in zip(columns, encoder.categories_, strict=True)
        )
        with warnings.catch_warnings(action="ignore"):
            encoded = encoder.transform(pd.DataFrame(dict(zip(names, series, strict=True))))[
                :, outputs
            ]
        rows = np.asarray(encoded.toarray() if scipy.sparse.issparse(encoded) else encoded, float)
        if isinstance(encoder, OneHotEncoder):
            rows = np.where(rows.any(1), rows.argmax(1), -1)[:, None]
        yield from rows


def as_codes(graph: Graph, feature: Feature, categories: list[Any], is_closed: bool) -> Feature:
    """A pandas category as LightGBM and XGBoost read it: its position, or else a gap."""
    if not (column := feature.raw_column):
        raise ValueError("a pandas category has passed through a step that changes it")
    column.is_pandas_category = True
    column.is_closed |= is_closed  # Another member of a vote may have closed it.
    codes = np.r_[np.arange(len(categories)), np.nan][:, None]
    rows = dict[str, int | None](gap=len(categories), unseen=None if is_closed else len(categories))
    matrix = look_up(graph, feature, categories, codes, rows)
    column.categories = categories  # In their own type, by which the library matches them.
    return graph.features_of(matrix, [None])[0]
