"""What the commands share: options, the configuration, and how each stops."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from onnxd.outbox.phrases import printable

if TYPE_CHECKING:
    from onnxd.config import Config
    from onnxd.store.queue import Queue

SERVICE_CONFIG = Path("/etc/onnxd/config.toml")
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="Default: ./config.toml, else the service's, else none."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
JOB_NAME = typer.Argument(
    metavar="MODEL|JOB", help="A job's number, MODEL/VERSION, or a model for its newest job."
)


def say(message: object, err: bool = False) -> None:
    typer.echo(printable(message), err=err)


def stop(message: object, code: int = 2) -> NoReturn:
    say(f"onnxd: {message}", err=True)
    raise typer.Exit(code)


def _service_config() -> Path | None:
    """The installed service's config.toml, unless this folder has a configuration or state."""
    from onnxd.config import load_config

    if Path("config.toml").exists() or not os.access(SERVICE_CONFIG, os.R_OK):
        return None
    has_separate_state = (
        Path("state").is_dir()
        and Path("state").resolve() != load_config(SERVICE_CONFIG).paths.state
    )
    return None if has_separate_state else SERVICE_CONFIG


@contextmanager
def configured(path: Path | None, or_service: bool = True) -> Iterator[Config]:
    import sqlite3

    from onnxd.config import ConfigError, load_config
    from onnxd.messages import StageError
    from onnxd.store.reading import DatabaseError

    try:
        if path is None and or_service:
            path = _service_config()
        yield load_config(path)
    except (ConfigError, DatabaseError) as error:
        stop(error)
    except StageError as error:
        stop(f"{error.failure.message} {error.failure.hint}", 1)
    except BrokenPipeError:
        raise
    except OSError as error:
        # Unlike a wrong configuration this may be temporary, and systemd restarts on status 1.
        stop(error, 1)
    except Exception as error:
        cause = getattr(error, "orig", error)  # SQLAlchemy wraps SQLite's errors.
        if not isinstance(cause, sqlite3.Error):
            raise
        stop(f"cannot use the database in the state folder: {cause}", 1)


def require_owner(settings: Config, otherwise: str = "", by_database: bool = False) -> None:
    """Stop any other user, even root: the daemon could not change the files that they made."""
    from onnxd.store.reading import FILE

    # In a container, the daemon may run as root in a folder that another user owns. The database's
    # owner is then the one to check.
    place = settings.paths.state / FILE if by_database else settings.paths.state
    if place.exists() and (owner := place.stat().st_uid) != os.geteuid():
        stop(f"run this as the state folder's owner: sudo -u '#{owner}' …{otherwise}")


@contextmanager
def writing(settings: Config, create: bool = False) -> Iterator[Queue]:
    from onnxd.store import database, disk, reading
    from onnxd.store.queue import Queue

    require_owner(settings, by_database=True)
    if create:
        disk.make_folders(settings.paths)
    else:
        reading.open_for_reading(settings.paths.state).close()  # Fails if there is no database.
    engine = database.open_for_writing(settings.paths.state)
    try:
        yield Queue(engine)
    except LookupError as error:
        stop(f"{error}.", 1)
    finally:
        database.close(engine, settings.paths.state)


def find_job(
    settings: Config, name: str, by_number: bool = True, states: tuple[str, ...] = ()
) -> dict[str, Any]:
    import difflib

    from onnxd.store import reading, reports

    with closing(reading.open_for_reading(settings.paths.state)) as db:
        if job := reports.find_job(db, name, by_number, states):
            return job
        nearest = difflib.get_close_matches(name, reports.models(db), n=1)
    hint = f'Did you mean "{nearest[0]}"?' if nearest else "`onnxd status` lists them."
    sought = "job or model" if by_number else "model"
    stop(f'there is no {sought} "{name}". {hint}', 1)


def mention_absent_daemon(settings: Config) -> None:
    from onnxd.service.pidfile import running_daemon

    if not running_daemon(settings.paths.state):
        say("No daemon is running, so the queue waits for `onnxd run`.", err=True)
