"""The commands. Each imports what it needs when it runs, so that --help is quick."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from onnxd.config import Config
    from onnxd.store.queue import Queue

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
JobName = Annotated[
    str, typer.Argument(metavar="MODEL|JOB", help="A job's number, or a model for its newest job.")
]


def _stop(message: object, code: int = 2) -> NoReturn:
    typer.echo(f"onnxd: {message}", err=True)
    raise typer.Exit(code)


@contextmanager
def _configured(path: Path | None) -> Iterator[Config]:
    import sqlite3

    from onnxd.config import ConfigError, load_config
    from onnxd.store.reading import DatabaseError

    try:
        yield load_config(path)
    except (ConfigError, DatabaseError) as error:
        _stop(error)
    except BrokenPipeError:
        raise
    except OSError as error:
        _stop(error, 1)  # Unlike a wrong configuration, it may pass, so systemd starts us again.
    except Exception as error:
        if not isinstance(cause := getattr(error, "orig", error), sqlite3.Error):
            raise
        _stop(f"cannot use the database in the state folder: {cause}", 1)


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
    from onnxd.cli.setup import drop_example
    from onnxd.service import daemon, logs, presence

    with _configured(config) as settings:
        logs.configure_logs()
        if example:
            drop_example(settings.paths.inbox)
        try:
            raise typer.Exit(0 if daemon.run(settings, once) else 1)
        except presence.AlreadyRunningError as error:
            _stop(error)


@app.command()
def status(
    config: ConfigFile = None,
    as_json: AsJson = False,
    limit: Annotated[int, typer.Option(min=1, help="How many recent jobs to list.")] = 20,
) -> None:
    """List the queue and the recent jobs."""
    from onnxd.cli import display
    from onnxd.service.presence import running_daemon
    from onnxd.store import reading, reports

    with _configured(config) as settings:
        started = (settings.paths.state / reading.FILE).exists()
        report = (
            reports.status(reading.open_for_reading(settings.paths.state), limit)
            if started
            else reports.NO_JOBS
        ) | {"daemon": running_daemon(settings.paths.state)}
        if as_json:
            typer.echo(json.dumps(report, indent=2))
        else:
            display.print_status(report, settings.paths.inbox)


@app.command()
def show(
    name: JobName,
    config: ConfigFile = None,
    as_json: AsJson = False,
) -> None:
    """Show one job's stages, candidates and reasons."""
    import difflib

    from onnxd.cli import display
    from onnxd.store import reading, reports

    with _configured(config) as settings:
        db = reading.open_for_reading(settings.paths.state)
        if (job := reports.find_job(db, name)) is None:
            nearest = difflib.get_close_matches(name, reports.models(db), n=1)
            hint = f'Did you mean "{nearest[0]}"?' if nearest else "`onnxd status` lists them."
            _stop(f'there is no job or model "{name}". {hint}', 1)
        report = reports.details(db, job)
        if as_json:
            typer.echo(json.dumps(report, indent=2))
        else:
            display.print_job(report)


@contextmanager
def _writing(settings: Config) -> Iterator[Queue]:
    from onnxd.store import database, reading
    from onnxd.store.queue import Queue

    reading.open_for_reading(settings.paths.state).close()  # It refuses if there is none yet.
    engine = database.open_for_writing(settings.paths.state)
    try:
        yield Queue(engine)
    except LookupError as error:
        _stop(f"{error}.", 1)
    finally:
        database.close(engine, settings.paths.state)


def _job_number(settings: Config, name: str) -> int:
    from onnxd.store import reading, reports

    with closing(reading.open_for_reading(settings.paths.state)) as db:
        job = reports.find_job(db, name)
    if job is None:
        raise LookupError(f'there is no job or model "{name}"')
    return int(job["id"])


@app.command()
def retry(name: JobName, config: ConfigFile = None) -> None:
    """Queue a failed or cancelled job again, on the same files."""
    with _configured(config) as settings, _writing(settings) as queue:
        queue.retry(number := _job_number(settings, name))
    typer.echo(f"Job {number} is queued again.")


@app.command()
def cancel(name: JobName, config: ConfigFile = None) -> None:
    """End a queued or running job. Nothing of it is published."""
    with _configured(config) as settings, _writing(settings) as queue:
        queue.cancel(number := _job_number(settings, name))
    typer.echo(f"Job {number} is cancelled.")


@app.command()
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
    from onnxd.pipeline import retention

    with _configured(config) as settings, _writing(settings) as queue:
        given = {k: v for k, v in (("versions", versions), ("days", days)) if v is not None}
        kept = settings.retention.model_copy(update=given)
        removed = retention.prune(
            settings.model_copy(update={"retention": kept}), queue.engine, dry_run=dry_run
        )
    for path in removed:
        typer.echo(f"{'Would remove' if dry_run else 'Removed'} {path}")
    if not removed:
        typer.echo(
            f"Nothing to remove: {kept.versions or 'all'} versions of each model stay, and "
            f"snapshots and logs for {kept.days:g} days."
        )


@app.command()
def reproduce(
    request: Annotated[Path, typer.Argument(help="A .json file in a job's logs folder.")],
    provider: Annotated[str | None, typer.Option(help="Use this provider's environment.")] = None,
    config: ConfigFile = None,
) -> None:
    """Run one stage of a failed job again, confined as it was, and print its output."""
    from onnxd.cli.reproduce import run_again

    with _configured(config) as settings:
        if provider and provider not in settings.providers:
            _stop(f'there is no provider "{provider}" in the configuration.')
        try:
            raise typer.Exit(0 if run_again(settings, request.absolute(), provider) else 1)
        except ValueError as error:
            _stop(error)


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
