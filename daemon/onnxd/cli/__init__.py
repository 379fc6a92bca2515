"""The commands. Each imports what it needs when it runs, so that --help is quick."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from onnxd.config import Config

app = typer.Typer(
    help="Drop a model into a folder; get back the fastest artifact that gives the same answers.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="Default: ./config.toml, else built-in defaults."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _stop(message: object, code: int = 2) -> NoReturn:
    typer.echo(f"onnxd: {message}", err=True)
    raise typer.Exit(code)


@contextmanager
def _configured(path: Path | None) -> Iterator[Config]:
    from sqlalchemy.exc import DBAPIError

    from onnxd.config import ConfigError, load_config
    from onnxd.store.database import DatabaseError

    try:
        yield load_config(path)
    except (ConfigError, DatabaseError) as error:
        _stop(error)
    except DBAPIError as error:
        _stop(f"cannot use the database in the state folder: {error.orig}")
    except BrokenPipeError:
        raise
    except OSError as error:
        _stop(error)


@app.command()
def run(
    config: ConfigFile = None,
    once: Annotated[
        bool, typer.Option("--once", help="Handle the inbox and exit: 1 if a job failed.")
    ] = False,
    example: Annotated[
        bool, typer.Option("--example", help="Drop an example into an empty inbox.")
    ] = False,
) -> None:
    """Watch the inbox, and publish each model that arrives."""
    from onnxd import service
    from onnxd.cli.setup import drop_example

    with _configured(config) as settings:
        service.configure_logs()
        if example:
            drop_example(settings.paths.inbox)
        try:
            raise typer.Exit(0 if service.run(settings, once) else 1)
        except service.AlreadyRunningError as error:
            _stop(error)


@app.command()
def status(
    config: ConfigFile = None,
    as_json: AsJson = False,
    limit: Annotated[int, typer.Option(min=1, help="How many recent jobs to list.")] = 20,
) -> None:
    """List the queue and the recent jobs."""
    from onnxd.cli import display
    from onnxd.store import database, reports

    with _configured(config) as settings:
        started = (settings.paths.state / database.FILE).exists()
        report = (
            reports.status(database.open_for_reading(settings.paths.state), limit)
            if started
            else reports.NO_JOBS
        )
        if as_json:
            typer.echo(json.dumps(report, indent=2))
        else:
            display.print_status(report, settings.paths.inbox)


@app.command()
def show(
    name: Annotated[
        str,
        typer.Argument(
            metavar="MODEL|JOB", help="A job's number, or a model's name for its newest job."
        ),
    ],
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show one job's stages, candidates and reasons."""
    import difflib

    from onnxd.cli import display
    from onnxd.store import database, reports

    with _configured(config) as settings:
        engine = database.open_for_reading(settings.paths.state)
        if (job := reports.find_job(engine, name)) is None:
            nearest = difflib.get_close_matches(name, reports.models(engine), n=1)
            hint = f'Did you mean "{nearest[0]}"?' if nearest else "`onnxd status` lists them."
            _stop(f'there is no job or model "{name}". {hint}', 1)
        report = reports.details(engine, job)
        if as_json:
            typer.echo(json.dumps(report, indent=2))
        else:
            display.print_job(report)


@app.command()
def retry(
    name: Annotated[str, typer.Argument(metavar="MODEL|JOB", help="A failed job, or its model.")],
    config: ConfigFile = None,
) -> None:
    """Queue a failed job again, on the same files."""
    from onnxd.store import database, reports
    from onnxd.store.queue import Queue

    with _configured(config) as settings:
        job = reports.find_job(database.open_for_reading(settings.paths.state), name)
        if job is None:
            _stop(f'there is no job or model "{name}".', 1)
        try:
            Queue(database.open_for_writing(settings.paths.state)).retry(job["id"])
        except LookupError:
            _stop(f"job {job['id']} has not failed; its state is {job['state']}.", 1)
        typer.echo(f"Job {job['id']} is queued again.")


@app.command()
def doctor(config: ConfigFile = None) -> None:
    """Check which providers really work here, and say how to mend the rest."""
    from onnxd.cli.doctor import examine

    with _configured(config) as settings:
        raise typer.Exit(0 if examine(settings) else 1)


@app.command()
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
        _stop(error)
    with _configured(path) as settings:
        for _, place in settings.paths:
            place.mkdir(parents=True, exist_ok=True)
    typer.echo(f"{'Wrote' if written else 'Kept the existing'} {path}.")
    typer.echo(f"Start `onnxd run --config {path}`, and drop models into {settings.paths.inbox}.")
