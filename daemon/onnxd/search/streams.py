"""Choose whether a model runs large batches in pieces, one on each core."""

from dataclasses import replace

from onnxd import messages as m
from onnxd.search.candidate import ROUGH_TIMING_NOISE, Candidate
from onnxd.search.plan import Plan
from onnxd.search.target import Target

# Streams hold a second copy of the weights, and a small model runs too briefly to gain from them.
_STREAMED_MODEL_BYTES = range(5 << 20, 1 << 30)
# A winner's timed batch is large enough to show their gain, unless its rows would take too long.
_MAX_ROWS_PER_CORE, _MAX_MS_PER_CORE = 4, 200


def without_streams(model: m.Runnable) -> m.Runnable:
    """The model as on one thread or in another tool."""
    return replace(model, session=replace(model.session, piece=0))


def _gain(target: Target, plan: Plan | None, in_pieces: m.Runnable, rows_per_core: int) -> float:
    request = m.Benchmark(
        (in_pieces,),
        None,
        1,
        "final" if plan else "rough",
        min_rounds=3,
        rows_per_core=rows_per_core,
        in_batches=True,
    )
    try:
        (timing,) = target.run("benchmark", plan, request, in_pieces.bundle.paths).timings
    except m.StageError:  # If the model fails without streams too, a later stage records that.
        return 0
    return timing.speedup or 0


def may_pay(target: Target, plain: m.Bundle) -> bool:
    """Whether the search should use streams, which must not hide a candidate's speed."""
    exported, session = target.exported, target.session
    if not target.provider.tries_streams or not exported.row_size or session.threads == 1:
        return False
    if exported.size_bytes not in _STREAMED_MODEL_BYTES:
        return False
    if leader := target.leader:  # It has timed this model on these cores.
        return leader.has_streams
    in_pieces = m.Runnable(plain, replace(session, piece=exported.row_size))
    # int8 may gain more from streams than float32 does, so a tie counts in their favour.
    return _gain(target, None, in_pieces, rows_per_core=2) * ROUGH_TIMING_NOISE > 1


def drop_if_slower(target: Target, winner: Candidate) -> None:
    """Time the winner itself, since the gain differs between engines and between recipes."""
    if not winner.runnable.session.piece:
        return
    row_ms = winner.timing.p50_ms if winner.timing else _MAX_MS_PER_CORE
    rows = max(1, min(int(_MAX_MS_PER_CORE / row_ms), _MAX_ROWS_PER_CORE))
    if _gain(target, winner.plan, winner.runnable, rows) * m.NOISE < 1:
        winner.model = without_streams(winner.runnable)
