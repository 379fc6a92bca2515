"""The commands that change the queue or the outbox."""

from __future__ import annotations

import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from onnxd.cli.common import (
    JOB_NAME,
    ConfigFile,
    configured,
    find_job,
    require_owner,
    say,
    stop,
    writing,
)

if TYPE_CHECKING:
    from onnxd.config import Config


def submit(
    path: Annotated[Path, typer.Argument(exists=True, help="A model's file, or its folder.")],
    config: ConfigFile = None,
    wait: Annotated[
        bool,
        typer.Option(
            "--wait", help="Show progress and the result: 1 if it fails, 3 if it is held."
        ),
    ] = False,
    name: Annotated[str | None, typer.Option(help="Publish it as this model.")] = None,
) -> None:
    """Queue a model from anywhere, with the parts that lie beside it."""
    from onnxd.cli import waiting
    from onnxd.jobs import submission

    if name is not None and (not name.isprintable() or name[:1] in "." or "/" in name):
        stop(f'"{name}" cannot name a folder in the outbox.')
    with configured(config) as settings:
        require_owner(settings, f" Or copy it into {settings.paths.inbox}.")
        # Its folder is resolved but not itself, since a link's own name is the model's.
        given = Path(os.path.normpath(path.absolute()))
        listing, groups = submission.find(settings, given.parent.resolve() / given.name)
        if name and len({group.drop.model for group in groups}) > 1:
            stop(f"{path} holds several models, so --name cannot name them; submit one.")
        groups = [submission.named(group, name) if name else group for group in groups]
        with writing(settings, create=True) as queue:
            jobs = [submission.submit(settings, queue, listing, group) for group in groups]
        for job in jobs:
            say(f"Job {job.id} is queued: {job.drop.model}, from {job.drop.source}.", err=wait)
        if not wait:
            _mention_absent_daemon(settings)
            return
        try:
            raise typer.Exit(waiting.wait(settings, [job.id for job in jobs]))
        except waiting.StalledError as error:
            stop(f"the job stays queued, as it cannot run now: {error}", 1)
        except KeyboardInterrupt:
            _mention_absent_daemon(settings)
            numbers = ", ".join(str(job.id) for job in jobs)
            stop(
                f"interrupted. What is left of job {numbers} stays queued; see `onnxd cancel`.", 130
            )


def _mention_absent_daemon(settings: Config) -> None:
    from onnxd.service.pidfile import running_daemon

    if not running_daemon(settings.paths.state):
        say("No daemon is running, so the queue waits for `onnxd run`.", err=True)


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
            _rebuild_stale(settings, name and find_job(settings, name)["model"])
            return
        with writing(settings) as queue:
            queue.retry(number := find_job(settings, name)["id"])
        say(f"Job {number} is queued again.")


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
            what = f"{old['model']}, version {old['version']}"
            # A job after one for a newer drop would take `latest` from it.
            if reports.is_busy(db, old["model"]):
                say(f"{what}, is left, as that model has a job in the queue.")
                continue
            try:
                job = submission.rebuild(settings, queue, old["id"], latest[old["id"]]["source"])
                say(f"Job {job.id} is queued, to build {what} again: {old['reason']}.")
            except LookupError as error:
                say(f"onnxd: {what}: {error}.", err=True)
                complete = False
    _mention_absent_daemon(settings) if found else say("Nothing is stale.")
    raise typer.Exit(0 if complete else 1)


def cancel(name: Annotated[str, JOB_NAME], config: ConfigFile = None) -> None:
    """End a queued or running job. Nothing of it is published."""
    with configured(config) as settings, writing(settings) as queue:
        queue.cancel(number := find_job(settings, name)["id"])
    say(f"Job {number} is cancelled.")


def rollback(
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    version: Annotated[
        int | None, typer.Argument(help="Default: the one before. A later one works too.")
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Point a model's `latest` at another version."""
    import structlog

    from onnxd.jobs.notifications import Notifications
    from onnxd.outbox.publish import ModelFolder

    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    with configured(config) as settings:
        require_owner(settings)
        named = find_job(settings, model, by_number=False)
        name, version = (
            named["model"],
            named["version"] if "/" in model and version is None else version,
        )
        with writing(settings) as queue:
            outbox, notifications = (
                ModelFolder(settings.paths.outbox, name),
                Notifications(settings, queue),
            )
            job_id, before, after = queue.roll_back(name, version, outbox.point_latest)
            say(f"{name}: latest is now version {after}, and was {before}.")
            if loss := find_job(settings, str(job_id))["regression"]:
                say(f"Version {after} is itself a regression: {loss}.")
            notifications.write_index()
            notifications.tell(job_id, "rollback")
    for problem in notifications.problems:
        say(f"onnxd: {problem.message}", err=True)
    raise typer.Exit(1 if notifications.problems else 0)


def prune(
    config: ConfigFile = None,
    versions: Annotated[
        int | None, typer.Option(min=1, help="Keep this many of each model, not [retention]'s.")
    ] = None,
    days: Annotated[
        float | None, typer.Option(min=0, help="Keep snapshots and logs this long.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
) -> None:
    """Remove old versions, snapshots, logs and caches; never `latest`."""
    from onnxd.jobs.notifications import Notifications
    from onnxd.versions import retention

    with configured(config) as settings, writing(settings) as queue:
        given = {k: v for k, v in (("versions", versions), ("days", days)) if v is not None}
        kept = settings.retention.model_copy(update=given)
        removed = retention.prune(
            settings.model_copy(update={"retention": kept}), queue.engine, dry_run=dry_run
        )
        if removed and not dry_run:
            Notifications(settings, queue).write_index()
    for path in removed:
        say(f"{'Would remove' if dry_run else 'Removed'} {path}")
    if not removed:
        say(
            f"Nothing to remove: {kept.versions or 'all'} versions of each model stay, and "
            f"snapshots and logs for {kept.days:g} days."
        )
