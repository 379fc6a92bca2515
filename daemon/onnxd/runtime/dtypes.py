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


# By numpy's codes, and by the names of Polars.
_DTYPES = {
    **dict.fromkeys([*"?bBhH", "Boolean", "Int8", "UInt8", "Int16", "UInt16"], Dtype.SMALL_INTEGER),
    **dict.fromkeys(["f", "Float32"], Dtype.FLOAT32),
    **dict.fromkeys(["e", "Float16"], Dtype.FLOAT16),
}


def dtypes_of(rows: Any) -> list[Dtype]:
    """One for each column, or else one for them all. Python's own numbers are float64."""
    if isinstance(rows, Mapping):
        given = [getattr(column, "dtype", None) for column in rows.values()]
    elif hasattr(rows, "columns"):
        given = list(rows.dtypes)
    elif isinstance(rows, np.ndarray):
        given = [rows.dtype[name] for name in rows.dtype.names or ()] or [rows.dtype]
    else:
        given = [np.asarray(rows).dtype if isinstance(rows[0], np.ndarray) else None]
    codes = (getattr(dtype, "char", type(dtype).__name__) for dtype in given)
    return [_DTYPES.get(code, Dtype.FLOAT64) for code in codes]
