"""`onnxd retry` and `onnxd cancel`."""

from __future__ import annotations

from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from onnxd.cli.common import (
    JOB_NAME,
    ConfigFile,
    configured,
    find_job,
    mention_absent_daemon,
    require_owner,
    say,
    stop,
    writing,
)

if TYPE_CHECKING:
    from onnxd.config import Config


def retry(
    name: Annotated[str | None, JOB_NAME] = None,
    config: ConfigFile = None,
    stale: Annotated[
        bool, typer.Option("--stale", help="Build again what `status` lists as stale.")
    ] = False,
) -> None:
    """Queue a failed or cancelled job again, on the same files."""
    if name is None and not stale:
        stop("name a job or a model, or give --stale.")
    with configured(config) as settings:
        if stale or name is None:
            model = find_job(settings, name)["model"] if name else name
            _rebuild_stale(settings, model)
            return
        with writing(settings) as queue:
            job_id = find_job(settings, name, states=("failed", "cancelled"))["id"]
            queue.retry(job_id)
        say(f"Job {job_id} is queued again.")
        mention_absent_daemon(settings)


def _rebuild_stale(settings: Config, model: str | None) -> None:
    from onnxd.jobs import submission
    from onnxd.store import reading, reports
    from onnxd.versions import staleness

    require_owner(settings)
    all_queued = True
    with writing(settings) as queue, closing(reading.open_for_reading(settings.paths.state)) as db:
        latest = {job["id"]: job for job in reports.latest(db) if model in (None, job["model"])}
        stale_jobs = (
            staleness.stale(latest.values(), staleness.offered_now(settings)) if latest else []
        )
        for stale_job in stale_jobs:
            label = f"{stale_job['model']}, version {stale_job['version']}"
            if reports.is_busy(db, stale_job["model"]):
                say(f"{label}, is left, as that model has a job in the queue.")
                continue
            try:
                job = submission.rebuild(
                    settings, queue, stale_job["id"], latest[stale_job["id"]]["source"]
                )
                say(f"Job {job.id} is queued, to build {label} again: {stale_job['reason']}.")
            except LookupError as error:
                say(f"onnxd: {label}: {error}.", err=True)
                all_queued = False
    if stale_jobs:
        mention_absent_daemon(settings)
    else:
        say("Nothing is stale.")
    raise typer.Exit(0 if all_queued else 1)


def cancel(name: Annotated[str, JOB_NAME], config: ConfigFile = None) -> None:
    """End a queued or running job. Nothing of it is published."""
    with configured(config) as settings, writing(settings) as queue:
        job_id = find_job(settings, name, states=("queued", "running"))["id"]
        queue.cancel(job_id)
    say(f"Job {job_id} is cancelled.")
