"""The dynamic axes of a module's inputs, which are found by running it at other sizes."""

import itertools
import re
from collections.abc import Iterator, Mapping

import onnx_ir as ir
import torch

from onnxd.messages import ShapeRange
from onnxd.worker.export.torch.flat import Flat, varied
from onnxd.worker.inputs.batch_axis import rows_are_independent
from onnxd.worker.inputs.dimensions import BATCH

# For each input, the symbol of each dynamic axis.
Axes = dict[str, dict[int, str]]
# Axes that are resized together, as pairs of an input's name and an axis.
_Group = list[tuple[str, int]]
_MAX_BATCH_GROUPS = 24
_MAX_GROUPS_PER_AXIS = 8


def symbols_of(axes: Axes) -> set[str]:
    return {symbol for symbols in axes.values() for symbol in symbols.values()}


def resized(
    inputs: Mapping[str, torch.Tensor], axes: Axes, sizes: Mapping[str, int]
) -> list[torch.Tensor]:
    """The inputs at these sizes. Entries are repeated or skipped, so sorted inputs stay sorted."""
    tensors = []
    for name, tensor in inputs.items():
        for axis, symbol in axes.get(name, {}).items():
            if symbol in sizes:
                indices = torch.linspace(0, tensor.shape[axis] - 1, sizes[symbol])
                tensor = tensor.index_select(axis, indices.round().long())
        tensors.append(tensor.clone())
    return tensors


def _resize_group(flat: Flat, group: _Group, size: int) -> dict[str, torch.Tensor]:
    axes: Axes = {}
    for name, axis in group:
        axes.setdefault(name, {})[axis] = "tried"
    return dict(zip(flat.inputs, resized(flat.inputs, axes, {"tried": size}), strict=True))


def _runs_at_size(flat: Flat, group: _Group, size: int) -> bool:
    try:
        return list(flat.run(_resize_group(flat, group, size))) == flat.outputs
    except Exception:
        return False


def _batch_groups(shapes: Mapping[str, torch.Size]) -> Iterator[_Group]:
    """Groups that could be the batch, the likeliest first.

    A group has axis 0 or 1 of one input, and axes of the same size from some of the later inputs.
    """
    names = list(shapes)
    for position, first in enumerate(names):
        for axis, size in enumerate(shapes[first][:2]):
            choices: list[list[tuple[str, int] | None]] = []
            for name in names[position + 1 :]:
                shape = shapes[name]
                same_size = [
                    (name, other_axis)
                    for other_axis in (axis, 1 - axis)
                    if other_axis < len(shape) and shape[other_axis] == size
                ]
                choices.append([*same_size, None])  # None leaves that input out of the group.
            for others in itertools.islice(itertools.product(*choices), _MAX_GROUPS_PER_AXIS):
                yield [(first, axis), *filter(None, others)]


def _find_batch(flat: Flat, has_samples: bool) -> _Group:
    shapes = {name: tensor.shape for name, tensor in flat.inputs.items() if tensor.ndim}
    groups = itertools.islice(_batch_groups(shapes), _MAX_BATCH_GROUPS)
    fallback: _Group = []
    for group in sorted(groups, key=len, reverse=True):
        first, axis = group[0]
        size = 5 if shapes[first][axis] == 3 else 3
        inputs = _resize_group(flat, group, size)
        feeds = {name: varied(tensor).numpy() for name, tensor in inputs.items()}
        are_independent = rows_are_independent(flat.run, feeds, dict(group))
        if are_independent is True:
            return group
        if are_independent is False and axis == 0 and not fallback:
            fallback = group
    # The fallback runs, though its rows did not prove independent. It is still the batch if there
    # are samples, whose rows lie along axis 0, or if the model is random, so that nothing is proof.
    return fallback if has_samples or flat.is_random else []


def _requested_sizes(shape_range: ShapeRange | None, axis: int, size: int) -> set[int]:
    """The ends of the range that `[shapes]` gives this axis, apart from the example's size."""
    if shape_range is None or axis >= len(shape_range.opt):
        return set()
    return {shape_range.min[axis], shape_range.max[axis]} - {size}


def _resizable_group(flat: Flat, axes: Axes, name: str, axis: int, new_size: int) -> _Group:
    """The smallest group around this axis with which the model runs at `new_size`, if any."""
    size = flat.inputs[name].shape[axis]
    same_size = [
        (other_name, other_axis)
        for other_name, tensor in flat.inputs.items()
        for other_axis, other_size in enumerate(tensor.shape)
        if other_size == size and other_axis not in axes[other_name]
    ]
    same_axis = [member for member in same_size if member[1] == axis]
    for group in ([(name, axis)], same_axis, same_size):
        if _runs_at_size(flat, group, new_size):
            return group
    return []


def find_axes(flat: Flat, ranges: Mapping[str, ShapeRange], has_samples: bool) -> Axes:
    """The batch; lengths in inputs of up to three axes; and whatever `[shapes]` varies."""
    axes: Axes = {name: {} for name in flat.inputs}
    for name, axis in _find_batch(flat, has_samples):
        axes[name][axis] = BATCH
    for name, tensor in flat.inputs.items():
        rank = tensor.ndim
        is_unbatched_image = (
            rank == 3 and not axes[name] and tensor.shape[0] <= 4 and tensor.is_floating_point()
        )
        is_image = rank == 4 or is_unbatched_image
        for axis, size in enumerate(tensor.shape):
            if axis in axes[name]:
                continue
            requested = _requested_sizes(ranges.get(name), axis, size)
            is_image_side = is_image and axis >= rank - 2
            is_first_without_batch = axis == 0 and not axes[name]
            is_detector_side = is_image_side and flat.is_detector
            if not (requested or rank <= 3 or is_first_without_batch or is_detector_side):
                continue
            symbol = "sequence"
            if is_image_side:
                symbol = "width" if axis == rank - 1 else "height"
            if symbol in symbols_of(axes):
                symbol = f"{name}_{axis}"
            new_size = max(requested, default=2 * size)
            for member_name, member_axis in _resizable_group(flat, axes, name, axis, new_size):
                axes[member_name][member_axis] = symbol
    return axes


def varied_symbols(flat: Flat, axes: Axes, ranges: Mapping[str, ShapeRange]) -> set[str]:
    """Those for which `[shapes]` asks for another size than the example's."""
    return {
        symbol
        for name, symbols in axes.items()
        for axis, symbol in symbols.items()
        if _requested_sizes(ranges.get(name), axis, flat.inputs[name].shape[axis])
    }


def fixed_sizes(model: ir.Model, axes: Axes) -> dict[str, int]:
    """The symbols that should be dynamic, but that the exporter fixed, with their sizes."""
    fixed = {}
    for value in model.graph.inputs:
        for axis, symbol in axes.get(value.name or "", {}).items():
            size = value.shape[axis] if value.shape else None
            if isinstance(size, int):
                fixed[symbol] = size
    return fixed


def name_dimensions(model: ir.Model, axes: Axes) -> None:
    """Replace the exporter's symbols with those of `axes`, also in expressions such as 2*s0."""
    symbols: dict[str, str] = {}
    for value in model.graph.inputs:
        for axis, symbol in axes.get(value.name or "", {}).items():
            assert value.shape is not None
            if not isinstance(value.shape[axis], int):
                symbols[str(value.shape[axis])] = symbol

    def renamed(dim: int | ir.SymbolicDim) -> int | str | ir.SymbolicDim:
        if isinstance(dim, int) or dim.value is None:
            return dim
        return re.sub(r"\w+", lambda word: symbols.get(word[0], word[0]), dim.value)

    node_outputs = (output for node in model.graph.all_nodes() for output in node.outputs)
    for value in (*model.graph.inputs, *node_outputs):
        if value.shape is not None:
            value.shape = ir.Shape(renamed(dim) for dim in value.shape)
