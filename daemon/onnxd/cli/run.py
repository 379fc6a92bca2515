"""`onnxd run`, `onnxd reload` and `onnxd worker`."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from onnxd.cli.common import ConfigFile, configured, require_owner, stop

_RELOAD_TIMEOUT_SECONDS = 60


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

    with configured(config, or_service=False) as settings:
        require_owner(settings, by_database=True)
        logs.configure_logs()
        if example:
            _drop_example(settings.paths.inbox)
        try:
            raise typer.Exit(0 if daemon.run(settings, once, only or ()) else 1)
        except pidfile.AlreadyRunningError as error:
            stop(error, os.EX_TEMPFAIL if only else 2)


def reload(config: ConfigFile = None) -> None:
    """Have the daemon read its configuration again: 1 or 2 if it refuses."""
    from onnxd.service.pidfile import running_daemon

    with configured(config) as settings:
        state = settings.paths.state
        if not (daemon := running_daemon(state)):
            stop(f"no daemon is running on {state}. A change to [paths] needs a restart.", 1)
        os.kill(daemon["pid"], signal.SIGHUP)
        reloads_before = daemon.get("reloads")
        deadline = time.monotonic() + _RELOAD_TIMEOUT_SECONDS
        while daemon.get("reloads") == reloads_before:
            if time.monotonic() > deadline:
                stop("the daemon is busy, and has yet to answer. Its log will tell.", 1)
            time.sleep(0.05)
            daemon = running_daemon(state) or daemon
    if daemon["refusal"]:
        stop(f"the old settings stay: {daemon['refusal']}.", 1)
    typer.echo("The new settings hold from the next job.")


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
