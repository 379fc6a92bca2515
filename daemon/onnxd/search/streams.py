"""Choose whether a winner runs large batches in pieces, one on each core."""

from dataclasses import replace

from onnxd import messages as m
from onnxd.search.candidate import Candidate
from onnxd.search.target import Target

# Streams hold a second copy of the weights, and a small model runs too briefly to gain from them.
_STREAMED_MODEL_BYTES = range(5 << 20, 1 << 30)


def without_streams(model: m.Runnable) -> m.Runnable:
    """The model as on one thread or in another tool."""
    return replace(model, session=replace(model.session, piece=0))


def may_pay(target: Target) -> bool:
    is_worth_a_copy = target.exported.size_bytes in _STREAMED_MODEL_BYTES
    return target.provider.tries_streams and target.session.threads != 1 and is_worth_a_copy


def drop_unless_faster(target: Target, candidate: Candidate) -> None:
    """Time the candidate itself, since the gain differs between engines and between recipes."""
    in_pieces = candidate.runnable
    if not in_pieces.session.piece:
        return
    whole = without_streams(in_pieces)
    request = m.Benchmark(
        (in_pieces,),
        whole,
        1,
        "final",
        min_rounds=3,
        fills_streams=True,
        in_batches=True,
        # While one stream rechecks a row, the others may have nothing left to do.
        is_uneven=candidate.recheck_share > 0,
    )
    try:
        (timing,) = target.run("benchmark", candidate.plan, request, whole.bundle.paths).timings
        is_faster = m.is_gain(timing.speedup)
    except m.StageError:  # Perhaps for the second copy's memory. Any other fault fails its proof.
        is_faster = False
    if not is_faster:
        candidate.model = whole
