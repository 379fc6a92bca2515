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
    """The installed service's, unless this folder is a site of its own."""
    from onnxd.config import load_config

    if Path("config.toml").exists() or not os.access(SERVICE_CONFIG, os.R_OK):
        return None
    is_own_site = (
        Path("state").is_dir()
        and Path("state").resolve() != load_config(SERVICE_CONFIG).paths.state
    )
    return None if is_own_site else SERVICE_CONFIG


@contextmanager
def configured(path: Path | None, or_service: bool = True) -> Iterator[Config]:
    import sqlite3

    from onnxd.config import ConfigError, load_config
    from onnxd.messages import StageError
    from onnxd.store.reading import DatabaseError

    try:
        yield load_config(path or (_service_config() if or_service else None))
    except (ConfigError, DatabaseError) as error:
        stop(error)
    except StageError as error:
        stop(f"{error.failure.message} {error.failure.hint}", 1)
    except BrokenPipeError:
        raise
    except OSError as error:
        stop(error, 1)  # Unlike a wrong configuration, it may pass, so systemd starts us again.
    except Exception as error:
        if not isinstance(cause := getattr(error, "orig", error), sqlite3.Error):
            raise
        stop(f"cannot use the database in the state folder: {cause}", 1)


def require_owner(settings: Config, otherwise: str = "", by_database: bool = False) -> None:
    """Files that another user made in the state, root too, would be beyond the daemon's reach."""
    from onnxd.store.reading import FILE

    # In a container, root may be the daemon's user in a folder that belongs to another.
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
        reading.open_for_reading(settings.paths.state).close()  # It refuses if there is none yet.
    engine = database.open_for_writing(settings.paths.state)
    try:
        yield Queue(engine)
    except LookupError as error:
        stop(f"{error}.", 1)
    finally:
        database.close(engine, settings.paths.state)


def find_job(settings: Config, name: str, by_number: bool = True) -> dict[str, Any]:
    import difflib

    from onnxd.store import reading, reports

    with closing(reading.open_for_reading(settings.paths.state)) as db:
        if job := reports.find_job(db, name, by_number):
            return job
        nearest = difflib.get_close_matches(name, reports.models(db), n=1)
    hint = f'Did you mean "{nearest[0]}"?' if nearest else "`onnxd status` lists them."
    stop(f'there is no {"job or " * by_number}model "{name}". {hint}', 1)


def mention_absent_daemon(settings: Config) -> None:
    from onnxd.service.pidfile import running_daemon

    if not running_daemon(settings.paths.state):
        say("No daemon is running, so the queue waits for `onnxd run`.", err=True)
