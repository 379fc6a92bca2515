"""A score for each passage, by which the passages of one query are sorted."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxd.messages import Port
from onnxd.runtime.rank import relevance
from onnxd.runtime.settings import ItemSettings, RankSettings
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch, Samples
from onnxd.worker.tasks import differences, modules, pooling
from onnxd.worker.tasks.answers import Answer, margins
from onnxd.worker.tasks.base import BaseTask, Clues, Derive
from onnxd.worker.tasks.clues import REVERSED
from onnxd.worker.values import Values

_MADE_UP_GROUP = 5
_MAX_GRADE = 10


def _scores_with_modules() -> bool:
    """Whether it is a cross-encoder that pools an encoder's vectors, and scores the result."""
    return modules.saved_type() == "CrossEncoder" and modules.describes_pooling()


class Task(BaseTask):
    needs = "a first output with one score for each row, or two"

    def outputs(self, clues: Clues) -> list[Port]:
        if _scores_with_modules() and (tokens := clues.first(3)):
            return [port for port in clues.outputs if port.name == pooling.SCORES] or [tokens]
        port = clues.first(1, 2)
        return [port] if port and clues.shape(port)[1:] in ((), (1,), (2,)) else []

    def extend(self, clues: Clues, graph: onnx.ModelProto, notes: list[str]) -> Derive | None:
        if not _scores_with_modules():
            return None
        return pooling.add_output(pooling.SCORES, clues, graph, notes)

    def obstacle(self, clues: Clues) -> str | None:
        shape = clues.shape(self.outputs(clues)[0])
        if len(shape) == 3:
            return pooling.unsupported() or "its graph does not pool"
        if shape[1:] not in ((), (1,), (2,)):
            return "its cross-encoder gives several scores"
        return REVERSED if clues.scored.is_reversed(self.outputs(clues)[0].name) else None

    def recognize(self, clues: Clues) -> str | None:
        if _scores_with_modules():
            return "it is a sentence-transformers cross-encoder"
        if not clues.is_lone(clues.outputs[0]):
            return None
        if modules.activation(clues.config) or modules.saved_type() == "CrossEncoder":
            return "it is a sentence-transformers cross-encoder"
        is_graded = clues.labels is None or np.isin(clues.labels, range(_MAX_GRADE + 1)).all()
        if clues.grouped and is_graded and clues.config.get("problem_type") != "regression":
            return "it gives one score, and its samples are queries with their passages"
        # A classifier of sound has such a head too, but takes floats.
        takes_ids = clues.graph and any(
            port.type.startswith("int") for port in clues.graph.inputs[:1]
        )
        scores_text = clues.head.endswith("SequenceClassification") and takes_ids
        is_open = scores_text and not clues.has_samples and clues.config.get("problem_type") is None
        return f"it is a {clues.head} with one score" if is_open else None

    def arrange(self, samples: Samples) -> Samples:
        if samples.is_grouped:
            return samples
        # With no queries, any few rows might be ranked against each other.
        order = np.random.default_rng(0).permutation(len(samples.identities))
        return replace(samples, groups=(order // _MADE_UP_GROUP).tolist(), labels=None)

    def settings(self, clues: Clues) -> RankSettings:
        is_lone = clues.is_lone(self.outputs(clues)[0])
        activation = modules.activation(clues.config) if is_lone else None
        # CrossEncoder's default is a sigmoid, and it takes only activations of torch's.
        if activation and activation.startswith("torch."):
            sigmoid = activation.endswith("Sigmoid")
        else:
            sigmoid = bool(clues.head) or modules.saved_type() == "CrossEncoder"
        return RankSettings(**vars(self.score_settings(clues)), sigmoid=sigmoid)

    def takes_pairs(self, settings: ItemSettings) -> bool:
        return True

    def arguments(self, items: Any, settings: ItemSettings) -> list[Any]:
        if settings.input == "text":
            return [items[0][0], [passage for _, passage in items]]
        return [None, items]

    def ask(self, model: Any, items: list[Any], **options: Any) -> list[Any]:
        scores = []
        for query, pairs in itertools.groupby(items, key=lambda pair: pair[0]):
            ranking = model.rank(query, [passage for _, passage in pairs], **options)
            ranking.sort(key=lambda entry: entry["index"])
            scores += [entry["score"] for entry in ranking]
        return scores

    def difference(self, wanted: Any, got: Any, tolerance: float) -> str | None:
        return differences.in_numbers("the scores", wanted, got, tolerance, scale=1)

    def answers(
        self, rules: Rules, batch: Batch, source: Values, candidate: Values
    ) -> Iterator[Answer]:
        yield from super().answers(rules, replace(batch, labels=None), source, candidate)
        (name,) = rules.read_settings(RankSettings).outputs
        if batch.groups is None or source[name].ndim > 2:
            return
        wanted, got = (
            relevance(outputs[name].reshape(batch.rows, -1)) for outputs in (source, candidate)
        )
        for group in np.unique(batch.groups):
            rows = batch.groups == group
            if rows.sum() > 1:
                labels = None if batch.labels is None else batch.labels[rows].astype(float).ravel()
                pair = wanted[rows], got[rows]
                yield Answer(name, "ranking", *pair, labels, margins(*pair))
