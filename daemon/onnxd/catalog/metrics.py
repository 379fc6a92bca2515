"""Metrics. Each is computed by the function of its name in worker/evaluate/metrics.py."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

Bound = Callable[[Mapping[str, float]], float]


@dataclass(frozen=True)
class Metric:
    name: str
    # The kinds of answer that it takes from a task. A metric that reads none is a timing.
    reads: str
    # The function in worker/evaluate/summaries.py that turns the samples' values into a figure.
    summary: str = "mean"
    # The best value is 1 if higher is better, and 0 otherwise.
    higher_is_better: bool = True
    # The default of its key under [accuracy]. A function derives it from earlier rows' bounds.
    bound: float | Bound | None = None
    # The distance from its best value grows with this power of the outputs' error.
    power: float = 1
    # That distance also grows with this power of the number of samples.
    crowding: float = 0
    # A function that estimates it from all the answers' margins, more steadily than a count does.
    forecast: str = ""
    # Whether its samples' values are added up as they come, so that the summary gets their total.
    adds: bool = False
    # Whether it judges each class apart. It then also reads the samples picked for rare answers.
    is_by_class: bool = False
    # Whether it moves smoothly with the error, so that a few samples show which layers harm it.
    steers: bool = False
    format: str = ".4f"
    resolution: float = 1e-4
    title: str = ""
    phrase: str = "{name} {value}"
    # Its clause in a verdict. A metric with no such clause is never a result's headline figure.
    verdict: str = "at {name} {value} with the source on {samples}"

    @property
    def key(self) -> str:
        return f"min_{self.name}" if self.higher_is_better else f"max_{self.name}"

    @property
    def kinds(self) -> list[str]:
        return self.reads.split()

    @property
    def words(self) -> str:
        return self.title or self.name.replace("_", " ")

    @property
    def counts_decisions(self) -> bool:
        """Whether it is a share of answers, so that its best value means that none has changed."""
        return self.summary in ("proportion", "share")

    @property
    def counts_equal_answers(self) -> bool:
        return self.name.endswith("agreement") and self.counts_decisions

    @property
    def uses_labels(self) -> bool:
        return self.summary in ("with_source", "means")

    def loss(self, value: float) -> float:
        return max(1 - value if self.higher_is_better else value, 0)

    def samples_to_prove(self, bound: float) -> float:
        """The fewest with which the 95% confidence bound on a share can meet `bound`."""
        allowed = self.loss(bound)
        if not 0 < allowed < 1:
            return 1 if allowed else math.inf
        return math.ceil(math.log(0.05) / math.log1p(-allowed))


def _error_bound(bounds: Mapping[str, float]) -> float:
    """1.5 times the error that the cosine bound allows between vectors of equal length."""
    return max(1.5 * math.sqrt(2 * (1 - bounds["cosine"])), 0.01)


def _following(loss: float, leader: str, leader_loss: float, power: float = 1) -> Bound:
    """An allowed loss that grows in proportion when the `leader` metric allows more than usual."""
    return lambda bounds: loss * max((1 - bounds[leader]) / leader_loss, 1) ** power


def _at_least(allowed_loss: Bound) -> Bound:
    """The bound of a metric whose best value is 1."""
    return lambda bounds: max(1 - allowed_loss(bounds), 0)


def _share(name: str, reads: str, summary: str, **more: Any) -> Metric:
    more.setdefault("verdict", "")
    return Metric(name, reads, summary, format=".1%", resolution=1e-3, **more)


def _f1(name: str, reads: str, bound: float | Bound, action: str) -> Metric:
    verdict = f"and {action} with an F1 of {{value}} on {{samples}}"
    title = name.replace("_f1", " F1")
    return _share(name, reads, "share", bound=bound, title=title, verdict=verdict)


def _timing(name: str, phrase: str, format: str, higher_is_better: bool = False) -> Metric:
    return Metric(name, "", "", higher_is_better, format=format, phrase=phrase, verdict="")


# docs/tasks.md says why each bound is what it is.
_ROWS = (
    _share(
        "agreement",
        "classes texts peaks",
        "proportion",
        bound=0.99,
        forecast="expected_agreement",
        phrase="{value} agree",
        verdict="and agrees with the source on {value} of {samples}",
    ),
    Metric("cosine", reads="vectors", bound=0.995, power=2, steers=True),
    Metric(
        "relative_error",
        reads="values",
        summary="root_ratio",
        higher_is_better=False,
        bound=_error_bound,
        steers=True,
        format=".3g",
        verdict="",
    ),
    _share(
        "class_recall",
        "classes tags",
        "worst_recall",
        bound=_at_least(_following(0.05, "agreement", 0.01)),
        adds=True,
        is_by_class=True,
    ),
    _f1("tag_f1", "tags", _at_least(_following(0.02, "agreement", 0.01)), "sets the source's tags"),
    _f1("span_f1", "spans", 0.98, "marks the source's spans"),
    _f1("detection_f1", "detections", 0.95, "finds the source's boxes"),
    _share(
        "mask_iou",
        "masks",
        "worst_overlap",
        bound=0.95,
        adds=True,
        steers=True,
        title="mask IoU",
        verdict="and overlaps the source's mask of each class by {value} or more on {samples}",
    ),
    _share(
        "spread_error",
        "numbers",
        "worst_spread",
        higher_is_better=False,
        bound=_following(0.05, "cosine", 0.005, 0.5),
        adds=True,
        steers=True,
        verdict="and differs from the source by {value} of its values' spread on {samples}",
    ),
    _share(
        "order_agreement",
        "ordered",
        "pairs_in_order",
        bound=_at_least(_following(0.02, "agreement", 0.01)),
    ),
    _share(
        "neighbour_recall",
        "embeddings",
        "shared_neighbours",
        bound=_at_least(_following(0.1, "cosine", 0.005, 0.5)),
        # Among more samples, neighbours lie closer. It is 0.18 for MiniLM, and 0.28 for RoBERTa.
        crowding=0.2,
    ),
    _share(
        "top_agreement",
        "ranking",
        "proportion",
        bound=0.98,
        forecast="expected_agreement",
        verdict="and ranks the source's best passage first for {value} of {count} queries",
    ),
    Metric("rank_correlation", reads="ranking", bound=0.95, verdict=""),
    _share(
        "token_agreement",
        "distributions",
        "share",
        bound=0.95,
        forecast="expected_agreement",
        verdict="and picks the source's token at {value} of the steps in {count} answers",
    ),
    Metric(
        "kl",
        reads="distributions",
        summary="pooled_mean",
        higher_is_better=False,
        bound=0.01,
        power=2,
        steers=True,
        format=".2g",
        title="KL divergence",
        verdict="",
    ),
    _share(
        "word_error",
        "words",
        "share",
        higher_is_better=False,
        bound=0.02,
        verdict="and changes {value} of the words that the source hears in {count} clips",
    ),
    _timing("time_to_first_token_ms", "{value} ms to the first token", ",.1f"),
    _timing("tokens_per_second", "{value} tokens a second", ",.0f", higher_is_better=True),
    _timing("real_time_factor", "a real-time factor of {value}", ".2g"),
    _timing("recheck_share", "{value} of rows run again in float32", ".1%"),
    _share("accuracy", "classes", "with_source"),
    _share("f1", "tags", "with_source", title="F1"),
    Metric("mrr", "ranking", "with_source", format=".3f", title="MRR", verdict=""),
    Metric("mae", "numbers", "means", False, format=".4g", title="MAE", verdict=""),
    _share("mae_rise", "numbers", "rise", higher_is_better=False, bound=0.02, title="rise in MAE"),
)
METRICS = {row.name: row for row in _ROWS}
