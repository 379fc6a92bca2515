"""Store models' inputs and outputs (arrays, sequences, maps) on disk, without pickle."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxd.runtime.table import Table

Array = NDArray[Any]
Values = dict[str, Any]


def save(path: Path, tree: Any) -> None:
    arrays: list[Array] = []

    def encode(value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
            if array.dtype.kind in "OU":
                return {"text": array.tolist(), "shape": array.shape}
            # As bytes, since .npy has no name for bfloat16 and its kin.
            arrays.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            return {"array": len(arrays) - 1, "dtype": array.dtype.name, "shape": array.shape}
        if isinstance(value, dict):
            return {"map": [[key, encode(item)] for key, item in value.items()]}
        return [encode(item) for item in value] if isinstance(value, list | tuple) else value

    index = np.array(json.dumps(encode(tree)))
    path.parent.mkdir(parents=True, exist_ok=True)
    # Write, then rename: a resumed job assumes that a file that exists is complete.
    draft = path.with_name("draft.npz")
    np.savez(draft, *arrays, index=index)
    draft.replace(path)


def load(path: Path) -> Any:
    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        if "map" in value:
            return {key: decode(item) for key, item in value["map"]}
        if "text" in value:
            return np.array(value["text"], dtype=object).reshape(value["shape"])
        return archive[f"arr_{value['array']}"].view(value["dtype"]).reshape(value["shape"])

    with np.load(path) as archive:
        return decode(json.loads(str(archive["index"])))


def is_float(array: Array) -> bool:
    return "float" in array.dtype.name or array.dtype.kind == "c"


def leaves(value: Any) -> list[Array]:
    """The arrays in one output. A map gives its keys and its values."""
    if isinstance(value, dict):
        keys = sorted(value)
        if all(isinstance(item, int | float | str) for item in value.values()):
            return [np.array(keys), np.array([value[key] for key in keys])]
        return leaves([value[key] for key in keys])
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in leaves(item)]
    return [] if value is None else [np.asarray(value)]


def as_bytes(value: Any) -> bytes:
    """The contents of its arrays, for a digest."""
    return b"".join(
        ascii(array.tolist()).encode() if array.dtype.kind in "OU" else array.tobytes()
        for array in leaves(value)
    )


def _shape_text(value: Any) -> str:
    if not hasattr(value, "shape"):
        return "list"
    return "x".join(map(str, value.shape)) or "scalar"


def shape_label(feeds: Values) -> str:
    """Such as "1x128" where all inputs agree, else "image:1x3x8x8 size:2"."""
    shapes = {name: _shape_text(value) for name, value in feeds.items()}
    if len(set(shapes.values())) <= 1:
        return next(iter(shapes.values()), "none")
    return " ".join(f"{name}:{shape}" for name, shape in shapes.items())


def by_column(table: Table, feeds: Values) -> dict[Any, Array]:
    """The cells of each column that the model reads, with None for a gap among texts.

    A column that has no name goes by its position.
    """
    cells = {name: iter(array.T) for name, array in feeds.items()}
    columns = {}
    for position, column in enumerate(table.columns):
        if column.input:
            values = next(cells[column.input])
            if values.dtype.kind == "O":
                values = np.where(values == table.gap_text, None, values)
            columns[column.name or position] = values
    return columns


def nan_rows(array: Array) -> Array:
    return np.asarray(np.isnan(array).reshape(len(array), -1).any(1))


def _same_array(first: Array, second: Array) -> bool:
    if first.shape != second.shape:
        return False
    if is_float(first) and first.dtype.kind != "c":
        return np.allclose(
            first.astype(float), second.astype(float), rtol=1e-5, atol=1e-6, equal_nan=True
        )
    return np.array_equal(first, second)


def same(first: object, second: object) -> bool:
    first_arrays, second_arrays = leaves(first), leaves(second)
    if len(first_arrays) != len(second_arrays):
        return False
    return all(map(_same_array, first_arrays, second_arrays))
