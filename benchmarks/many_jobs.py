"""How soon the commands and the views answer with 100,000 jobs on record."""

import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import onnx

from harness import scratch_site, small_model
from onnxd.config import load_config
from onnxd.jobs.notifications import Notifications
from onnxd.store.database import open_for_writing
from onnxd.store.queue import Queue

JOBS, MODELS = 100_000, 1000
QUERIES = [
    "SELECT * FROM best",
    "SELECT * FROM jobs WHERE model = 'm7' ORDER BY id DESC",
    "SELECT state, count(*) FROM jobs GROUP BY state",
    "SELECT * FROM results WHERE model = 'm7'",
    "SELECT status, count(*) FROM results GROUP BY status",
    "SELECT kind, count(*) FROM failures GROUP BY kind",
    "SELECT * FROM files WHERE digest GLOB '7d53b4bd*'",
]


def multiply(db):
    """Copy job 1, which succeeded, and every tenth time job 2, which failed, with their rows."""
    db.execute("CREATE TEMP TABLE copies (number INTEGER PRIMARY KEY, original)")
    numbers = range(3, JOBS + 1)
    copies = ((number, 2 if number % 10 == 0 else 1) for number in numbers)
    db.executemany("INSERT INTO copies VALUES (?, ?)", copies)
    # The SQL for each column in which a copy differs from its original.
    overrides = {
        "id": "NULL",
        "turn": "number",
        "model": f"'m' || (number % {MODELS})",
        "version": "iif(original = 1, number, NULL)",
    }
    for table, key in (
        ("job", "id"),
        ("result", "job_id"),
        ("failure", "job_id"),
        ("stage", "job_id"),
        ("file", "job_id"),
    ):
        columns = [row[1] for row in db.execute(f"PRAGMA table_info({table})")]
        changed = overrides | {key: "number"}
        values = ", ".join(changed.get(column, column) for column in columns)
        originals = f"copies CROSS JOIN {table} ON {key} = original"
        db.execute(f"INSERT INTO {table} SELECT {values} FROM {originals}")
    db.execute(
        "INSERT OR REPLACE INTO latest (model, job_id) "
        "SELECT model, max(id) FROM job WHERE version GROUP BY model"
    )
    db.commit()


def report(label, action):
    began = time.monotonic()
    action()
    seconds = time.monotonic() - began
    print(f"{label:58}{seconds:5.2f} s  target 1: {'met' if seconds <= 1 else 'MISSED'}")


with scratch_site() as site:
    onnx.save(small_model(0), site.inbox / "a.onnx")
    (site.inbox / "b.onnx").write_text("no model")
    site.run_once()
    with closing(sqlite3.connect(site.root / "state/onnxd.db")) as db:
        multiply(db)
        print(f"{JOBS:,} jobs, {db.execute('SELECT count(*) FROM result').fetchone()[0]:,} results")
    for words in (["status"], ["show", "m7"]):
        command = [sys.executable, "-m", "onnxd", *words]
        run = partial(subprocess.run, command, cwd=site.root, check=True, capture_output=True)
        report(f"onnxd {' '.join(words)}", run)
    config = load_config(site.root / "config.toml")
    notifications = Notifications(config, Queue(open_for_writing(config.paths.state)))
    notifications.write_index()
    report("index.html again, as after each job", notifications.write_index)
    assert not notifications.problems
    for query in QUERIES:
        report(query, lambda query=query: site.rows(query))
