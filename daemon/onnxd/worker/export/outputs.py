"""Learn how each output must be compared: random, padded, or picked from ties."""

import math
import re
from pathlib import Path

import numpy as np

from onnxd.messages import Port, SampleHints
from onnxd.worker import tasks
from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.graph.watch import open_watching
from onnxd.worker.inputs.batch_axis import rows_are_independent
from onnxd.worker.reference.probes import Probe, Run
from onnxd.worker.reference.tolerance import SENTINEL, Rules
from onnxd.worker.samples.context import Context
from onnxd.worker.tasks.answers import class_axis
from onnxd.worker.tasks.clues import VECTORS, Clues
from onnxd.worker.values import is_float, leaves, same

_MAX_CHANNELS = 4096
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
    rules.decisive = [port.name for port in task.outputs(clues)]
    rules.kinds = {port.name: task.readings(clues, port) for port in facts.outputs}
    rules.settings = task.settings(clues)
    masks = [port for port in facts.inputs if port.name in facts.mask_inputs()]
    for port in facts.outputs:
        if mask := next((mask for mask in masks if _runs_along(port, mask, probes)), None):
            rules.masks[port.name] = mask.name
        arrays = [a for probe in probes for a in leaves(probe.expected[port.name]) if is_float(a)]
        thinned = (np.abs(array.ravel()[:: 1 + array.size // 100_000]) for array in arrays)
        finite = [size[size < SENTINEL].astype(np.float64) for size in thinned]
        if sizes := [float(np.sqrt(np.mean(np.square(a)))) for a in finite if a.size]:
            rules.scales[port.name] = float(np.median(sizes))
        if sizes and clues.gives_chances(port):
            rules.probabilities.append(port.name)
        _learn_axes(port.name, probes, rules)
    if rules.settings.get("layout") == "rows":
        axes, boxes = 1 if rules.settings["unbatched"] else 2, rules.settings["outputs"][0]
        counts = {
            port.name: [np.shape(probe.expected[port.name])[:axes] for probe in probes]
            for port in facts.outputs
        }
        rules.rows = [name for name, own in counts.items() if own == counts[boxes]]
    return rules


def _learn_axes(name: str, probes: list[Probe], rules: Rules) -> None:
    shapes = [getattr(probe.expected[name], "shape", None) for probe in probes]
    if not (known := [shape for shape in shapes if shape is not None]):
        return
    batches = [getattr(next(iter(p.feeds.values()), None), "shape", ())[:1] for p in probes]
    if [shape[:1] for shape in known] != batches:
        rules.unbatched.append(name)
    samples = {shape if name in rules.unbatched else shape[1:] for shape in known}
    widths = {shape[class_axis(shape)] if shape else 1 for shape in samples}
    # Each number is a channel of its own, if every sample has the same few.
    if len(samples) == 1 and (size := math.prod(*samples)) <= _MAX_CHANNELS:
        rules.channels[name] = size
    elif len(widths) == 1:
        rules.channels[name] = min(widths)


def _runs_along(output: Port, mask: Port, probes: list[Probe]) -> bool:
    """Whether the output has one entry for each position of the mask, in every probe."""
    pairs = [(p.feeds[mask.name], p.expected[output.name]) for p in probes]
    if not all(
        getattr(value, "shape", ())[:2] == own.shape and own[:, 0].all() for own, value in pairs
    ):
        return False
    # Else it may be chance that there are as many classes as positions.
    return pairs[0][1].ndim > 2 or len({own.shape[1] for own, _ in pairs}) > 1


def separable_row_size(facts: GraphFacts, probes: list[Probe], rules: Rules, run: Run) -> int:
    """The size of a row of the first input; 0 unless a batch can be cut along its first axis."""
    axes = {port.name: 0 for port in facts.inputs}
    if not axes or rules.batch_axes != axes or rules.unbatched or rules.random or rules.rows:
        return 0
    first, values = facts.inputs[0].name, [*probes[0].feeds.values(), *probes[0].expected.values()]
    several = (own.feeds for own in probes if len(own.feeds[first]) > 2)
    are_plain = all(isinstance(own, np.ndarray) for own in values) and not _sized_by_values(facts)
    feeds = next(several, None) if are_plain else None
    if not feeds or not rows_are_independent(run, feeds, axes):
        return 0
    return math.prod(probes[0].feeds[first].shape[1:])


def _sized_by_values(facts: GraphFacts) -> bool:
    kinds = {"NonZero", "Compress", "Unique", "NonMaxSuppression", "Loop", "If"}
    return any(node.op_type in kinds for node in facts.producers.values())


def sample_context(name: str, clues: Clues, hints: SampleHints) -> Context:
    """With what labels could mean to the first output that holds scores or values."""
    assert clues.graph
    floats = (port for port in clues.outputs if "float" in port.type and port.shape)
    dims = next((port.shape or () for port in floats if not VECTORS.search(port.name)), ("", ""))[
        1:
    ]
    sizes = [size for size in dims if isinstance(size, int)]
    width = math.prod(sizes) if len(sizes) == len(dims) else None
    classes = max(width, 2) if width and len(dims) < 2 else None
    known = hints.image_defaults, hints.label_names
    graph = clues.graph
    return Context(
        name, graph.inputs, classes, *known, width, clues.wanted, defaults=graph.defaults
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
