"""A language model, fed an answer step by step.

The feeds are the `prompt` and the `answer`; an encoder-decoder's `start`; and a `step` if more
than one token goes into each run. The export decides that a model has this task.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from statistics import median
from typing import Any

import numpy as np

from onnxd.messages import ENCODER, Measurement, Port
from onnxd.runtime.cache import encode_prompt, open_cache
from onnxd.runtime.session import Model
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.tasks.answers import Answer, margins, require_finite
from onnxd.worker.tasks.base import BaseTask, Clues
from onnxd.worker.values import Array, Values


def centred(logits: Array) -> Values:
    """An offset changes no probability, and would make any error look small."""
    logits -= logits.mean(-1, keepdims=True)
    return {"logits": logits}


class Steps:
    """Feeds a decoder a given answer, and returns the logits before each of its tokens."""

    def __init__(self, model: Model) -> None:
        self.model, self.encoded = model, dict[str, Any]()
        # For each call: its feeds, and the seconds to its first token and to its last.
        self.laps: list[tuple[Values, float, float]] = []

    def __call__(self, feeds: Values) -> Values:
        start = feeds["start" if "start" in feeds else "prompt"][0].tolist()
        fed = feeds["answer"][0, :-1].tolist()
        began, step = time.perf_counter(), int(feeds.get("step", 1))
        self.encoded = encode_prompt(self.model, feeds["prompt"]) if "start" in feeds else {}
        cache = open_cache(self.model, len(start) + len(fed), self.encoded)
        rows = [cache.feed(start)]
        seconds_to_first = time.perf_counter() - began
        for position in range(0, len(fed), step):
            piece = fed[position : position + step]
            rows.append(cache.feed(piece, len(piece)))
        self.laps.append((feeds, seconds_to_first, time.perf_counter() - began))
        return centred(np.concatenate(rows))


def _log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(-1, keepdims=True)
    totals = np.exp(shifted).sum(-1, np.float64, keepdims=True)
    return np.asarray(shifted - np.log(totals).astype(np.float32))


class Task(BaseTask):
    needs = "the Hugging Face folder of a language model"

    def outputs(self, clues: Clues) -> list[Port]:
        return []

    def recognize(self, clues: Clues) -> str | None:
        return None

    def drive(self, model: Model) -> Steps:
        return Steps(model)

    def at_once(self, feeds: Values) -> Values:
        return feeds | {"step": np.int64(feeds["answer"].size)}

    def graph_feeds(
        self, graph: Model, feeds: Values, open_graph: Callable[[str], Model]
    ) -> Values:
        """The encoder gets the prompt. The decoder gets every token at once, and an empty cache."""
        if graph.inputs == ["prompt"]:
            return {"prompt": feeds["prompt"]}
        has_encoder = "start" in feeds
        ids = np.hstack([feeds["start"] if has_encoder else feeds["prompt"], feeds["answer"]])
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "position_ids": np.arange(ids.size)[None],
        }
        if has_encoder:
            known |= encode_prompt(open_graph(ENCODER), feeds["prompt"])
        graph_feeds = {}
        for port in graph.input_ports:
            if port.name in known:
                graph_feeds[port.name] = known[port.name]
            else:
                _, heads, _, head_size = port.shape
                graph_feeds[port.name] = np.zeros((1, heads, 0, head_size), np.float32)
        return graph_feeds

    def for_sensitivity(self, batches: Iterable[Batch]) -> list[Batch]:
        """Longest answers first, since one run scores every token of an answer."""
        ordered = []
        for batch in sorted(batches, key=lambda batch: -batch.feeds["answer"].size):
            # The feed `free` asks for a whole transcript, which is slow.
            feeds = {name: value for name, value in batch.feeds.items() if name != "free"}
            ordered.append(replace(batch, feeds=feeds))
        return ordered

    def profiled(self, feeds: Values) -> list[Values]:
        """Each step adds an event for every node, so only a short call is profiled."""
        prompt = feeds["prompt"] if "start" in feeds else feeds["prompt"][:, :8]
        return [feeds | {"prompt": prompt, "answer": feeds["answer"][:, :4]}]

    def pace(self, feeds: Values, first: float, last: float) -> dict[str, float]:
        rate = (feeds["answer"].size - 1) / max(last - first, 1e-9)
        return {"time_to_first_token_ms": first * 1000, "tokens_per_second": rate}

    def timings(self, run: Any, baseline: Any, feeds: Values) -> tuple[Measurement, ...]:
        paces, baseline_paces = self._paces(run, feeds), self._paces(baseline, feeds)
        measurements = []
        for name in paces[0]:
            value, baseline_value = median(pace[name] for pace in paces), None
            if baseline_paces:
                baseline_value = median(pace[name] for pace in baseline_paces)
            measurements.append(Measurement(name, len(paces), value, source_value=baseline_value))
        return tuple(measurements)

    def _paces(self, steps: Steps | None, feeds: Values) -> list[dict[str, float]]:
        """The figures of each call that `steps` has made on these feeds."""
        if steps is None:
            return []
        return [self.pace(*lap) for lap in steps.laps if lap[0] is feeds]

    def answers(
        self, rules: Rules, batch: Batch, source: Values, candidate: Values
    ) -> Iterator[Answer]:
        require_finite("logits", source["logits"], candidate["logits"])
        pair = source["logits"], candidate["logits"]
        expected, actual = map(_log_softmax, pair)
        yield Answer("logits", "distributions", expected, actual, margins=margins(*pair))
