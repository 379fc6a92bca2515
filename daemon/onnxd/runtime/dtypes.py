"""The dtypes of a caller's columns, by which scikit-learn chooses the precision of its steps."""

import enum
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
    # No graph follows it.
    FLOAT16 = 3


_SMALL_INTEGERS = ("bool", "int8", "uint8", "int16", "uint16")
_DTYPES: dict[Any, Dtype] = {
    **{np.dtype(name): Dtype.SMALL_INTEGER for name in _SMALL_INTEGERS},
    np.dtype("float32"): Dtype.FLOAT32,
    np.dtype("float16"): Dtype.FLOAT16,
}


def dtypes_of(rows: Any) -> list[Dtype]:
    """One for each column, or else one for them all.

    scikit-learn heeds only numpy's dtypes. It reads lists, Polars and nullable columns as float64.
    """
    if isinstance(rows, Mapping):
        given = [getattr(column, "dtype", None) for column in rows.values()]
    elif hasattr(rows, "columns"):
        given = list(rows.dtypes)
    elif isinstance(rows, np.ndarray):
        given = [rows.dtype[name] for name in rows.dtype.names or ()] or [rows.dtype]
    else:
        given = [None]
    return [_DTYPES.get(dtype, Dtype.FLOAT64) for dtype in given]
