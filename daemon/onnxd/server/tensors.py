"""KServe's instances as a graph's inputs, and its outputs as predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxd.messages import Port


def _array(port: Port, values: list[Any]) -> Any:
    """Nothing is rounded to a whole number, wrapped around or parsed from a string."""
    if "(" in port.type:
        raise ValueError(f'The input "{port.name}" is a {port.type}, which the server cannot take.')
    # As objects, since an array of strings would give each the length of the longest.
    cells = np.array(values, object)
    kinds = {type(cell) for cell in cells.flat}
    if port.type == "string":
        allowed: set[type] = {str}
    else:
        allowed = {bool, int, float, type(None)} if "float" in port.type else {bool, int, float}
    if list in kinds:
        raise ValueError(f'The lists for the input "{port.name}" differ in length.')
    if not kinds <= allowed:
        raise ValueError(f'The input "{port.name}" takes only values of the type {port.type}.')
    if port.type == "string":
        return cells
    array = cells.astype(port.type)
    if array.dtype.kind != "f" and (array != cells).any():
        raise ValueError(f'The input "{port.name}" takes only whole numbers that fit {port.type}.')
    return array


def _fitted(port: Port, array: Any) -> Any:
    if port.shape is None:
        return array
    if array.ndim == 1 and port.shape[1:] == (1,):
        array = array[:, None]
    fits = array.ndim == len(port.shape) and all(
        isinstance(wanted, str) or wanted == size
        for wanted, size in zip(port.shape[1:], array.shape[1:], strict=True)
    )
    if not fits:
        shapes = f"{list(port.shape)}, and the instances make {list(array.shape)}"
        raise ValueError(f'The input "{port.name}" has the shape {shapes}.')
    return array


def feeds(ports: Sequence[Port], instances: list[Any]) -> dict[str, Any]:
    """An instance is one row of the first input, or a dict with one row of each input."""
    rows = [row if isinstance(row, Mapping) else {ports[0].name: row} for row in instances]
    by_name = {port.name: port for port in ports}
    if not rows[0] or any(row.keys() != rows[0].keys() & by_name.keys() for row in rows):
        raise ValueError(f"Each instance must give the same of the inputs {', '.join(by_name)}.")
    return {
        name: _fitted(by_name[name], _array(by_name[name], [row[name] for row in rows]))
        for name in rows[0]
    }


def run(model: Any, ports: Sequence[Port], instances: list[Any]) -> list[Any]:
    """A prediction is one row of the only output, or a dict with one row of each output."""
    inputs, count = feeds(ports, instances), len(instances)
    for port in ports:
        batch = port.shape[0] if port.shape else None
        if port.name in inputs and isinstance(batch, int) and batch != count:
            raise ValueError(f"The model takes {batch} instances in each request.")
    columns = {}
    for name, output in model.run(inputs).items():
        if getattr(output, "ndim", 1) and len(output) == count:
            columns[name] = output
        elif count == 1:
            columns[name] = [output]
        else:
            raise ValueError(f'The output "{name}" has no row for each instance. Send only one.')
    if len(columns) == 1:
        return list(*columns.values())
    return [{name: column[row] for name, column in columns.items()} for row in range(count)]
