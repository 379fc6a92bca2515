"""Scale sizes and pick pixels as PyTorch does. The graph rounds otherwise, at some sizes only."""

from fractions import Fraction

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder, integers

_FLOAT, _DOUBLE, _INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64
# Batch and channels come first, and PyTorch resizes neither.
_FIRST_RESIZED_AXIS = 2
_MAX_SCALE_DENOMINATOR = 1000


def resize(node: ir.Node) -> ir.Value | None:
    """What should replace the node's output, or None if the node is right at every size."""
    image, sizes = node.inputs[0], editing.optional_input(node, 3)
    assert image
    if not image.shape:
        return None
    add, axes = Builder(node), range(_FIRST_RESIZED_AXIS, len(image.shape))
    is_nearest = node.attributes.get_string("mode") == "nearest"
    if sizes:
        if not is_nearest or all(_picks_alike(image, node.outputs[0], axis) for axis in axes):
            return None
        old_sizes = add("Cast", add("Shape", image), to=_FLOAT)
        steps = add("Div", old_sizes, add("Cast", sizes, to=_FLOAT))
        return _nearest(add, image, sizes, steps, axes)

    scales = editing.constant(node.inputs[2])
    if scales is None:
        return None
    # The graph holds 0.7 in float32. PyTorch multiplies by it in float64, and rounds down.
    typed = np.array([_as_typed(float(scale)) for scale in scales])
    if (typed == scales).all():
        return None
    products = add("Mul", add("Cast", add("Shape", image), to=_DOUBLE), typed)
    sizes = add("Cast", products, to=_INT64)
    if is_nearest:
        return _nearest(add, image, sizes, add.weight((1 / typed).astype(np.float32)), axes)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    if attributes["coordinate_transformation_mode"] == "align_corners":
        return add("Resize", image, None, None, sizes, **attributes)
    # With a scale just above the true one, the result is never too short.
    larger = np.where(typed > scales, np.nextafter(scales, np.inf), scales)
    resized = add("Resize", image, None, larger, **attributes)
    return add("Slice", resized, np.zeros(len(scales), np.int64), sizes)


def scaled_size(cast: ir.Node) -> ir.Value | None:
    """For the Cast that ends `math.floor(size * 0.7)`, which the exporter computes in float32."""
    is_scalar = editing.rank(cast.inputs[0]) == 0
    if not is_scalar or cast.attributes.get_int("to") != _INT64:
        return None
    add = Builder(cast)
    exact = _in_float64(add, cast.inputs[0])
    return exact and add("Cast", exact, to=_INT64)


def _in_float64(add: Builder, value: ir.Value | None) -> ir.Value | None:
    """The same arithmetic on sizes and constants. None if the value comes from anything else."""
    if (number := editing.constant(value)) is not None:
        is_usable = number.dtype == np.float32 and np.isfinite(number)
        return add.weight(np.float64(_as_typed(number.item()))) if is_usable else None
    if value and (value.name or "").startswith("sym_float"):  # The exporter's name for float(size).
        return add("Cast", value, to=_DOUBLE)
    if not (node := editing.producer(value, "Add", "Sub", "Mul", "Div", "Floor", "Ceil")):
        return None
    operands = [_in_float64(add, operand) for operand in node.inputs]
    return add(node.op_type, *operands) if all(operands) else None


def _as_typed(scale: float) -> float:
    """The number that a float32 was probably rounded from, such as 0.7 or 1 / 3."""
    simple = float(Fraction(scale).limit_denominator(_MAX_SCALE_DENOMINATOR))
    return simple if np.float32(simple) == scale else scale


def _picks_alike(image: ir.Value, resized: ir.Value, axis: int) -> bool:
    """Whether the axis has fixed sizes, at which dividing by the scale is as good as PyTorch's."""
    old, new = (value.shape[axis] if value.shape else None for value in (image, resized))
    if not isinstance(old, int) or not isinstance(new, int):
        return False
    positions = np.arange(new, dtype=np.float32)
    ours, theirs = positions / np.float32(new / old), positions * np.float32(old / new)
    return np.array_equal(np.floor(ours), np.floor(theirs))


def _nearest(
    add: Builder, image: ir.Value, sizes: ir.Value, steps: ir.Value, axes: range
) -> ir.Value:
    """`steps` holds, for each axis, the distance between new pixels in old ones."""
    last_indices = add("Sub", add("Shape", image), integers([1]))
    for axis in reversed(axes):  # The last axis is the slowest to gather, so it goes first.
        size, step, last = (
            add("Gather", vector, np.int64(axis)) for vector in (sizes, steps, last_indices)
        )
        positions = add("Cast", add("Range", np.int64(0), size, np.int64(1)), to=_FLOAT)
        indices = add("Min", add("Cast", add("Mul", positions, step), to=_INT64), last)
        image = add("Gather", image, indices, axis=axis)
    return image
