"""Apply a task's metrics to a candidate's answers, and the gate to the metrics."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from onnxd.catalog.metrics import METRICS, Metric
from onnxd.catalog.tasks import TASKS, UNKNOWN
from onnxd.messages import Evaluation, LabelScores, Measurement
from onnxd.worker import tasks
from onnxd.worker.evaluate import metrics, summaries
from onnxd.worker.reference.tolerance import MismatchError, Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.tasks.answers import Answer
from onnxd.worker.values import Array, Values, leaves

# An output, and the kind of answer that was read from it.
_Reading = tuple[str, str]
_MIN_QUERIES, _MIN_TOKENS = 20, 200


class Score:
    def __init__(self, rules: Rules, bounds: dict[str, float]) -> None:
        self._rules, self._bounds, self._task = rules, bounds, tasks.load(rules.task)
        names = dict.fromkeys([*TASKS[rules.task].metrics, *UNKNOWN.metrics])
        self._metrics = [METRICS[name] for name in names]
        # A value for each sample, or their total.
        self._values: dict[Metric, dict[_Reading, Any]] = {own: {} for own in self._metrics}
        self._counts: Counter[tuple[Metric, _Reading]] = Counter()
        self._margins: dict[_Reading, list[Array]] = defaultdict(list)
        self.samples, self._fault = 0, ""
        self._samples_digest = hashlib.sha256()

    def over(
        self,
        batches: Iterable[tuple[Batch, Values, Values]],
        enough: Callable[[Self], object] = lambda _: False,
    ) -> Evaluation:
        """Each batch comes with the source's outputs and the candidate's."""
        for batch, source, candidate in batches:
            self.samples += batch.rows
            if batch.labels is not None:
                self._add_to_digest(batch)
            try:
                for answer in self._task.answers(self._rules, batch, source, candidate):
                    self._add(answer)
            except MismatchError as error:
                self._fault = str(error)
            if enough(self):
                break
        return self._evaluation()

    def _add(self, answer: Answer) -> None:
        reading = answer.output, answer.kind
        if not (readers := [own for own in self._metrics if answer.kind in own.reads.split()]):
            raise MismatchError(f'output "{answer.output}" cannot be judged as {self._rules.task}')
        for metric in readers:
            if (value := getattr(metrics, metric.name)(answer)) is None:
                continue
            kept = self._values[metric]
            self._counts[metric, reading] += 1
            if metric.adds:
                kept[reading] = kept[reading] + value if reading in kept else value
            else:
                kept.setdefault(reading, []).append(value)
        if answer.margins is not None:
            self._margins[reading].append(answer.margins)

    def _add_to_digest(self, batch: Batch) -> None:
        for array in leaves([batch.labels, *batch.feeds.values()]):
            is_text = array.dtype.kind in "OU"
            self._samples_digest.update(
                ascii(array.tolist()).encode() if is_text else array.tobytes()
            )

    def _against_labels(self) -> tuple[Metric, list[Any]] | None:
        """The first metric that reads labels, with each sample's two values."""
        for metric, readings in self._values.items():
            if metric.uses_labels and readings:
                return metric, next(iter(readings.values()))
        return None

    @property
    def has_labels(self) -> bool:
        return self._against_labels() is not None

    def _label_scores(self) -> list[LabelScores | None]:
        """The candidate's, then the source's."""
        if not (found := self._against_labels()):
            return [None, None]
        metric, pairs = found
        digest = self._samples_digest.hexdigest()
        columns = np.array(pairs, float).T.tolist()
        return [LabelScores(metric.name, digest, tuple(column)) for column in columns]

    def is_hopeless(self, total: int) -> bool:
        """Whether it would miss a bound even if the rest of `total` samples were perfect."""
        return any(
            len(values) - sum(values) > metric.loss(self._bounds[metric.name]) * total + 1e-9
            for metric, readings in self._values.items()
            if metric.summary == "proportion" and metric.name in self._bounds
            for values in readings.values()
        )

    def _measure(self, metric: Metric) -> tuple[Measurement, float]:
        """Of the worst output, with how many times the allowed error it has."""
        summary, bound = getattr(summaries, metric.summary), self._bounds.get(metric.name)
        estimates = {
            reading: summary(own if metric.adds else np.array(own, float))
            for reading, own in self._values[metric].items()
        }
        end = ("high" if metric.higher_is_better else "low") if metric.lenient else "value"
        tested = {reading: getattr(own, end) for reading, own in estimates.items()}
        losses = {own: metric.loss(value) for own, value in tested.items() if value is not None}
        worst = max(
            estimates, key=lambda own: (losses.get(own, -1), estimates[own].value is not None)
        )
        passed, used = None, 0.0
        if bound is not None and losses:
            passed = all(loss <= metric.loss(bound) + 1e-12 for loss in losses.values())
            for own in losses.keys() & self._margins.keys() if metric.forecast else ():
                losses[own] = metric.loss(getattr(summaries, metric.forecast)(self._margins[own]))
            allowed = max(metric.loss(bound), 1e-4**metric.power)
            used = (max(losses.values()) / allowed) ** (1 / metric.power)
        count = self._counts[metric, worst]
        figures = estimates[worst]._asdict()
        return Measurement(metric.name, count, **figures, bound=bound, passed=passed), used

    def _unproven(self, found: dict[Metric, Measurement]) -> str | None:
        if self._rules.task == UNKNOWN.name:
            return None
        if (lead := self._metrics[0]) not in found or found[lead].value is None:
            return f"the samples give its {lead.words} nothing to measure"
        if lead.reads == "ranking" and found[lead].samples < _MIN_QUERIES:
            return f"{found[lead].samples} queries are too few; {_MIN_QUERIES} must be ranked"
        if (steps := found.get(METRICS["kl"])) and steps.samples < _MIN_TOKENS:
            return f"the source's answers hold {steps.samples} tokens, and {_MIN_TOKENS} are needed"
        tallies = self._values[METRICS["class_recall"]].values() if lead.reads == "classes" else ()
        if any(len({name for name, _ in tally}) < 2 for tally in tallies):
            return "the source gives one class on every sample, so they say nothing of the others"
        return None

    def _evaluation(self) -> Evaluation:
        found, used = {}, {}
        for metric in filter(self._values.get, self._metrics):
            found[metric], used[metric] = self._measure(metric)
        fault = 1e6 if self._fault else 0
        label_scores, reference_label_scores = self._label_scores()
        return Evaluation(
            self.samples,
            tuple(found.values()),
            self._fault or None,
            budget_used=max([fault, *used.values()]),
            label_scores=label_scores,
            reference_label_scores=reference_label_scores,
            harm=fault or sum(own**2 for metric, own in used.items() if metric.steers),
            unproven=self._unproven(found),
        )
