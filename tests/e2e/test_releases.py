"""What each release has stored still opens, and what it has offered is still there."""

import csv
import json
import sqlite3
import tarfile
import tomllib
from contextlib import closing

import pytest

import onnxd
from models import perceptron, run
from onnxd.messages import Build, Bundle, wire
from releases.record import HERE, RECORDED_AT, interface
from sites import Site, assert_close, normal

RELEASES = sorted(path.stem for path in HERE.glob("*.txt"))
VIEWS = ("jobs", "results", "best", "failures", "changes", "files")
X = normal(3, 32)


def unpack(release, root):
    site = Site(root)
    with tarfile.open(HERE / f"{release}.tar.xz") as archive:
        archive.extractall(root, filter="data")
    return site.moved_from(RECORDED_AT)


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path):
    return unpack(request.param, tmp_path)


@pytest.fixture(scope="module", params=RELEASES)
def upgraded(request, tmp_path_factory):
    site = unpack(request.param, tmp_path_factory.mktemp("release"))
    site.release = request.param
    site.before = {view: site.rows(f"SELECT * FROM {view}") for view in VIEWS}
    site.outcome = site.run_once()
    return site


def assert_is_version(model, number):
    assert_close(model.run({"features": X})["logits"], number * run(perceptron(), features=X)[0])


def test_the_queued_job_finishes_and_is_compared_with_the_old_version(upgraded):
    assert upgraded.outcome.returncode == 0, upgraded.outcome.stderr
    assert upgraded.jobs() == [("broken", "failed"), *[("net", "succeeded")] * 3]
    assert_is_version(upgraded.load("net", "cpu"), 3)
    (change,) = upgraded.rows("SELECT * FROM changes WHERE version = 3")
    assert (change["previous_version"], change["agreement"]) == (2, 1) and change["speed"]


@pytest.mark.parametrize("view", ["jobs", "results", "failures", "changes", "files"])
def test_every_stored_row_is_kept(upgraded, view):
    # The queued job has run since, and has taken `latest`.
    old = [row for row in upgraded.before[view] if row.get("state") != "queued"]
    columns = [name for name in old[0] if name != "is_latest"]
    now = upgraded.rows(f"SELECT {', '.join(columns)} FROM {view}")
    assert now[: len(old)] == [{name: row[name] for name in columns} for row in old]


def test_every_released_name_remains(upgraded):
    released = set((HERE / f"{upgraded.release}.txt").read_text().splitlines())
    breaks = tomllib.loads((HERE / "breaks.toml").read_text())["break"]
    offered = set(interface(upgraded))
    assert len(released) > 500
    assert released - offered == released & {entry["was"] for entry in breaks}
    assert {entry["now"] for entry in breaks if "now" in entry} <= offered


def test_it_is_read_before_any_daemon_has_opened_it(stored):
    database = (stored.state / "onnxd.db").read_bytes()
    status = json.loads(stored.command("status", "--json").stdout)
    assert [job["state"] for job in status["jobs"]] == [state for _, state in stored.jobs()]
    assert "100.0% agree" in stored.command("show", "net/2").stdout
    assert "is not a model" in stored.command("show", "broken").stdout
    assert (stored.state / "onnxd.db").read_bytes() == database


def test_old_versions_load_and_roll_back(stored):
    for provider in (None, "cpu", "portable"):
        assert_is_version(onnxd.load(stored.version("net"), provider), 2)
    assert "latest is now version 1" in stored.command("rollback", "net").stdout
    assert_is_version(onnxd.load(stored.version("net")), 1)
    assert_is_version(stored.load("net", "cpu", format="ort"), 1)
    assert stored.rows("SELECT version FROM best") == [{"version": 1}]


def test_old_versions_compare(stored):
    outcome = stored.command("compare", "net/1", "net/2", "--output-csv", "out.csv")
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    with (stored.root / "out.csv").open(newline="") as file:
        rows = [(r["version"], r["accuracy"], float(r["error"])) for r in csv.DictReader(file)]
    # The second version's outputs are twice the first's.
    assert rows == [(n, "1.0", pytest.approx(int(n) - 1, abs=1e-4)) for n in "1122"]


def test_a_deleted_recipe_is_still_shown_and_cannot_be_reproduced(stored):
    plan = {"name": "int4-blocks", "steps": [{"recipe": "int4-blocks", "settings": {}}]}
    with closing(sqlite3.connect(stored.state / "onnxd.db")) as database, database:
        update = "UPDATE result SET variant = ?, recipe = ? WHERE status = 'published'"
        database.execute(update, ("int4-blocks", json.dumps(plan)))
    path = stored.version("net") / "manifest.json"
    manifest = json.loads(path.read_text())
    for artifact in manifest["artifacts"].values():
        artifact |= {"variant": "int4-blocks", "recipe": plan}
    path.write_text(json.dumps(manifest))
    assert "int4-blocks" in stored.command("show", "net/2").stdout
    assert_is_version(stored.load("net", "cpu"), 2)

    request = stored.state / "jobs/1/logs/02-build.json"
    wire.write(request, Build(Bundle("portable"), "out", "int4-blocks", {}))
    again = stored.command("reproduce", request)
    assert again.returncode == 1 and 'has no recipe "int4-blocks"' in again.stdout


def test_the_failed_job_can_be_reproduced_and_retried(stored):
    again = stored.command("reproduce", "state/jobs/1/logs/01-export.json")
    assert again.returncode == 1 and "is not a model" in again.stdout
    assert stored.command("retry", "broken").returncode == 0
    assert stored.jobs()[0] == ("broken", "queued")


def test_old_results_have_their_metrics_and_any_task(upgraded):
    query = "SELECT version, value, samples FROM metrics WHERE metric = 'agreement' ORDER BY 1"
    assert [tuple(row.values()) for row in upgraded.rows(query)] == [(n, 1, 32) for n in (1, 2, 3)]
    tasks = [row["task"] for row in upgraded.rows("SELECT task FROM jobs ORDER BY id")]
    old = None if upgraded.release == "0.1.0" else "classify"
    assert tasks == [None, old, old, "classify"]
