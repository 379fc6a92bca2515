"""Learn how each output must be compared: random, padded, or picked from ties."""

import math
import re
from pathlib import Path

import numpy as np

from onnxd.messages import Port, SampleHints
from onnxd.runtime.settings import DetectSettings, SegmentSettings
from onnxd.worker import tasks
from onnxd.worker.export.state import copied_inputs
from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.graph.watch import open_watching
from onnxd.worker.reference.probes import Probe, Run
from onnxd.worker.reference.tolerance import SENTINEL, Rules
from onnxd.worker.samples.columns import table_of
from onnxd.worker.samples.context import Context
from onnxd.worker.tasks.answers import class_axis
from onnxd.worker.tasks.clues import Clues
from onnxd.worker.values import is_float, leaves, same

_MAX_CHANNELS = 4096
_MAX_VALUES_TO_MEASURE = 100_000
_SOFTMAX_TOLERANCE = 0.01
_RANDOM = re.compile(r"Random|Bernoulli|Multinomial|Dropout")


def random_outputs(facts: GraphFacts, probes: list[Probe], run: Run) -> list[str]:
    """Outputs that differ when the source runs again on the same inputs.

    Only a graph with a random operator may have any: a source that keeps state between calls
    differs too, and its export is simply wrong.
    """
    if not any(_RANDOM.match(node.op_type) for node in facts.producers.values()):
        return []
    found: set[str] = set()
    for probe in probes * 2:
        again = run(probe.feeds)
        found |= {name for name, value in probe.expected.items() if not same(value, again[name])}
    return sorted(found)


def learn_rules(task_name: str, clues: Clues, probes: list[Probe], run: Run) -> Rules:
    facts = clues.graph
    assert facts
    clues.examples = [probe.expected for probe in probes if probe.real] or [probes[0].expected]
    rules = Rules(task_name, random_outputs(facts, probes, run))
    task = tasks.load(rules.task)
    rules.table = facts.table.to_dict() if facts.table else None
    rules.decisive = [port.name for port in task.outputs(clues)]
    rules.kinds = {port.name: task.readings(clues, port) for port in facts.outputs}
    rules.copies = copied_inputs(probes)
    settings = task.settings(clues)
    rules.settings = settings.to_dict()
    masks = [port for port in facts.inputs if port.name in facts.mask_inputs()]
    for port in facts.outputs:
        if mask := next((mask for mask in masks if _runs_along(port, mask, probes)), None):
            rules.masks[port.name] = mask.name
        if (scale := _usual_size(port.name, probes)) is not None:
            rules.scales[port.name] = scale
            if clues.gives_chances(port):
                rules.probabilities.append(port.name)
        _learn_axes(port.name, probes, rules)
        if isinstance(settings, SegmentSettings) and len(clues.shape(port)) == 4:
            rules.class_axes[port.name] = settings.class_axis
        elif "classes" in rules.kinds[port.name]:
            _learn_softmax_axis(port.name, probes, rules)
    if isinstance(settings, DetectSettings):
        _learn_boxes(settings, probes, rules)
    return rules


def _usual_size(name: str, probes: list[Probe]) -> float | None:
    """The output's median root mean square, without masked values. None if it has no floats."""
    sizes = []
    for probe in probes:
        for array in filter(is_float, leaves(probe.expected[name])):
            magnitudes = np.abs(array.ravel()[:: 1 + array.size // _MAX_VALUES_TO_MEASURE])
            unmasked = magnitudes[magnitudes < SENTINEL].astype(np.float64)
            if unmasked.size:
                sizes.append(np.sqrt(np.mean(np.square(unmasked))))
    return float(np.median(sizes)) if sizes else None


def _learn_boxes(settings: DetectSettings, probes: list[Probe], rules: Rules) -> None:
    rules.unordered, rules.boxes_unbatched = list(settings.outputs), settings.unbatched
    if settings.layout != "rows":
        return
    axes = 1 if settings.unbatched else 2

    def box_counts(name: str) -> list[tuple[int, ...]]:
        return [np.shape(probe.expected[name])[:axes] for probe in probes]

    counts = box_counts(settings.outputs[0])
    rules.rows = [name for name in probes[0].expected if box_counts(name) == counts]


def _learn_axes(name: str, probes: list[Probe], rules: Rules) -> None:
    shapes = [getattr(probe.expected[name], "shape", None) for probe in probes]
    if not (known := [shape for shape in shapes if shape is not None]):
        return
    batches = [getattr(next(iter(p.feeds.values()), None), "shape", ())[:1] for p in probes]
    if [shape[:1] for shape in known] != batches:
        rules.unbatched.append(name)
    samples = {shape if name in rules.unbatched else shape[1:] for shape in known}
    if name in rules.unbatched and [shape[1:-1] for shape in known] == batches and all(batches):
        rules.time_first.append(name)
        samples = {(steps, width) for steps, _, width in known}
    widths = {shape[class_axis(shape)] if shape else 1 for shape in samples}
    # Each number is a channel of its own, if every sample has the same few.
    if len(samples) == 1 and (size := math.prod(*samples)) <= _MAX_CHANNELS:
        rules.channels[name] = size
        return
    if len(widths) == 1:
        rules.channels[name] = min(widths)
    if (rank := min(map(len, samples))) > 1:
        # The shape alone cannot tell [channels, time] from [time, channels].
        leading = set(range(max(rank - 2, 1))) - {class_axis(max(samples))}
        fixed = (axis for axis in leading if len({shape[axis] for shape in samples}) == 1)
        rules.channel_axes[name] = sorted(fixed)


def _learn_softmax_axis(name: str, probes: list[Probe], rules: Rules) -> None:
    """The classes lie along the axis where the scores, or their exponentials, add up to 1."""
    scores = max((probe.expected[name] for probe in probes), key=lambda v: getattr(v, "size", 0))
    if not isinstance(scores, np.ndarray) or not is_float(scores) or not scores.size:
        return
    if name in rules.time_first:
        scores = scores.swapaxes(0, 1)
    chances = np.exp(scores) if scores.max() <= 0 else scores
    for axis in range(-1, -scores.ndim, -1):
        if np.allclose(chances.sum(axis, np.float64), 1, atol=_SOFTMAX_TOLERANCE):
            rules.class_axes[name] = axis
            return


def _runs_along(output: Port, mask: Port, probes: list[Probe]) -> bool:
    """Whether the output has one entry for each position of the mask, in every probe."""
    masks = [probe.feeds[mask.name] for probe in probes]
    values = [probe.expected[output.name] for probe in probes]
    for given, value in zip(masks, values, strict=True):
        if getattr(value, "shape", ())[:2] != given.shape or not given[:, 0].all():
            return False
    # At a single length, it may be chance that there are as many classes as positions.
    return values[0].ndim > 2 or len({given.shape[1] for given in masks}) > 1


def sample_context(name: str, clues: Clues, hints: SampleHints) -> Context:
    """The context for reading samples."""
    assert clues.graph
    scores = clues.labelled_output
    dims = (scores.shape or ())[1:] if scores else ("unknown",)
    sizes = [size for size in dims if isinstance(size, int)]
    width = math.prod(sizes) if len(sizes) == len(dims) else None
    classes = max(width, 2) if width and len(dims) < 2 else None
    graph = clues.graph
    if graph.classes:
        width = classes = len(graph.classes)
    is_regressor = clues.wanted == "auto" and clues.stated == "regress"
    return Context(
        name,
        graph.inputs,
        classes,
        hints.image_defaults,
        [*map(str, graph.classes)] or hints.label_names,
        width,
        "regress" if is_regressor else clues.wanted,
        defaults=graph.defaults,
        table=graph.table or table_of(graph.inputs),
    )


def add_scores(
    path: Path, facts: GraphFacts, probes: list[Probe], rules: Rules, libraries: tuple[str, ...]
) -> None:
    """For outputs of TopK or ArgMax, keep the scores behind them, by which ties can be told."""
    scores = {}
    for port in facts.outputs:
        name = port.name
        while (node := facts.producers.get(name)) and node.op_type in ("Cast", "Identity"):
            name = node.input[0]
        if node and node.op_type in ("ArgMax", "ArgMin", "TopK") and name == node.output[-1]:
            rules.picks[port.name] = protos.attribute(node, "axis", -(node.op_type == "TopK"))
            scores[port.name] = node.input[0]
    if not scores:
        return
    run = open_watching(path, dict.fromkeys(scores.values()), libraries).run
    for probe in probes:
        found = run(probe.feeds)
        probe.scores = {output: found[name] for output, name in scores.items()}
