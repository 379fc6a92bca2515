"""Split the outlier channels of a product's input into several channels of ordinary size.

A transformer's layer norms put out one or two channels that are 10 to 40 times as large as the
rest. Smoothing only moves such a channel's size into the weights, and then both lose bits.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxd.worker.graph import editing
from onnxd.worker.graph.editing import Builder
from onnxd.worker.recipes.calibration import ChannelStats
from onnxd.worker.values import Array

# So many channels are added, to inputs that are wide enough for that to cost little.
_COPIES, _MIN_CHANNELS = 16, 256
# Splitting is worth its nodes only if it shrinks the largest channel by this factor.
_MIN_SHRINKAGE = 3
# The copies of a channel differ by up to this share of its peak, which is about two steps of int8.
_OFFSET_SPAN = 4 / 255
_ACTIVATIONS = ("Gelu", "FastGelu", "QuickGelu", "Relu")


@dataclass(frozen=True)
class Operands:
    """The products of `activation / divisors` with `weights`. `stats` describe that quotient."""

    activation: ir.Value
    divisors: Array
    weights: list[Array]
    stats: ChannelStats

    def divided(self, divisors: Array) -> "Operands":
        """The same products, with each channel's divisor moved into the weights."""
        weights = [weight * divisors[:, None] for weight in self.weights]
        return Operands(
            self.activation, self.divisors * divisors, weights, self.stats.divided(divisors)
        )

    @property
    def weight_peak(self) -> Array:
        """Each input channel's largest weight."""
        return np.asarray(np.max([np.abs(weight).max(1) for weight in self.weights], axis=0))


def _copy_counts(sizes: Array) -> Array:
    """How many channels each one becomes. Each spare channel goes to the largest that is left."""
    counts = np.ones(len(sizes), np.int64)
    for _ in range(_COPIES):
        counts[np.argmax(sizes / counts)] += 1
    return counts


def _widen_producer(activation: ir.Value, channels: Array) -> bool:
    """If a product, its bias and an activation function compute this, let them write `channels`.

    That costs a few more columns, and saves copying the whole activation.
    """
    function = editing.producer(activation, *_ACTIVATIONS)
    if not function or len(function.inputs) > 1:
        return False
    biasing = editing.producer(function.inputs[0], "Add")
    product = editing.producer(biasing.inputs[0], "MatMul") if biasing else None
    if not (biasing and product):
        return False
    weight, bias = editing.constant(product.inputs[1]), editing.constant(biasing.inputs[1])
    if weight is None or bias is None or bias.shape != weight.shape[1:]:
        return False
    if not all(editing.sole_reader(node.outputs[0]) for node in (product, biasing, function)):
        return False
    for node, constant in ((product, weight), (biasing, bias)):
        node.replace_input_with(1, Builder(node).weight(constant[..., channels]))
    for node in (product, biasing, function):
        node.outputs[0].shape = None
    return True


def split_outliers(add: Builder, operands: Operands) -> Operands:
    """Append copies of the outlier channels, if there are any. The products do not change."""
    stats = operands.stats
    sizes = stats.peak * operands.weight_peak
    counts = _copy_counts(sizes)
    if len(sizes) < _MIN_CHANNELS or sizes.max() <= _MIN_SHRINKAGE * (sizes / counts).max():
        return operands
    copied = np.repeat(np.arange(len(counts)), counts - 1)
    # Equal copies would all round the same way. With offsets that sum to 0, their errors cancel.
    spread = [(np.arange(count) - (count - 1) / 2) / count for count in counts[counts > 1] - 1]
    offsets = (np.concatenate(spread) * stats.peak[copied] * _OFFSET_SPAN).astype(np.float32)
    channels, activation = np.r_[np.arange(len(counts)), copied], operands.activation
    if _widen_producer(activation, channels):
        widened = add("Add", activation, np.pad(offsets, (len(counts), 0)))
    else:
        copies = add("Add", add("Gather", activation, copied, axis=-1), offsets)
        widened = add("Concat", activation, copies, axis=-1)
    divisors = counts[channels].astype(np.float32)
    return Operands(
        widened,
        divisors,
        [weight[channels] for weight in operands.weights],
        stats.of_channels(channels).divided(divisors),
    )
