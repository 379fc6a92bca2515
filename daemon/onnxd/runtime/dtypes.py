"""The dtypes of a caller's columns, by which scikit-learn chooses the precision of its steps."""

import enum
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

# The graph's optional input, with a Dtype for each column of each row.
DTYPES = "dtypes"


class Dtype(enum.IntEnum):
    """Columns that go into one array take the highest of their dtypes."""

    # Whole numbers of up to 16 bits, and booleans.
    SMALL_INTEGER = 0
    FLOAT32 = 1
    # Also stands for every other dtype.
    FLOAT64 = 2
    # No graph takes these two. scikit-learn reads a narrow column of Polars, or a nullable one, as
    # float64, but numpy's functions do not.
    FLOAT16 = 3
    WIDENED = 4


# By Dtype, the one that a graph is given. A column of float16 is refused unless it is dropped.
FOR_GRAPH = np.array(
    [Dtype.SMALL_INTEGER, Dtype.FLOAT32, Dtype.FLOAT64, Dtype.SMALL_INTEGER, Dtype.FLOAT64],
    np.int32,
)
_SMALL_INTEGERS = ("bool", "int8", "uint8", "int16", "uint16")
_DTYPES: dict[Any, Dtype] = {
    **{np.dtype(name): Dtype.SMALL_INTEGER for name in _SMALL_INTEGERS},
    np.dtype("float32"): Dtype.FLOAT32,
    np.dtype("float16"): Dtype.FLOAT16,
}


def dtypes_of(rows: Any) -> list[Dtype]:
    """One for each column, or else one for them all. scikit-learn reads any list as float64."""
    if isinstance(rows, Mapping):
        given = [getattr(column, "dtype", None) for column in rows.values()]
    elif hasattr(rows, "columns"):
        given = list(rows.dtypes)
    elif isinstance(rows, np.ndarray):
        given = [rows.dtype[name] for name in rows.dtype.names or ()] or [rows.dtype]
    else:
        given = [None]
    return [*map(_classified, given)]


@functools.lru_cache(64)
def _classified(dtype: Any) -> Dtype:
    if dtype in _DTYPES:
        return _DTYPES[dtype]
    name = str(getattr(dtype, "numpy_dtype", dtype)).lower()
    return Dtype.WIDENED if name in map(str, _DTYPES) else Dtype.FLOAT64
