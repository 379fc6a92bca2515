"""`onnxd submit --wait`: follow jobs to their end, running them if no daemon does."""

import contextlib
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from sqlite3 import Connection
from typing import IO

from onnxd.catalog.recipes import RECIPES
from onnxd.cli.output import console, spinner
from onnxd.cli.show import failure_grid
from onnxd.config import Config
from onnxd.outbox import phrases
from onnxd.outbox.manifest import read_manifest
from onnxd.service.pidfile import running_daemon
from onnxd.store import reading, reports
from onnxd.store.reports import Row

PUBLISHED, FAILED, HELD = 0, 1, 3
_POLL_SECONDS = 0.3
_QUANTIZED = {name for name, recipe in RECIPES.items() if recipe.loss == "quantized"}


class StalledError(Exception):
    pass


class _Runner:
    """Starts a daemon for these jobs alone whenever there is none."""

    def __init__(self, config: Config, jobs: Sequence[int], log: IO[bytes]) -> None:
        self._state, self._log = config.paths.state, log
        self._command = [sys.executable, "-P", "-m", "onnxd", "run"]
        self._command += [f"--only={job}" for job in jobs]
        self._command += ["--config", str(config.file)] if config.file else []
        self._process: subprocess.Popen[bytes] | None = None

    def ensure(self) -> str | None:
        """Return why the queue is paused, if it is."""
        is_running = self._process and self._process.poll() is None
        if daemon := running_daemon(self._state):
            return f"paused: {daemon['paused']}" if daemon["paused"] else None
        # EX_TEMPFAIL means that another daemon had the lock, and has gone since.
        if self._process and not is_running and self._process.returncode != os.EX_TEMPFAIL:
            self._log.seek(0)
            lines = self._log.read().decode(errors="replace").strip().splitlines()
            raise StalledError(lines[-1] if lines else "it was killed")
        if not is_running:
            console(stderr=True).print("No daemon is running, so this command runs the job.")
            self._process = subprocess.Popen(
                self._command, stdin=subprocess.DEVNULL, stderr=self._log
            )
        return None

    def close(self, finished: bool) -> None:
        if self._process:
            if not finished:
                self._process.terminate()
            self._process.wait()


def wait(config: Config, jobs: Sequence[int]) -> int:
    """Return the exit code."""
    codes = []
    with (
        tempfile.TemporaryFile("a+b") as log,
        contextlib.closing(reading.open_for_reading(config.paths.state)) as db,
    ):
        runner = _Runner(config, jobs, log)
        try:
            for job_id in jobs:
                _follow(db, job_id, runner)
                job = reports.find_job(db, str(job_id))
                assert job
                codes.append(_conclude(reports.details(db, job)))
        finally:
            runner.close(finished=len(codes) == len(jobs))
    return FAILED if FAILED in codes else max(codes)


def _follow(db: Connection, job_id: int, runner: _Runner) -> None:
    out, printed, attempts = console(stderr=True), 0, 0
    with spinner(out) as tell:
        while True:
            job = reports.progress(db, job_id)
            if job["attempts"] != attempts:  # An interrupted attempt's stages are forgotten.
                attempts, printed = job["attempts"], 0
            for stage in job["stages"][printed:]:
                where = " ".join(
                    filter(None, (stage["stage"], stage["provider"], stage["variant"]))
                )
                outcome = f": {stage['outcome']}" if stage["outcome"] else ""
                out.print(f"{stage['seconds']:6.1f} s  {where}{outcome}", soft_wrap=True)
            printed = len(job["stages"])
            if job["ended"]:
                return
            try:
                paused = runner.ensure()
            except StalledError:
                if reports.progress(db, job_id)["ended"]:
                    continue
                raise
            waiting = paused or (job["stage"] and job["is_waiting"])
            tell(paused or job["stage"] or job["state"], waiting)
            time.sleep(_POLL_SECONDS)


def _conclude(job: Row) -> int:
    out = console()
    if job["state"] != "succeeded":
        ending = "failed" if job["state"] == "failed" else "was cancelled"
        out.print(f"Job {job['id']}, {job['model']}, {ending}.", style="bold")
        if causes := [failure for failure in job["failures"] if failure["stage"] != "hook"]:
            out.print(failure_grid(causes[-1]))
            out.print(*phrases.another_try(job["id"], causes[-1]["stage"]))
        return FAILED
    manifest = read_manifest(Path(job["path"]))
    out.print(f"\nPublished {job['model']}, version {job['version']}.", style="bold")
    for row in job["results"]:
        if row["status"] == "published" and row["is_opt"]:
            out.print(phrases.verdict(row))
    for row in job["results"]:
        if row["status"] == "skipped" and row["variant"] in _QUANTIZED:
            out.print(f"Not tried: {row['variant']} ({row['reason']}).")
            break
    for note in job["export"]["notes"]:
        out.print(f"Note: {note}")
    for change in job["changes"]:
        if change["regression"]:
            out.print(f"REGRESSION on {change['provider']}: {change['regression']}.", style="red")
        else:
            out.print(f"On {change['provider']}: {change['summary']}.")
    if manifest.held:
        accept = f"onnxd rollback {shlex.quote(job['model'])} {job['version']}"
        out.print(f"`latest` was not moved to it; `{accept}` serves it anyway.", style="red")
    for failure in job["failures"]:
        if failure["stage"] in ("hook", "triton"):
            out.print(failure_grid(failure))
    out.print(f"Report: {job['path']}/report.html\n", soft_wrap=True)
    out.print(phrases.snippet(job["path"], manifest), soft_wrap=True)
    return HELD if manifest.held else PUBLISHED
