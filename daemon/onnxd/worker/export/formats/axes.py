"""Find which axes of a module's inputs are dynamic, by running it at other sizes."""

import itertools
from collections.abc import Iterator, Mapping

import torch

from onnxd.messages import ShapeRange
from onnxd.worker.export.formats.flat import Flat, varied
from onnxd.worker.inputs.batch_axis import rows_are_independent
from onnxd.worker.inputs.dimensions import BATCH

Axes = dict[str, dict[int, str]]
_Group = list[tuple[str, int]]
_MAX_GROUPS = 24


def resized(
    inputs: Mapping[str, torch.Tensor], axes: Axes, sizes: Mapping[str, int]
) -> list[torch.Tensor]:
    """The example, stretched to these sizes, so that what was sorted stays so."""
    tensors = []
    for name, tensor in inputs.items():
        for axis, symbol in axes.get(name, {}).items():
            if symbol in sizes:
                places = torch.linspace(0, tensor.shape[axis] - 1, sizes[symbol])
                tensor = tensor.index_select(axis, places.round().long())
        tensors.append(tensor.clone())
    return tensors


def _stretched(flat: Flat, group: _Group, size: int) -> dict[str, torch.Tensor]:
    axes: Axes = {}
    for name, axis in group:
        axes.setdefault(name, {})[axis] = "tried"
    return dict(zip(flat.inputs, resized(flat.inputs, axes, {"tried": size}), strict=True))


def _takes(flat: Flat, group: _Group, size: int) -> bool:
    try:
        return bool(group) and list(flat.run(_stretched(flat, group, size))) == flat.outputs
    except Exception:
        return False


def _batch_groups(shapes: Mapping[str, torch.Size]) -> Iterator[_Group]:
    """One of the first two axes of some inputs, all of one size: the likeliest first."""
    for place, (anchor, shape) in enumerate(shapes.items()):
        for axis, size in enumerate(shape[:2]):
            choices = [
                [*((name, a) for a in (axis, 1 - axis) if own[a : a + 1] == (size,)), None]
                for name, own in list(shapes.items())[place + 1 :]
            ]
            for others in itertools.islice(itertools.product(*choices), _MAX_GROUPS // 3):
                yield [(anchor, axis), *filter(None, others)]


def _batch(flat: Flat, has_samples: bool) -> _Group:
    shapes = {name: tensor.shape for name, tensor in flat.inputs.items() if tensor.ndim}
    running = []
    for group in sorted(
        itertools.islice(_batch_groups(shapes), _MAX_GROUPS), key=len, reverse=True
    ):
        size = 5 if shapes[group[0][0]][group[0][1]] == 3 else 3
        feeds = {name: varied(own).numpy() for name, own in _stretched(flat, group, size).items()}
        if (verdict := rows_are_independent(flat.run, feeds, dict(group))) is True:
            return group
        if verdict is False and group[0][1] == 0:
            running.append(group)
    # Samples have their rows first, and a random model shows nothing either way.
    return next(iter(running), []) if has_samples or flat.is_random else []


def find_axes(flat: Flat, ranges: Mapping[str, ShapeRange], has_samples: bool) -> Axes:
    """The batch; lengths in inputs of up to three axes; and whatever `[shapes]` varies."""
    shapes = {name: tensor.shape for name, tensor in flat.inputs.items() if tensor.ndim}
    axes: Axes = {name: {} for name in flat.inputs}
    for name, axis in _batch(flat, has_samples):
        axes[name][axis] = BATCH

    def free(size: int) -> _Group:
        places = ((name, axis) for name, shape in shapes.items() for axis in range(len(shape)))
        return [(n, axis) for n, axis in places if shapes[n][axis] == size and axis not in axes[n]]

    for name, shape in shapes.items():
        wanted, is_lone = ranges.get(name), len(shape) == 3 and not axes[name] and shape[0] <= 4
        is_image = len(shape) == 4 or (is_lone and flat.inputs[name].is_floating_point())
        for axis, size in enumerate(shape):
            asked = (
                wanted and axis < len(wanted.opt) and {wanted.min[axis], wanted.max[axis]} - {size}
            )
            is_side = is_image and axis >= len(shape) - 2
            leads = axis == 0 and not axes[name]
            resizes = is_side and flat.is_detector
            if axis in axes[name] or not (asked or len(shape) <= 3 or leads or resizes):
                continue
            taken = {symbol for own in axes.values() for symbol in own.values()}
            usual = ("height", "width")[axis - len(shape)] if is_side else "sequence"
            symbol = f"{name}_{axis}" if usual in taken else usual
            together = [place for place in free(size) if place[1] == axis]
            groups, other = ([(name, axis)], together, free(size)), max(asked or [2 * size])
            for own, place in next((g for g in groups if _takes(flat, g, other)), ()):
                axes[own][place] = symbol
    return axes
