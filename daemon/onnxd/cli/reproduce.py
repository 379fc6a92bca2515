"""`onnxd reproduce`: one request again, through the executor that the daemon uses."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import get_args

import typer

from onnxd.config import Config
from onnxd.executors import Invocation
from onnxd.executors.local import LocalExecutor
from onnxd.messages import OUTCOMES, Request, StageError, wire
from onnxd.outbox.phrases import printable
from onnxd.store import reading, reports


def run_again(config: Config, path: Path, provider: str | None) -> bool:
    request: Request = wire.read(path, *get_args(Request))
    folder = path.resolve().parents[1]
    job = reports.find_job(reading.open_for_reading(config.paths.state), folder.name)
    if not job or job["state"] != "failed" or folder != config.paths.job(job["id"]):
        raise ValueError(f"{path} is not in the logs of a failed job")
    executor = LocalExecutor(config)
    with tempfile.TemporaryDirectory() as scratch:
        log = Path(scratch, path.name).with_suffix(".log")
        log.touch()
        invocation = Invocation(folder, log, config.limits.train_seconds, provider)
        failure = None
        try:
            executor.run(request, OUTCOMES[type(request)], invocation)
        except StageError as error:
            failure = error.failure
        finally:
            executor.close()
        output = f"{log.read_text(errors='replace')}{failure.message if failure else 'It worked.'}"
    typer.echo(printable(output, keep="\n\t"))
    return failure is None
