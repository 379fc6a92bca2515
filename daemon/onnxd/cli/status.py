"""`onnxd status`: the queue, and the models that need a look."""

from __future__ import annotations

import contextlib
import json
import shlex
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Group, RenderableType
from rich.text import Text

from onnxd.cli.common import AsJson, ConfigFile, configured
from onnxd.cli.output import GLUE, console, grid
from onnxd.outbox import phrases
from onnxd.store import reading, reports
from onnxd.store.reports import Row

if TYPE_CHECKING:
    from onnxd.config import Config


_MAX_LISTED = 10


def status(
    config: ConfigFile = None,
    as_json: AsJson = False,
    limit: Annotated[int, typer.Option(min=1, help="How many recent jobs to list.")] = 20,
    watch: Annotated[bool, typer.Option("--watch", help="Keep it up to date.")] = False,
) -> None:
    """List the queue, the recent jobs, regressions and what is stale."""

    with configured(config) as settings:
        view = _Status(settings, limit)
        if watch:
            view.watch(as_json)
        else:
            view.print(as_json)


class _Status:
    def __init__(self, config: Config, limit: int) -> None:
        self._config, self._limit = config, limit

    def read(self) -> Row:
        from onnxd.service.pidfile import running_daemon
        from onnxd.versions import staleness

        state, report, latest = self._config.paths.state, reports.NO_JOBS, []
        if (state / reading.FILE).exists():
            with contextlib.closing(reading.open_for_reading(state)) as db:
                report, latest = reports.status(db, self._limit), reports.latest(db)
        stale = staleness.stale(latest, staleness.offered_now(self._config)) if latest else []
        return report | {"stale": stale, "daemon": running_daemon(state)}

    def print(self, as_json: bool) -> None:
        if as_json:
            print(json.dumps(self.read(), indent=2))
        else:
            console().print(Group(*_parts(self.read(), self._config.paths.inbox)))

    def watch(self, as_json: bool) -> None:
        """Redraw in place on a terminal. Otherwise, or for JSON, print again on each change."""
        from rich.live import Live

        out, shown = console(), None
        in_place = out.is_terminal and not as_json
        if in_place:  # A terminal cuts off the bottom, where the newest jobs are.
            self._limit = min(self._limit, max((out.height - 8) // 2, 3))
        live = Live(console=out, auto_refresh=False)
        with contextlib.suppress(KeyboardInterrupt), live if in_place else contextlib.nullcontext():
            while True:
                if (report := self.read()) != shown:
                    shown, page = report, Group(*_parts(report, self._config.paths.inbox))
                    if in_place:
                        live.update(page, refresh=True)
                    elif as_json:
                        print(json.dumps(report), flush=True)
                    else:
                        out.print(page, "")
                time.sleep(1)


def _line(text: str, style: str = "") -> Text:
    return Text(phrases.printable(text), style)


def _winner(row: Row) -> str:
    figures = [phrases.duration(row["p50_ms"]).replace(" ", GLUE), phrases.speed(row)]
    if accuracy := phrases.accuracy(row):
        figures.append(f"accuracy {accuracy}".replace(" ", GLUE))
    return f"{row['provider']}: {', '.join(figures)}"


def _checkpoint(job: Row) -> str:
    """Which of a run's checkpoints a job built, since versions are numbered as they are built."""
    name = job["source"].rpartition("/")[2]
    is_numbered = any(character.isdecimal() for character in name.removeprefix(job["model"]))
    return f" ({name})" if is_numbered and not job["source"].startswith("hf://") else ""


def _cells(job: Row) -> tuple[str, ...]:
    results = [_winner(row) for row in job["published"]]
    if job["regression"]:
        results.append("REGRESSION")
    outcome = "; ".join(results) or job["failure"] or job["stage"] or ""
    version = f"{job['version'] or ''}{'*' if job['is_latest'] else ' '}"
    return str(job["id"]), job["model"] + _checkpoint(job), version, job["state"], outcome


def _regression(job: Row) -> str:
    model, version = shlex.quote(job["model"]), job["version"]
    if job["is_latest"]:
        advice = f"It is latest; `onnxd rollback {model}` goes back."
    else:
        advice = f"It is held back; `onnxd rollback {model} {version}` serves it anyway."
    name = f"{job['model']}, version {version}{_checkpoint(job)}"
    return f"Regression: {name}: {job['regression']}. {advice}"


def _parts(report: Row, inbox: Path) -> Iterator[RenderableType]:
    daemon = report["daemon"]
    if daemon and daemon["paused"]:
        yield _line(f"Paused: {daemon['paused']}. It resumes by itself.", "bold")
    elif not daemon and (report["counts"]["queued"] or report["counts"]["running"]):
        yield _line("No daemon is running, so the queue waits for `onnxd run`.", "bold")
    if not report["jobs"]:
        yield _line(f"No jobs yet. Start `onnxd run`, and drop a model into {inbox}")
        return
    rows = map(_cells, report["jobs"])
    yield grid(rows, ("job", "model", "version", "state", "result"), right=(0, 2))
    counts = ", ".join(f"{count} {state}" for state, count in report["counts"].items() if count)
    if any(job["is_latest"] for job in report["jobs"]):
        counts += "; * is latest"
    yield _line(counts)
    for job in report["regressions"][:_MAX_LISTED]:
        yield _line(_regression(job), "red")
    for job in report["stale"][:_MAX_LISTED]:
        yield _line(f"Stale: {job['model']}, version {job['version']}: {job['reason']}.", "yellow")
    if left := sum(len(report[key][_MAX_LISTED:]) for key in ("regressions", "stale")):
        yield _line(f"And {left} more, which --json lists.")
    if report["stale"]:
        yield _line("`onnxd retry --stale` builds what is stale again.")
