"""`onnxd run` and `onnxd worker`."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Annotated

import typer

from onnxd.cli.common import ConfigFile, configured, stop


def run(
    config: ConfigFile = None,
    once: Annotated[
        bool, typer.Option("--once", help="Handle the inbox and exit: 1 if a job failed.")
    ] = False,
    example: Annotated[
        bool, typer.Option("--example", help="Drop an example into an empty inbox.")
    ] = False,
    only: Annotated[list[int] | None, typer.Option(hidden=True)] = None,  # For `submit --wait`.
) -> None:
    """Watch the inbox, and publish each model that arrives."""
    from onnxd.service import daemon, logs, pidfile

    with configured(config) as settings:
        logs.configure_logs()
        if example:
            _drop_example(settings.paths.inbox)
        try:
            raise typer.Exit(0 if daemon.run(settings, once, only or ()) else 1)
        except pidfile.AlreadyRunningError as error:
            stop(error, os.EX_TEMPFAIL if only else 2)


def worker(
    config: ConfigFile = None,
    host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="HOST or HOST:PORT, where the scheduler reaches it."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="Default: this machine's name.")] = None,
) -> None:
    """Join this machine to a fleet."""
    import platform

    from onnxd.service import fleet_worker, logs, pidfile

    with configured(config) as settings:
        logs.configure_logs()
        try:
            fleet_worker.run(settings, name or platform.node(), host)
        except pidfile.AlreadyRunningError as error:
            stop(f"{error} Give a second worker another --name.")


def _drop_example(inbox: Path) -> None:
    inbox.mkdir(parents=True, exist_ok=True)
    if all(entry.name.startswith(".") for entry in inbox.iterdir()):
        subprocess.run([sys.executable, "-P", "-m", "onnxd.worker.example", inbox], check=True)
