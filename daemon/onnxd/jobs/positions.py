"""Where a drop belongs among its model's versions. docs/versions.md states these rules."""

from collections.abc import Callable, Mapping, Sequence

from onnxd.inbox.order import progress
from onnxd.messages import asset_name, is_asset
from onnxd.store.positions import Earlier, last, weight_digests


def place(
    source: str,
    files: Mapping[str, str],
    written: int,
    is_there: Callable[[str], object],
    earlier: Sequence[Earlier],
) -> tuple[int, bool]:
    """Return the drop's position, and whether an earlier job shares that position.

    `earlier` holds the model's jobs, highest position first. `is_there` tells whether a source
    is still in the inbox.
    """
    same_name = [job for job in earlier if job.source == source]
    overwritten = max(same_name, key=lambda job: job.id, default=None)
    if "/" not in source:  # Only checkpoints in a folder are ordered by name and age.
        if overwritten and _is_same_model(source, files, overwritten.files):
            return overwritten.position, True
        return last(earlier)
    if weights := weight_digests(source, files):
        comparable = [job for job in earlier if job.source != source]
        if overwritten:
            comparable.insert(0, overwritten)
        for job in comparable:
            if weight_digests(job.source, job.files) == weights:
                return job.position, True
    # Over a checkpoint that failed, this is a repair and no sign of a new run.
    is_overwritten = overwritten is not None and overwritten.state != "failed"
    return _position_in_run(source, written, is_there, earlier, is_overwritten), False


def _is_same_model(source: str, new: Mapping[str, str], old: Mapping[str, str]) -> bool:
    """Whether only its samples or options differ."""
    changed = {name for name, _ in new.items() ^ old.items()}
    if any(name.endswith(".py") or is_asset(str(asset_name(name))) for name in changed):
        return False
    weights = weight_digests(source, new)
    return bool(weights) and weights == weight_digests(source, old)


def _position_in_run(
    source: str,
    written: int,
    is_there: Callable[[str], object],
    earlier: Sequence[Earlier],
    is_overwritten: bool,
) -> int:
    """Start at the last position, and move down past each later checkpoint of the same run."""
    counters, steps = progress(source)
    position, _ = last(earlier)
    steps_above: tuple[int, ...] | None = None
    for job in earlier:
        if job.source == source:
            break
        job_counters, job_steps = progress(job.source)
        job_is_newer = written < (job.written or 0)
        if not counters or job_counters != counters or job_steps == steps:
            # The names give no order, so the time of writing decides.
            if job_is_newer and is_there(job.source):
                position = job.position
            continue
        if job_steps < steps:
            break
        # An overwritten or deleted checkpoint, or step numbers that restart, mean a new run.
        if not job_is_newer and (is_overwritten or not is_there(job.source)):
            break
        if steps_above and job_steps > steps_above:
            break
        position, steps_above = job.position, job_steps
    return position
