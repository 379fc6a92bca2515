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
            number = find_job(settings, name)["id"]
            queue.retry(number)
        say(f"Job {number} is queued again.")
        mention_absent_daemon(settings)


def _rebuild_stale(settings: Config, model: str | None) -> None:
    from onnxd.jobs import submission
    from onnxd.store import reading, reports
    from onnxd.versions import staleness

    require_owner(settings)
    complete = True
    with writing(settings) as queue, closing(reading.open_for_reading(settings.paths.state)) as db:
        latest = {job["id"]: job for job in reports.latest(db) if model in (None, job["model"])}
        found = staleness.stale(latest.values(), staleness.offered_now(settings)) if latest else []
        for old in found:
            label = f"{old['model']}, version {old['version']}"
            # A rebuild queued behind a newer drop would take `latest` away from that drop.
            if reports.is_busy(db, old["model"]):
                say(f"{label}, is left, as that model has a job in the queue.")
                continue
            try:
                job = submission.rebuild(settings, queue, old["id"], latest[old["id"]]["source"])
                say(f"Job {job.id} is queued, to build {label} again: {old['reason']}.")
            except LookupError as error:
                say(f"onnxd: {label}: {error}.", err=True)
                complete = False
    if found:
        mention_absent_daemon(settings)
    else:
        say("Nothing is stale.")
    raise typer.Exit(0 if complete else 1)


def cancel(name: Annotated[str, JOB_NAME], config: ConfigFile = None) -> None:
    """End a queued or running job. Nothing of it is published."""
    with configured(config) as settings, writing(settings) as queue:
        number = find_job(settings, name)["id"]
        queue.cancel(number)
    say(f"Job {number} is cancelled.")
