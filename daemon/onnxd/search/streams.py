"""Choose whether a winner runs large batches in pieces, one on each core."""

from dataclasses import replace

from onnxd import messages as m
from onnxd.search.candidate import Candidate
from onnxd.search.target import Target

# Streams hold a second copy of the weights, and a small model runs too briefly to gain from them.
_STREAMED_MODEL_BYTES = range(5 << 20, 1 << 30)
# The timed batch is large enough to show their gain, unless its rows would take too long.
_MAX_ROWS_PER_CORE, _MAX_MS_PER_CORE = 4, 200


def without_streams(model: m.Runnable) -> m.Runnable:
    """The model as on one thread or in another tool."""
    return replace(model, session=replace(model.session, piece=0))


def may_pay(target: Target) -> bool:
    is_worth_a_copy = target.exported.size_bytes in _STREAMED_MODEL_BYTES
    return target.provider.tries_streams and target.session.threads != 1 and is_worth_a_copy


def drop_if_slower(target: Target, candidate: Candidate) -> None:
    """Time the candidate itself, since the gain differs between engines and between recipes."""
    in_pieces = candidate.runnable
    if not in_pieces.session.piece:
        return
    whole = without_streams(in_pieces)
    row_ms = candidate.timing.p50_ms if candidate.timing else _MAX_MS_PER_CORE
    rows = max(1, min(int(_MAX_MS_PER_CORE / row_ms), _MAX_ROWS_PER_CORE))
    request = m.Benchmark(
        (in_pieces,), whole, 1, "final", min_rounds=3, rows_per_core=rows, in_batches=True
    )
    try:
        (timing,) = target.run("benchmark", candidate.plan, request, whole.bundle.paths).timings
        # Streams gain more on larger batches, so a tie counts in their favour.
        is_slower = (timing.speedup or 0) * m.NOISE < 1
    except m.StageError:  # Perhaps for the second copy's memory. Any other fault fails its proof.
        is_slower = True
    if is_slower:
        candidate.model = whole
