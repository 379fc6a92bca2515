"""The order in which candidates get their final proof."""

from onnxd.messages import NOISE, StageError
from onnxd.search.candidate import Candidate
from onnxd.search.search import Search

_MAX_RETIMED = 3
# The candidates that are timed together are all in memory at once.
_MAX_RETIMED_BYTES = 2e9


def rank(search: Search) -> list[Candidate]:
    """Those that passed, best first. The baseline comes before any that shows no gain."""
    passed = sorted(search.candidates.passed(), key=lambda candidate: -candidate.speedup)
    contenders = [
        candidate
        for candidate in passed
        if not candidate.plan.is_baseline
        and candidate.speedup > NOISE
        and search.candidates.may_win(candidate)
    ][:_MAX_RETIMED]
    _retime(search, contenders)

    def order(candidate: Candidate) -> tuple[int, float]:
        if candidate.plan.is_baseline:
            return 2, 0
        if candidate.speedup <= NOISE:
            return 3, -candidate.merit
        return (0 if candidate in contenders else 1), -candidate.merit

    return sorted(passed, key=order)


def _retime(search: Search, contenders: list[Candidate]) -> None:
    """Time the contenders again together, since rough timings cannot tell them apart."""
    total_bytes = search.target.exported.size_bytes * len(contenders)
    if len(contenders) < 2 or total_bytes > _MAX_RETIMED_BYTES:
        return
    try:
        search.trials.time_together(contenders)
    except StageError as error:
        search.target.record_failure(error)
