"""The commands that set onnxd up, run it, and find out why it does not."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from onnxd.cli.common import ConfigFile, configured, require_owner, stop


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
    from onnxd.cli.setup import drop_example
    from onnxd.service import daemon, logs, pidfile

    with configured(config) as settings:
        logs.configure_logs()
        if example:
            drop_example(settings.paths.inbox)
        try:
            raise typer.Exit(0 if daemon.run(settings, once, only or ()) else 1)
        except pidfile.AlreadyRunningError as error:
            stop(error)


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


def reproduce(
    request: Annotated[Path, typer.Argument(help="A .json file in a job's logs folder.")],
    provider: Annotated[str | None, typer.Option(help="Use this provider's environment.")] = None,
    config: ConfigFile = None,
) -> None:
    """Run one stage of a failed job again, confined as it was, and print its output."""
    from onnxd.cli.reproduce import run_again

    with configured(config) as settings:
        require_owner(settings)
        if provider and provider not in settings.providers:
            stop(f'there is no provider "{provider}" in the configuration.')
        try:
            raise typer.Exit(0 if run_again(settings, request.absolute(), provider) else 1)
        except ValueError as error:
            stop(error)


def doctor(config: ConfigFile = None) -> None:
    """Check which providers really work here, and say how to mend the rest."""
    from onnxd.cli.doctor import examine

    with configured(config) as settings:
        raise typer.Exit(0 if examine(settings) else 1)


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: DIR/config.toml.")
    ] = None,
) -> None:
    """Write a commented configuration, and make its folders."""
    from onnxd.cli.setup import write_config

    path = config or folder / "config.toml"
    try:
        written = write_config(path, folder)
    except OSError as error:
        stop(error)
    with configured(path) as settings:
        for _, place in settings.paths:
            place.mkdir(parents=True, exist_ok=True)
    typer.echo(f"{'Wrote' if written else 'Kept the existing'} {path}.")
    typer.echo(f"Start `onnxd run --config {path}`, and drop models into {settings.paths.inbox}.")
