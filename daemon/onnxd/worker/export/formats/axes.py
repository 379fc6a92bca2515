"""Find which axes of a module's inputs are dynamic, by running it at other sizes."""

from collections.abc import Mapping

import torch

from onnxd.messages import ShapeRange
from onnxd.worker.export.formats.flat import Flat
from onnxd.worker.inputs.dimensions import BATCH

Axes = dict[str, dict[int, str]]
_Group = list[tuple[str, int]]


def resized(
    inputs: Mapping[str, torch.Tensor], axes: Axes, sizes: Mapping[str, int]
) -> list[torch.Tensor]:
    """The example, repeated or cut to these sizes."""
    tensors = []
    for name, tensor in inputs.items():
        for axis, symbol in axes.get(name, {}).items():
            if symbol in sizes:
                tensor = tensor.index_select(axis, torch.arange(sizes[symbol]) % tensor.shape[axis])
        tensors.append(tensor.clone())
    return tensors


def _takes(flat: Flat, group: _Group, *sizes: int) -> bool:
    axes: Axes = {}
    for name, axis in group:
        axes.setdefault(name, {})[axis] = "tried"
    try:
        with torch.no_grad():
            for size in sizes:
                flat(*resized(flat.inputs, axes, {"tried": size}))
    except Exception:
        return False
    return bool(group)


def find_axes(flat: Flat, ranges: Mapping[str, ShapeRange]) -> Axes:
    """The batch; lengths in inputs of up to three axes; and whatever `[shapes]` varies."""
    shapes = {name: tensor.shape for name, tensor in flat.inputs.items() if tensor.ndim}
    axes: Axes = {name: {} for name in flat.inputs}

    def free(size: int) -> _Group:
        places = ((name, axis) for name, shape in shapes.items() for axis in range(len(shape)))
        return [(n, axis) for n, axis in places if shapes[n][axis] == size and axis not in axes[n]]

    def claim(symbol: str, groups: list[_Group], *sizes: int) -> None:
        for name, axis in next((group for group in groups if _takes(flat, group, *sizes)), ()):
            axes[name][axis] = symbol

    if shapes:
        first, shape = next(iter(shapes.items()))
        leading = [place for place in free(shape[0]) if place[1] == 0]
        # A recurrent state has its batch second.
        one_each = list({name: (name, axis) for name, axis in free(shape[0]) if axis < 2}.values())
        claim(BATCH, [leading, [(first, 0), *(p for p in one_each if p[0] != first)]], shape[0] + 3)
    for name, shape in shapes.items():
        wanted = ranges.get(name)
        for axis, size in enumerate(shape):
            asked = (
                wanted and axis < len(wanted.opt) and {wanted.min[axis], wanted.max[axis]} - {size}
            )
            if axis in axes[name] or not (asked or len(shape) <= 3):
                continue
            taken = {symbol for own in axes.values() for symbol in own.values()}
            usual = ("height", "width")[axis - 2] if len(shape) == 4 and axis > 1 else "sequence"
            symbol = f"{name}_{axis}" if usual in taken else usual
            together = [place for place in free(size) if place[1] == axis]
            other = max(asked) if asked else 2 * size
            claim(symbol, [[(name, axis)], together, free(size)], other)
    return axes
