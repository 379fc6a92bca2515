"""Apply a task's metrics to a candidate's answers, and the gate to the metrics."""

import functools
import hashlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from onnxd.catalog.metrics import METRICS, Metric
from onnxd.catalog.tasks import TASKS, UNKNOWN
from onnxd.messages import Evaluation, LabelScores, Measurement
from onnxd.worker import tasks
from onnxd.worker.evaluate import bounds, metrics, summaries
from onnxd.worker.evaluate.summaries import Estimate
from onnxd.worker.reference.tolerance import MismatchError, Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.tasks.answers import Answer
from onnxd.worker.values import Array, Values, as_bytes

# An output, and the kind of answer that was read from it.
_Reading = tuple[str, str]
_MIN_QUERIES, _MIN_TOKENS = 20, 200
_JACKKNIFE_PARTS = 10
# The budget that a candidate with a fault is said to use.
_FAULTY = 1e6
_ONE_CLASS = "the source gives one class on every sample, so they say nothing of the others"


class _Series:
    """One metric's values for one reading, sample by sample."""

    def __init__(self, metric: Metric) -> None:
        self.metric, self.count = metric, 0
        # Of a metric that `adds`, only the total of each part of the samples is kept.
        self.values: list[Any] = []

    def add(self, value: Any) -> None:
        if self.metric.adds and self.count >= _JACKKNIFE_PARTS:
            self.values[self.count % _JACKKNIFE_PARTS] += value
        else:
            self.values.append(value)
        self.count += 1

    def total(self) -> Any:
        return functools.reduce(operator.add, self.values)

    def estimate(self, with_bounds: bool) -> Estimate:
        summary = getattr(summaries, self.metric.summary)

        def of(parts: list[Any]) -> Estimate:
            whole = (
                functools.reduce(operator.add, parts) if self.metric.adds else np.concatenate(parts)
            )
            return summary(whole)  # type: ignore[no-any-return]

        if self.metric.adds:
            parts, found = self.values, of(self.values)
        else:
            values = np.array(self.values, float)
            parts = np.array_split(values, min(_JACKKNIFE_PARTS, len(values)))
            found = summary(values)
        if not with_bounds or found.value is None or found.low is not None or len(parts) < 2:
            return found
        low, high = (
            bounds.by_jackknife(found.value, parts, lambda rest: of(rest).value) or (None,) * 2
        )
        return found._replace(low=low, high=high)


class Score:
    def __init__(
        self, rules: Rules, limits: dict[str, float], on_bounds: bool = False, judging: int = 0
    ) -> None:
        """With `on_bounds`, a metric meets its limit only if its 95% confidence bound does.

        `judging` is the number of samples that the gate has, or will have.
        """
        self._rules, self._limits = rules, limits
        self._on_bounds, self._judging = on_bounds, judging
        self._task = tasks.load(rules.task)
        names = dict.fromkeys([*TASKS[rules.task].metrics, *UNKNOWN.metrics])
        self._series: dict[Metric, dict[_Reading, _Series]] = {METRICS[name]: {} for name in names}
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
            self.add(batch, source, candidate)
            if self._fault or enough(self):
                break
        return self.evaluation()

    def add(self, batch: Batch, source: Values, candidate: Values) -> None:
        if not batch.is_rare:
            self.samples += batch.rows
            if batch.labels is not None:
                self._samples_digest.update(as_bytes([batch.labels, *batch.feeds.values()]))
        try:
            for answer in self._task.answers(self._rules, batch, source, candidate):
                self._add_answer(answer, batch.is_rare)
        except MismatchError as error:
            self._fault = str(error)

    def _add_answer(self, answer: Answer, is_rare: bool) -> None:
        reading = answer.output, answer.kind
        readers = [metric for metric in self._series if answer.kind in metric.kinds]
        if not readers:
            raise MismatchError(f'output "{answer.output}" cannot be judged as {self._rules.task}')
        for metric in readers:
            # Samples that were picked for their rare answers would skew any other metric.
            if is_rare and not metric.is_by_class:
                continue
            if (value := getattr(metrics, metric.name)(answer)) is not None:
                self._series[metric].setdefault(reading, _Series(metric)).add(value)
        if answer.margins is not None and not is_rare:
            self._margins[reading].append(answer.margins)

    def _against_labels(self) -> _Series | None:
        """Of the first metric that reads labels. Each sample has two values there."""
        for metric, readings in self._series.items():
            if metric.uses_labels and readings:
                return next(iter(readings.values()))
        return None

    @property
    def has_labels(self) -> bool:
        return self._against_labels() is not None

    def _label_scores(self) -> list[LabelScores | None]:
        """The candidate's, then the source's."""
        if not (series := self._against_labels()):
            return [None, None]
        name, digest = series.metric.name, self._samples_digest.hexdigest()
        columns = np.array(series.values, float).T.tolist()
        return [LabelScores(name, digest, tuple(column)) for column in columns]

    def is_hopeless(self) -> bool:
        """Whether it would miss a limit even if all the other judging samples were perfect."""
        for metric, readings in self._series.items():
            if metric.summary != "proportion" or metric.name not in self._limits:
                continue
            for series in readings.values():
                hits, counts = np.array(series.values, float).T
                changed, total = np.sum(1 - hits / counts), max(self._judging, len(counts))
                share = changed / total
                if changed and (counts == 1).all():
                    share = bounds.of_share(changed, total)[1]
                if share > metric.loss(self._limits[metric.name]) + 1e-9:
                    return True
        return False

    def _allowed_loss(self, series: _Series, limit: float) -> float:
        """The true loss on these samples at which a candidate has an even chance to pass."""
        metric = series.metric
        if not metric.counts_decisions or not self._judging:
            crowding: float = max(self._judging / self.samples, 1) ** metric.crowding
            return max(metric.loss(limit) / crowding, 1e-4**metric.power)
        answers = sum(count for _, count in series.values) / self.samples * self._judging
        return bounds.provable_share(metric.loss(limit), max(answers, 1))

    def _tested(self, metric: Metric, estimate: Estimate) -> float | None:
        """The figure that must meet the limit."""
        if estimate.tested is not None:
            return estimate.tested
        if estimate.value is None or not self._on_bounds:
            return estimate.value
        # If no answer has changed, only the number of samples could keep the bound from the limit.
        if metric.counts_decisions and not metric.loss(estimate.value):
            return estimate.value
        worse = estimate.low if metric.higher_is_better else estimate.high
        return estimate.value if worse is None else worse

    def _measure(self, metric: Metric) -> tuple[Measurement, float]:
        """Of the worst output, with how many times the allowed error it has."""
        readings, limit = self._series[metric], self._limits.get(metric.name)
        estimates = {key: series.estimate(self._on_bounds) for key, series in readings.items()}
        losses = {
            reading: metric.loss(tested)
            for reading, estimate in estimates.items()
            if (tested := self._tested(metric, estimate)) is not None
        }
        worst = max(
            estimates, key=lambda key: (losses.get(key, -1), estimates[key].value is not None)
        )
        passed, used = None, 0.0
        if limit is not None and losses:
            passed = losses[worst] <= metric.loss(limit) + 1e-12
            if metric.forecast:
                forecast = getattr(summaries, metric.forecast)
                for reading in losses.keys() & self._margins.keys():
                    losses[reading] = metric.loss(forecast(self._margins[reading]))
            allowed = self._allowed_loss(readings[worst], limit)
            used = (max(losses.values()) / allowed) ** (1 / metric.power)
        value, low, high, source_value, _ = estimates[worst]
        count = readings[worst].count
        return Measurement(metric.name, count, value, low, high, source_value, limit, passed), used

    def _unproven(self, found: dict[Metric, Measurement]) -> str | None:
        if self._rules.task == UNKNOWN.name:
            return None
        lead = next(iter(self._series))
        if lead not in found or found[lead].value is None:
            return f"the samples give its {lead.words} nothing to measure"
        if "ranking" in lead.kinds and found[lead].samples < _MIN_QUERIES:
            return f"{found[lead].samples} queries are too few; {_MIN_QUERIES} must be ranked"
        for series in self._series.get(METRICS["kl"], {}).values():
            if (tokens := sum(steps for _, steps in series.values)) < _MIN_TOKENS:
                return f"the source's answers hold {tokens} tokens, and {_MIN_TOKENS} are needed"
        if "classes" in lead.kinds:
            for series in self._series[METRICS["class_recall"]].values():
                if len({name for name, _ in series.total()}) < 2:
                    return _ONE_CLASS
        return None

    def evaluation(self) -> Evaluation:
        found, used = {}, {}
        for metric in filter(self._series.get, self._series):
            found[metric], used[metric] = self._measure(metric)
        smooth = [budget for metric, budget in used.items() if metric.steers]
        harm = sum(budget**2 for budget in smooth)
        label_scores, reference_label_scores = self._label_scores()
        return Evaluation(
            self.samples,
            tuple(found.values()),
            self._fault or None,
            budget_used=_FAULTY if self._fault else max(used.values(), default=0),
            label_scores=label_scores,
            reference_label_scores=reference_label_scores,
            harm=_FAULTY if self._fault else harm,
            unproven=self._unproven(found),
        )
