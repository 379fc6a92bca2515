"""An inbox, an outbox and a database, driven through the real command."""

import hashlib
import json
import os
import runpy
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import time
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pytest

from onnxd.messages import public

ROOT = Path(__file__).parent.parent


class Site:
    def __init__(self, root):
        self.root = root
        self.inbox, self.outbox, self.state = root / "inbox", root / "outbox", root / "state"
        self.inbox.mkdir(parents=True)
        self.configure()

    def configure(
        self, code="sandbox", effort="quick", settle=0.2, grace=30, inbox="", security="", more=""
    ):
        if "[providers." not in more:
            more += "\n[providers.cpu]"
        (self.root / "config.toml").write_text(
            f"[inbox]\nsettle_seconds = {settle}\ngrace_seconds = {grace}\n{inbox}\n"
            f'[security]\ncode = "{code}"\n{security}\n[model]\neffort = "{effort}"\n'
            f"threads = 1\n{more}"  # Idle threads spin, and would slow the tests beside this one.
        )

    def _arguments(self, *words):
        return [sys.executable, "-m", "onnxd", *words, "--config", str(self.root / "config.toml")]

    def command(self, *words):
        how = {"cwd": self.root, "capture_output": True, "text": True, "timeout": 800}
        return subprocess.run(self._arguments(*words), **how)

    def start(self, *words, **pipes):
        return subprocess.Popen(self._arguments(*words), cwd=self.root, text=True, **pipes)

    def moved_from(self, old):
        """The database holds full paths."""
        with closing(sqlite3.connect(self.state / "onnxd.db")) as db, db:
            for table, column in (("job", "path"), ("failure", "log")):
                moved = f"UPDATE {table} SET {column} = replace({column}, ?, ?)"
                db.execute(moved, [str(old), str(self.root)])
        return self

    def copy(self, root):
        """For a test that changes a site which others share."""
        copy = Site(root)
        shutil.copytree(self.root, root, symlinks=True, dirs_exist_ok=True)
        return copy.moved_from(self.root)

    def gate(self, **settings):
        (self.root / "gate").mkdir()
        self.configure(security='readable = ["gate"]', **settings)
        return Gate(self)

    def require(self, provider):
        """Skip the test unless the configured provider works."""
        if (doctor := self.command("doctor")).returncode:
            pytest.skip(f"{provider} does not work here: {doctor.stdout.splitlines()[0][:120]}")

    def run_once(self):
        return self.command("run", "--once")

    @contextmanager
    def daemon(self, wrapper=()):
        with (self.root / "log").open("w") as log:
            process = subprocess.Popen([*wrapper, *self._arguments("run")], stderr=log)
        try:
            wait_for(lambda: self.logged("watching"))
            yield process
        finally:
            process.terminate()
            process.wait(30)

    def logged(self, event):
        lines = (self.root / "log").read_text().split("\n")[:-1]
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def rows(self, sql, *parameters):
        with closing(sqlite3.connect(f"file:{self.state}/onnxd.db?mode=ro", uri=True)) as db:
            db.row_factory = sqlite3.Row
            return [dict(row) for row in db.execute(sql, parameters)]

    def jobs(self):
        return [(row["model"], row["state"]) for row in self.rows("SELECT * FROM jobs ORDER BY id")]

    def wait_until_done(self, count):
        wait_for(lambda: sum(state in ("succeeded", "failed") for _, state in self.jobs()) >= count)

    def results(self, model):
        rows = self.rows("SELECT * FROM results WHERE model = ? AND is_opt", model)
        return {row["variant"]: row for row in rows if row["variant"]}

    def version(self, model):
        problems = self.rows("SELECT message FROM failures WHERE model = ?", model)
        assert (self.outbox / model / "latest").exists(), problems
        return self.outbox / model / "latest"

    def manifest(self, model):
        return json.loads((self.version(model) / "manifest.json").read_text())

    def served(self, model):
        """The source of the version that `latest` names, inside the model's folder."""
        return self.manifest(model)["source"]["path"].partition("/")[2]

    def put(self, name, content):
        """Write a model, arrays, text or bytes into the inbox."""
        (path := self.inbox / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, dict):
            np.savez(path, **content)
        elif isinstance(content, str):
            path.write_text(content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.SerializeToString())
        return path

    def events(self):
        """What a hook of `cat >> events` has heard."""
        return [json.loads(line) for line in (self.root / "events").read_text().splitlines()]

    def notes(self, model):
        return " ".join(self.manifest(model)["notes"])

    def load(self, model, *arguments, **keywords):
        return runpy.run_path(str(self.version(model) / "run.py"))["load"](*arguments, **keywords)

    def answer(self, model, **inputs):
        return self.load(model, "cpu").run(inputs)

    def failure(self, model):
        """The cause and the next step, once the row and the note are seen to agree."""
        (row,) = self.rows("SELECT * FROM failures WHERE model = ?", model)
        note = (self.outbox / model / f"failed-{row['job_id']}.txt").read_text()
        assert public(row["message"]) in note and row["hint"] and public(row["hint"]) in note
        assert "Traceback" not in note and row["kind"] != "unexpected"
        assert not (self.outbox / model / "latest").exists()
        return f"{row['message']} {row['hint']}"


class Gate:
    """Holds a job in its first stage for as long as a test needs, however fast the machine is."""

    def __init__(self, site):
        self.site, self.folder = site, site.root / "gate"

    def drop(self, name, model):
        (draft := self.site.root / name).mkdir()
        (draft / "net.bin").write_bytes(model.SerializeToString())
        waits = f"""
            import hashlib, pathlib, shutil, time
            digest = hashlib.sha256(pathlib.Path("net.bin").read_bytes()).hexdigest()
            while not pathlib.Path({str(self.folder)!r}, digest).exists():
                time.sleep(0.02)
            return shutil.copy("net.bin", output_dir)
        """
        (draft / "train.py").write_text(script(waits))
        draft.rename(self.site.inbox / name)

    def open(self, model):
        (self.folder / hashlib.sha256(model.SerializeToString()).hexdigest()).touch()


def script(body):
    """A training script with this body."""
    indented = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    return f"def train_and_export(output_dir, temp_models_dir):\n{indented}\n"


def wait_for(condition, seconds=400):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.05)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_close(actual, expected, tolerance=1e-4):
    expected = np.asarray(expected)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def run_python(code, *options):
    """The lines that it prints, in a process that writes bytecode as Python usually does."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    command = [sys.executable, *options, "-c", textwrap.dedent(code)]
    return subprocess.check_output(command, text=True, env=environment).splitlines()


def assert_settings_round_trip(site):
    tasks = {
        path.parent.name: site.manifest(path.parent.name)["task"]
        for path in site.outbox.glob("*/latest")
    }
    stored = {name: task["serving"] for name, task in tasks.items() if task["serving"]}
    assert stored and {name: site.load(name).settings.to_dict() for name in stored} == stored
