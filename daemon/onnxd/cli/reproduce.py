"""`onnxd reproduce`: one request again, through the executor that the daemon uses."""

import tempfile
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxd.cli.common import ConfigFile, configured, find_job, require_owner, stop
from onnxd.messages import Request, StageError, wire
from onnxd.outbox.phrases import printable


def reproduce(
    request: Annotated[Path, typer.Argument(help="A .json file in a job's logs folder.")],
    provider: Annotated[str | None, typer.Option(help="Use this provider's environment.")] = None,
    config: ConfigFile = None,
) -> None:
    """Run one stage of a failed job again, confined as it was, and print its output."""
    from onnxd.executors import Invocation
    from onnxd.executors.local import LocalExecutor

    with configured(config) as settings, tempfile.TemporaryDirectory() as scratch:
        require_owner(settings)
        if provider and provider not in settings.providers:
            stop(f'there is no provider "{provider}" in the configuration.')
        folder = request.resolve().parents[1]
        job = find_job(settings, folder.name) if folder.name.isdecimal() else None
        if not job or job["state"] != "failed" or folder != settings.paths.job(job["id"]):
            stop(f"{request} is not in the logs of a failed job")
        try:
            stage_request: Request[Any] = wire.read(request, *Request.__subclasses__())
        except ValueError as error:
            stop(f"this onnxd cannot read {request} ({error}); `onnxd retry` runs the job again.")
        log = Path(scratch, request.name).with_suffix(".log")
        log.touch()
        invocation = Invocation(folder, log, settings.limits.train_seconds, provider)
        failure = None
        try:
            with closing(LocalExecutor(settings)) as executor:
                executor.run(stage_request, invocation)
        except StageError as error:
            failure = error.failure.message
        typer.echo(printable(log.read_text(errors="replace") + (failure or "It worked."), "\n\t"))
    raise typer.Exit(1 if failure else 0)
