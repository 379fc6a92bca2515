"""`onnxd submit`."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from onnxd.catalog.tasks import TASKS
from onnxd.cli.common import (
    ConfigFile,
    configured,
    mention_absent_daemon,
    require_owner,
    say,
    stop,
    writing,
)


def _located(path: Path) -> Path:
    """Resolve the path's folder only: a model that is a link is named after the link."""
    given = Path(os.path.normpath(path.absolute()))
    return given.parent.resolve() / given.name


def submit(
    path: Annotated[
        str, typer.Argument(help="A model's file, its folder, or hf://org/name[@revision].")
    ],
    config: ConfigFile = None,
    wait: Annotated[
        bool,
        typer.Option(
            "--wait", help="Show progress and the result: 1 if it fails, 3 if it is held."
        ),
    ] = False,
    name: Annotated[str | None, typer.Option(help="Publish it as this model.")] = None,
    samples: Annotated[
        Path | None, typer.Option(exists=True, help="A file or a folder, in place of its own.")
    ] = None,
    task: Annotated[str | None, typer.Option(help="What it is for. Default: told from it.")] = None,
    effort: Annotated[str | None, typer.Option(help="quick, standard or thorough.")] = None,
) -> None:
    """Queue a model from anywhere, with the parts that lie beside it."""
    from onnxd.cli import hub, waiting
    from onnxd.config.effort import EFFORTS
    from onnxd.inbox import locate
    from onnxd.jobs import submission

    if name is not None and (not name.isprintable() or name[:1] in "." or "/" in name):
        stop(f'"{name}" cannot name a folder in the outbox.')
    for flag, value, known in (("task", task, ["auto", *TASKS]), ("effort", effort, EFFORTS)):
        if value not in (None, *known):
            stop(f'--{flag} cannot be "{value}"; choose from {", ".join(known)}.')
    if not path.startswith(hub.PREFIX) and not Path(path).exists():
        stop(f"{path} does not exist.")
    with configured(config) as settings, tempfile.TemporaryDirectory() as scratch:
        require_owner(settings, f" Or copy it into {settings.paths.inbox}.")
        is_remote = path.startswith(hub.PREFIX)
        given, origin = hub.download(path, Path(scratch)) if is_remote else (Path(path), None)
        listing, groups = locate.find(settings, _located(given))
        if name and len({group.drop.model for group in groups}) > 1:
            stop(f"{path} holds several models, so --name cannot name them; submit one.")
        if name:
            groups = [locate.named(group, name) for group in groups]
        groups = [
            replace(group, drop=replace(group.drop, task=task, effort=effort, hub=origin))
            for group in groups
        ]
        if samples:
            samples = _located(samples)
        with writing(settings, create=True) as queue:
            jobs = [submission.submit(settings, queue, listing, group, samples) for group in groups]
        for job in jobs:
            source = path if is_remote else job.drop.source
            say(f"Job {job.id} is queued: {job.drop.model}, from {source}.", err=wait)
        if not wait:
            mention_absent_daemon(settings)
            return
        try:
            raise typer.Exit(waiting.wait(settings, [job.id for job in jobs]))
        except waiting.StalledError as error:
            stop(f"the job stays queued, as it cannot run now: {error}", 1)
        except KeyboardInterrupt:
            mention_absent_daemon(settings)
            numbers = ", ".join(str(job.id) for job in jobs)
            stop(
                f"interrupted. What is left of job {numbers} stays queued; see `onnxd cancel`.", 130
            )
