"""Apply a task's metrics to a candidate's answers, and the gate to the metrics."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Self

import numpy as np

from onnxd.catalog.metrics import METRICS, Metric
from onnxd.catalog.tasks import TASKS
from onnxd.messages import Evaluation, Measurement
from onnxd.worker import tasks
from onnxd.worker.evaluate import metrics
from onnxd.worker.reference.tolerance import MismatchError, Rules
from onnxd.worker.samples.batches import Batch
from onnxd.worker.tasks.answers import Answer
from onnxd.worker.values import Array, Values


class Score:
    def __init__(self, rules: Rules, bounds: dict[str, float]) -> None:
        self._rules, self._bounds, self._task = rules, bounds, tasks.load(rules.task)
        self._metrics = [METRICS[name] for name in TASKS[rules.task].metrics]
        # By metric and output, a value for each sample.
        self._values: dict[Metric, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        self._margins: dict[str, list[Array]] = defaultdict(list)
        self.samples, self._fault = 0, ""

    def over(
        self,
        batches: Iterable[tuple[Batch, Values, Values]],
        enough: Callable[[Self], object] = lambda _: False,
    ) -> Evaluation:
        """Each batch comes with the source's outputs and the candidate's."""
        for batch, source, candidate in batches:
            self.samples += batch.rows
            try:
                for answer in self._task.answers(self._rules, batch, source, candidate):
                    self._add(answer)
            except MismatchError as error:
                self._fault = str(error)
            if enough(self):
                break
        return self._evaluation()

    def _add(self, answer: Answer) -> None:
        if not (readers := [metric for metric in self._metrics if metric.reads == answer.kind]):
            raise MismatchError(f'output "{answer.output}" cannot be judged as {self._rules.task}')
        for metric in readers:
            if (value := getattr(metrics, metric.name)(answer)) is not None:
                self._values[metric][answer.output].append(value)
        if answer.margins is not None:
            self._margins[answer.output].append(answer.margins)

    @property
    def rights(self) -> list[Any]:
        """For each labelled sample, whether the candidate is right, and whether the source is."""
        return next(iter(self._values.get(METRICS["accuracy"], {}).values()), [])

    def is_hopeless(self, total: int) -> bool:
        """Whether it would miss a bound even if the rest of `total` samples were perfect."""
        return any(
            len(values) - sum(values) > metric.loss(self._bounds[metric.name]) * total + 1e-9
            for metric, outputs in self._values.items()
            if metric.summary == "proportion" and metric.name in self._bounds
            for values in outputs.values()
        )

    def _evaluation(self) -> Evaluation:
        found, used = [], [1e6 if self._fault else 0.0]
        for metric in (metric for metric in self._metrics if metric in self._values):
            bound, outputs = self._bounds.get(metric.name), self._values[metric]
            summary = getattr(metrics, metric.summary)
            estimates = {name: summary(np.array(own, float)) for name, own in outputs.items()}
            losses = {name: metric.loss(own.value) for name, own in estimates.items()}
            name, passed = max(losses, key=losses.__getitem__), None  # The worst output counts.
            if bound is not None:
                passed = all(loss <= metric.loss(bound) + 1e-12 for loss in losses.values())
                for own in losses.keys() & self._margins.keys() if metric.forecast else ():
                    losses[own] = metric.loss(getattr(metrics, metric.forecast)(self._margins[own]))
                allowed = max(metric.loss(bound), 1e-4**metric.power)
                used.append((max(losses.values()) / allowed) ** (1 / metric.power))
            count = len(outputs[name])
            found.append(
                Measurement(
                    metric.name, count, **estimates[name]._asdict(), bound=bound, passed=passed
                )
            )
        lost = sum(bool(source and not candidate) for candidate, source in self.rights)
        won = sum(bool(candidate and not source) for candidate, source in self.rights)
        return Evaluation(self.samples, tuple(found), self._fault or None, max(used), lost, won)
