"""Run a winner beside the previous version's, and tell a real loss from chance."""

from dataclasses import asdict, dataclass, replace

from onnxd import messages as m
from onnxd.catalog.metrics import METRICS
from onnxd.config.effort import Effort
from onnxd.executors.stages import Stages
from onnxd.messages import Change, LabelScores
from onnxd.outbox import phrases
from onnxd.store.progress import Place

# How often two equally accurate versions may be taken for a loss.
_FALSE_ALARM_RATE = 0.01
# A version is slower once its whole confidence interval is below this share of the other's speed.
MIN_SPEED_RATIO = 0.95
# The mean error must also rise by this factor: a tiny rise can be significant and yet harmless.
_MIN_ERROR_RATIO = 1.02
# Without labels, only agreement can be measured, and this many samples are enough for that.
_UNLABELLED_SAMPLES = 100


@dataclass(frozen=True)
class Previous:
    """The version to compare with. `is_degraded` if it has an accuracy loss nobody accepted."""

    version: int
    artifact: m.Runnable
    is_degraded: bool


def is_loss(lost: int, won: int) -> bool:
    """An exact sign test, on the samples that only one of the two gets right."""
    if lost <= won:
        return False
    # Each binomial coefficient follows from the last: a version may have 1,000 rivals to test.
    coefficient = outcomes = 1
    for count in range(won):
        coefficient = coefficient * (lost + won - count) // (count + 1)
        outcomes += coefficient
    return bool(outcomes / 2 ** (lost + won) < _FALSE_ALARM_RATE)


def is_less_accurate(new: LabelScores, old: LabelScores) -> bool:
    """`new` and `old` must have been scored on the same samples."""
    pairs = list(zip(new.values, old.values, strict=True))
    lower = sum(new_value < old_value for new_value, old_value in pairs)
    higher = sum(new_value > old_value for new_value, old_value in pairs)
    if METRICS[new.metric].higher_is_better:
        return is_loss(lower, higher)
    return new.mean > old.mean * _MIN_ERROR_RATIO and is_loss(higher, lower)


def accuracy_against(new: LabelScores, old: LabelScores, old_version: int) -> str:
    metric = METRICS[new.metric]
    return (
        f"{metric.words} {new.mean:{metric.format}} against {old.mean:{metric.format}} "
        f"in version {old_version}, on {len(new.values)} samples"
    )


def compare(
    stages: Stages,
    provider: str,
    new: m.Runnable,
    previous: Previous,
    effort: Effort,
    exported: m.Exported,
) -> Change:
    place, version = Place("compare", provider), previous.version
    if previous.artifact.session.cache_option:  # An empty cache folder was not copied.
        (stages.folder / previous.artifact.bundle.cache).mkdir(parents=True, exist_ok=True)
    if "table" in exported.task.serving:  # The two may hold their columns in different places.
        new = replace(new, call="adapted")
        previous = replace(previous, artifact=replace(previous.artifact, call="adapted"))
    benchmark = m.Benchmark((new,), previous.artifact, effort.prove / 2, min_runs=2)
    try:
        timing = _timed(stages, place, benchmark)
        # Memory layout alone can slow a session, so confirm in a fresh process.
        if _is_slower(timing):
            timing = _timed(stages, place, benchmark)
    except m.StageError as error:
        summary = f"not compared with version {version}: {_obstacle(stages, error)}"
        return Change(provider, version, summary)

    evaluation, answers = None, "answers were not compared, as that needs samples"
    if exported.judge_samples:
        request = m.Evaluate(new, previous.artifact, seconds=0, min_samples=_UNLABELLED_SAMPLES)
        try:
            evaluation = stages.run(place, request)
            answers = _describe_answers(evaluation, version)
        except m.StageError as error:
            answers = f"answers were not compared, as {_obstacle(stages, error)}"

    speed = f"{timing.speedup:.2f}× the speed of version {version}"
    speed_loss = speed if _is_slower(timing) else None
    accuracy_loss = _accuracy_loss(evaluation, previous) if evaluation else None
    columns = evaluation.columns() if evaluation else {}
    return Change(
        provider,
        version,
        summary=f"{speed}; {answers}",
        regression=" and ".join(filter(None, (speed_loss, accuracy_loss))) or None,
        is_slower=int(speed_loss is not None),
        is_less_accurate=int(accuracy_loss is not None),
        p50_ms=timing.p50_ms,
        previous_p50_ms=timing.baseline_p50_ms,
        speed=timing.speedup,
        speed_low=timing.speedup_low,
        speed_high=timing.speedup_high,
        previous_accuracy=columns.get("source_accuracy"),
        **{key: columns.get(key) for key in ("samples", "agreement", "cosine", "accuracy")},
    )


def _is_slower(timing: m.Timing) -> bool:
    return (timing.speedup_high or 1) < MIN_SPEED_RATIO


def _timed(stages: Stages, place: Place, request: m.Benchmark) -> m.Timing:
    benchmarked = stages.run(place, request)
    if benchmarked.baseline_error:
        message = f"it does not run on these inputs here: {m.private(benchmarked.baseline_error)}"
        raise m.StageError("incompatible", message, "")
    return benchmarked.timings[0]


def _obstacle(stages: Stages, error: m.StageError) -> str:
    """Why two versions were not compared. If they are just incompatible, that is no failure."""
    if error.failure.kind != "incompatible":
        stages.record_failure(error)
    return error.failure.message


def _describe_answers(evaluation: m.Evaluation, old_version: int) -> str:
    new, old = evaluation.label_scores, evaluation.reference_label_scores
    if new and old:
        return accuracy_against(new, old, old_version)
    measurements = [asdict(measurement) for measurement in evaluation.metrics]
    # Of a model whose task is unknown, the top answers say the most.
    shares = (row for row in measurements if METRICS[row["metric"]].counts_equal_answers)
    if share := next(shares, None):
        changed, count = 1 - share["value"], share["samples"]
        likeness = f"{round(changed * count)} of {count} answers changed ({changed:.1%})"
    elif leading := phrases.leading(measurements):
        likeness = (
            f"{phrases.measurement(leading)} with its answers on {evaluation.samples} samples"
        )
    else:
        likeness = f"its outputs differ by {evaluation.error:.1%} on {evaluation.samples} samples"
    return f"{likeness}; the samples have no labels to tell which is better"


def _accuracy_loss(evaluation: m.Evaluation, previous: Previous) -> str | None:
    new, old = evaluation.label_scores, evaluation.reference_label_scores
    if not new or not old:
        return None
    comparison = accuracy_against(new, old, previous.version)
    if is_less_accurate(new, old):
        return comparison
    if previous.is_degraded and not is_less_accurate(old, new):
        return f"{comparison}; that version had already lost accuracy"
    return None
