"""Store models' inputs and outputs (arrays, sequences, maps) on disk, without pickle."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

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
    # By a rename, since a job that resumes takes a file that is there for a whole one.
    np.savez(draft := path.with_name("draft.npz"), *arrays, index=index)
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


def shape_label(feeds: Values) -> str:
    """Such as "1x128" where all inputs agree, else "image:1x3x8x8 size:2"."""
    shapes = {
        name: "x".join(map(str, value.shape)) or "scalar" if hasattr(value, "shape") else "list"
        for name, value in feeds.items()
    }
    if len(set(shapes.values())) <= 1:
        return next(iter(shapes.values()), "none")
    return " ".join(f"{name}:{shape}" for name, shape in shapes.items())


def nan_rows(array: Array) -> Array:
    return np.asarray(np.isnan(array).reshape(len(array), -1).any(1))


def same(first: object, second: object) -> bool:
    a, b = leaves(first), leaves(second)
    return len(a) == len(b) and all(
        x.shape == y.shape
        and (
            np.allclose(x.astype(float), y.astype(float), 1e-5, 1e-6, equal_nan=True)
            if is_float(x) and x.dtype.kind != "c"
            else np.array_equal(x, y)
        )
        for x, y in zip(a, b, strict=True)
    )
