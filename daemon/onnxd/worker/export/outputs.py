"""Learn how each output must be compared: random, padded, or picked from ties."""

import re
from pathlib import Path

import numpy as np

from onnxd.messages import Evidence, Port
from onnxd.worker import tasks
from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.graph.watch import open_watching
from onnxd.worker.reference.probes import Probe, Run
from onnxd.worker.reference.tolerance import SENTINEL, Rules
from onnxd.worker.tasks.base import VECTORS, Clues
from onnxd.worker.values import is_float, leaves

_RANDOM = re.compile(r"Random|Bernoulli|Multinomial|Dropout")


def _same(first: object, second: object) -> bool:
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
        found |= {name for name, value in probe.expected.items() if not _same(value, again[name])}
    return sorted(found)


def learn_rules(clues: Clues, probes: list[Probe], run: Run) -> Rules:
    facts = clues.graph
    assert facts
    rules = Rules(tasks.recognize(clues).name, random_outputs(facts, probes, run))
    rules.kinds = {port.name: clues.kinds(port) for port in facts.outputs}
    masks = [port for port in facts.inputs if port.name in facts.mask_inputs()]
    for port in facts.outputs:
        if mask := next((mask for mask in masks if _runs_along(port, mask, probes)), None):
            rules.masks[port.name] = mask.name
        arrays = [a for probe in probes for a in leaves(probe.expected[port.name]) if is_float(a)]
        thinned = (np.abs(array.ravel()[:: 1 + array.size // 100_000]) for array in arrays)
        finite = [size[size < SENTINEL].astype(np.float64) for size in thinned]
        if sizes := [float(np.sqrt(np.mean(np.square(a)))) for a in finite if a.size]:
            rules.scales[port.name] = float(np.median(sizes))
        if sizes and all(a.dtype.kind != "c" and ((a >= 0) & (a <= 1)).all() for a in arrays):
            rules.probabilities.append(port.name)
    return rules


def _runs_along(output: Port, mask: Port, probes: list[Probe]) -> bool:
    """Whether the output has one entry for each position of the mask, in every probe."""
    pairs = [(p.feeds[mask.name], p.expected[output.name]) for p in probes]
    if not all(
        getattr(value, "shape", ())[:2] == own.shape and own[:, 0].all() for own, value in pairs
    ):
        return False
    # Else it may be chance that there are as many classes as positions.
    return pairs[0][1].ndim > 2 or len({own.shape[1] for own, _ in pairs}) > 1


def class_count(facts: GraphFacts) -> int | None:
    """How many classes labels could name, if any output could be a classifier's."""
    for port in facts.outputs:
        scores = "float" in port.type and not VECTORS.search(port.name)
        if scores and port.shape and len(port.shape) == 2 and isinstance(port.shape[1], int):
            return max(port.shape[1], 2)
    return None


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


def evidence(probes: list[Probe], rules: Rules) -> tuple[Evidence, str | None]:
    """What the probes prove, and why if that is nothing."""
    names = [name for name in probes[0].expected if name not in rules.random]
    if not names:
        return "none", "Every output is random, so no comparison proves anything."

    def arrays(name: str) -> list[np.ndarray]:
        return [leaf for probe in probes for leaf in leaves(probe.expected[name])]

    more = "Drop real samples on which the model finds something."
    if empty := [name for name in names if not any(array.size for array in arrays(name))]:
        why = "was empty on every input, and empty outputs prove nothing"
        return "none", f'Output "{empty[0]}" {why}. {more}'
    if not any(
        a.dtype.kind in "OU" or a.astype(bool).any() for name in names for a in arrays(name)
    ):
        return "none", f"The outputs were zero on every input, which proves nothing. {more}"
    first = probes[0]
    others = [probe for probe in probes if not _same(probe.feeds, first.feeds)]
    if others and all(
        _same(p.expected[name], first.expected[name]) for p in others for name in names
    ):
        return "none", f"The outputs were the same on every input, which proves nothing. {more}"
    return ("real" if any(probe.real for probe in probes) else "synthetic"), None
