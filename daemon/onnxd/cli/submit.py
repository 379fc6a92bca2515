"""`onnxd submit`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from onnxd.cli.common import (
    ConfigFile,
    configured,
    mention_absent_daemon,
    require_owner,
    say,
    stop,
    writing,
)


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
    from onnxd.inbox import locate
    from onnxd.jobs import submission

    if name is not None and (not name.isprintable() or name[:1] in "." or "/" in name):
        stop(f'"{name}" cannot name a folder in the outbox.')
    with configured(config) as settings:
        require_owner(settings, f" Or copy it into {settings.paths.inbox}.")
        # Its folder is resolved but not itself, since a link's own name is the model's.
        given = Path(os.path.normpath(path.absolute()))
        listing, groups = locate.find(settings, given.parent.resolve() / given.name)
        if name and len({group.drop.model for group in groups}) > 1:
            stop(f"{path} holds several models, so --name cannot name them; submit one.")
        groups = [locate.named(group, name) if name else group for group in groups]
        with writing(settings, create=True) as queue:
            jobs = [submission.submit(settings, queue, listing, group) for group in groups]
        for job in jobs:
            say(f"Job {job.id} is queued: {job.drop.model}, from {job.drop.source}.", err=wait)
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
