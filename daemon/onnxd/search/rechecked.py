"""Attempt a tuned int8 candidate with a recheck, whose rows a rehearsal chooses."""

from onnxd.catalog.recipes import RECIPES
from onnxd.messages import Rehearsed, StageError
from onnxd.search.builds import UnchangedError
from onnxd.search.candidate import Candidate
from onnxd.search.plan import Plan
from onnxd.search.search import Search

_RANGE_ONLY = "recheck-range"


def named(search: Search, tuned: Candidate) -> Plan:
    """Only the name of the rechecked candidate, for a result that gets no rehearsal."""
    return tuned.plan.then_label("recheck" if search.target.task.margin else _RANGE_ONLY)


def attempt(search: Search, tuned: Candidate, may_pass_alone: bool) -> Candidate:
    """With `may_pass_alone`, int8 goes without a margin if it needs none, or cannot have one."""
    candidate = _rehearse_and_attempt(search, tuned, may_pass_alone)
    if candidate.passed or candidate.plan == tuned.plan or search.trials.failed_gate:
        return candidate
    if may_pass_alone and not tuned.facts.get("needs_guard"):
        return search.attempt(tuned.plan, even_if_late=True)
    return candidate


def _rehearse_and_attempt(search: Search, tuned: Candidate, may_pass_alone: bool) -> Candidate:
    target = search.target
    by_row = bool(target.exported.row_size)
    try:
        watched = tuned.plan.then(RECIPES["watched"], by_row=by_row)
        rehearsed = search.trials.rehearse(tuned, watched, may_pass_alone)
    except UnchangedError as reason:
        return search.skip(named(search, tuned), str(reason))
    except StageError as error:
        message = target.record_failure(error)
        return search.candidates.add(named(search, tuned)).end("failed", message)
    candidate = _attempt_as_rehearsed(search, tuned, rehearsed, by_row)
    if rehearsed.has_failure and rehearsed.margin is not None and not search.trials.failed_gate:
        search.trials.failed_gate = tuned.plan.then_label("recheck with a narrower margin")
    return candidate


def _attempt_as_rehearsed(
    search: Search, tuned: Candidate, rehearsed: Rehearsed, by_row: bool
) -> Candidate:
    settings = {"by_row": by_row, **rehearsed.settings()}

    def attempt_as(label: str, keeps_float32: bool = False) -> Candidate:
        plan = tuned.plan.then(RECIPES["recheck"], label, **settings, keeps_float32=keeps_float32)
        facts = {"recheck_share": rehearsed.share, "recheck_samples": rehearsed.samples}
        return search.attempt(plan, even_if_late=True, **facts)

    if rehearsed.margin is None:
        if rehearsed.limits:
            return attempt_as(_RANGE_ONLY)
        return search.attempt(tuned.plan, even_if_late=True)
    # Weights in 16 bits can turn a near tie, and with few samples one change fails the gate.
    # If they did so for another provider's winner, they would here too.
    leader = search.target.leader
    if not (leader and leader.has_float32_branch):
        candidate = attempt_as("recheck")
        if search.trials.failed_gate != candidate.plan or not candidate.facts["float16_weights"]:
            return candidate
        # int8 errs on the same samples again, so this gives it no second chance.
        search.trials.failed_gate = None
    return attempt_as("recheck-fp32", keeps_float32=True)
