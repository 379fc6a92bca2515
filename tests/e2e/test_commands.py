"""`submit`, `query`, `status` and the pages, with a drop whose every name is hostile."""

import csv
import io
import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import tomllib
from contextlib import closing

import numpy as np
import onnx
import pytest
from selenium import webdriver

import onnxd
from models import confident_samples, parse, perceptron
from onnxd.config import Config, load_config
from onnxd.outbox import phrases
from onnxd.outbox.manifest import read_manifest
from sites import ROOT, normal, run_python

NAME = "=1+1 <img src=x onerror=alert(1)> [red]#?"
PORT = '</pre><script>document.title = "ran"</script>\x1b[31m\u202e'
MANUAL = (ROOT / "docs/sql.md").read_text()


@pytest.fixture(scope="module")
def done(shared_site):
    site, away = shared_site, shared_site.root / "away"
    away.mkdir()
    (site.inbox / "untouched.onnx").write_text("no model")
    model = perceptron()
    onnx.save(model, away / "net.onnx")
    np.savez(away / "net.npz", **confident_samples(model, 150))
    (away / "net.toml").write_text('effort = "standard"')
    site.first = site.command("submit", "away/net.onnx", "--wait")
    site.jobs_then = site.jobs()

    attention = parse(
        """(float[batch, 4, 4] x) => (float[batch, 4, 4] y) {
        scores = MatMul(x, w)  weights = Softmax(scores)  y = MatMul(weights, x) }""",
        w=normal(4, 4),
    )
    attention.graph.output[0].name = attention.graph.node[-1].output[0] = PORT
    with site.daemon():
        for number in range(2):
            attention.doc_string = str(number)
            onnx.save(attention, away / f"{NAME}.onnx")
            site.hostile = site.command("submit", f"away/{NAME}.onnx", "--wait")
        (away / "bad.onnx").write_text("no model")
        site.failed = site.command("submit", "away/bad.onnx", "--wait", "--name", "<b>bad")
    return site


def test_submit_says_why_it_did_not_quantize_and_how_to_try_again(done, site):
    onnx.save(perceptron(), site.root / "net.onnx")
    unsampled = site.command("submit", "net.onnx", "--wait", "--effort", "standard")
    assert "int8 needs real samples" in " ".join(unsampled.stdout.split())
    assert "submit them again" in " ".join(done.failed.stdout.split())


def test_submit_runs_its_job_without_a_daemon_and_its_snippet_works(done):
    assert done.first.returncode == 0 and done.jobs_then == [("net", "succeeded")]
    assert re.search(r"export: onnx, real.*verify cpu level-basic: \d", done.first.stderr, re.S)
    assert "Published net, version 1" in done.first.stdout and "real samples" in done.first.stdout
    snippet = done.first.stdout[done.first.stdout.index("import runpy") :]
    code = snippet.replace("...", "numpy.ones((3, 32), 'f')") + "print(outputs['logits'].shape)"
    printed = subprocess.check_output(
        [sys.executable, "-B", "-c", f"import numpy\n{code}"], text=True
    )
    assert printed == "(3, 4)\n"


def test_submit_leaves_its_job_to_a_daemon_and_exits_with_its_fate(done):
    assert done.hostile.returncode == 0 and "the speed of version 1" in done.hostile.stdout
    assert done.failed.returncode == 1 and "is not a model" in done.failed.stdout
    assert len(done.logged("started")) == 4
    assert done.command("submit", "config.toml").returncode == 1


def test_the_manual_names_every_view_and_column(done):
    sections = dict(re.findall(r"## (\w+)\n(.*?)(?=\n## |\Z)", MANUAL, re.S))
    sections["best"] += sections["results"]
    views = done.rows("SELECT name FROM sqlite_master WHERE type = 'view'")
    assert len(views) == 7
    for view in views:
        for column in done.rows("SELECT name FROM pragma_table_info(?)", view["name"]):
            assert f"`{column['name']}`" in sections[view["name"]], view


def test_the_manuals_queries_answer_their_questions(done, tmp_path):
    site, manifest = done.copy(tmp_path), done.manifest("net")
    # Chance decides these on a real machine, so the copy is told what to find.
    with closing(sqlite3.connect(site.state / "onnxd.db")) as db:
        db.executescript(
            """UPDATE result SET speedup_low = 1.2, speedup_high = 1.3;
            UPDATE result SET speedup_low = 0.99 WHERE variant = 'level-basic';
            UPDATE result SET status = 'rejected', reason = 'told' WHERE variant = 'int8+recheck';
            UPDATE result SET status = 'published' WHERE variant = 'baseline';
            UPDATE change SET regression = 'told';
            UPDATE metric SET passed = 0 WHERE metric = 'agreement'
              AND result_id IN (SELECT id FROM result WHERE variant = 'int8+recheck')"""
        )

    def ask(site):
        queries = re.findall(r"```sql\n(.*?)```", MANUAL, re.S)
        digest = manifest["files"]["cpu/model.onnx"][:12]
        return [site.rows(sql.replace("7d53b4bd", digest)) for sql in queries]

    fastest, _, synthetic, unfused, slowest, loading, failures, behind, *_ = ask(done)
    _, noise, *_, int8, missed, worse = ask(site)
    winner = manifest["artifacts"]["cpu"]["variant"]
    assert [(row["model"], row["variant"]) for row in fastest] == [("net", winner)]
    assert [(row["model"], row["variant"]) for row in noise] == [("net", "level-basic")]
    assert [row["model"] for row in synthetic] == [row["model"] for row in unfused] == [NAME]
    assert {"MatMul", "Softmax"} <= {row["operator"] for row in slowest}
    assert len(loading) == 2 and all(row["baseline_load_ms"] and row["load_ms"] for row in loading)
    assert [(row["kind"], row["count"]) for row in failures] == [("unknown-format", 2)]
    assert {row["name"]: row["variant"] for row in behind}["cpu/model.onnx"] == winner
    assert behind[0]["source_digest"] == manifest["source"]["digest"]
    assert behind[0]["source"] == str(done.root / "away/net.onnx")
    assert ("int8+recheck", "told") in [(row["variant"], row["reason"]) for row in int8]
    assert [(row["variant"], row["bound"]) for row in missed] == [("int8+recheck", 0.99)]
    assert [(row["model"], row["version"], row["regression"]) for row in worse] == [
        (NAME, 2, "told")
    ]


def test_query_prints_each_form_and_text_stays_text(done):
    sql = "SELECT model, -1.5 AS number, NULL AS nothing_there FROM best ORDER BY model LIMIT 1"
    found = json.loads(done.command("query", sql, "--json").stdout)
    assert found == [{"model": NAME, "number": -1.5, "nothing_there": None}]
    rows = list(csv.reader(io.StringIO(done.command("query", sql, "--csv").stdout)))
    assert rows[1] == [f"'{NAME}", "-1.5", ""]
    assert NAME in done.command("query", sql).stdout


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM job",
        "VACUUM INTO 'copy.db'",
        "ATTACH 'copy.db' AS c",
        "SELECT 1; DROP VIEW best",
    ],
)
def test_query_changes_nothing(done, sql):
    refused = done.command("query", sql)
    assert refused.returncode == 2 and "Traceback" not in refused.stderr
    assert len(done.rows("SELECT * FROM best")) == 2 and not (done.root / "copy.db").exists()


def test_a_pipe_gets_80_columns_of_plain_text(done, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    for words in (["status"], ["show", NAME], ["query", "SELECT * FROM best"]):
        lines = done.command(*words).stdout.splitlines()
        assert "[red]" in "".join(lines) and all(len(x) <= 80 and x.isprintable() for x in lines)


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "onnxd", "compare", "--help"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
    modules = {line.rpartition("|")[2].strip() for line in lines}
    assert "typer" in modules and not modules & {"onnxd.config", "sqlalchemy", "numpy", "jinja2"}


def test_watch_prints_each_change(done, tmp_path):
    done = done.copy(tmp_path)
    with done.start("status", "--watch", "--json", stdout=subprocess.PIPE) as watch:
        assert json.loads(watch.stdout.readline())["counts"]["queued"] == 0
        assert "No daemon" in done.command("submit", "away/bad.onnx").stderr
        assert json.loads(watch.stdout.readline())["counts"]["queued"] == 1
        watch.send_signal(signal.SIGTERM)


def test_the_pages_in_a_browser(done, tmp_path, monkeypatch):
    if not (driver := shutil.which("chromedriver")):
        pytest.skip("Chromium's driver is not installed")
    monkeypatch.setenv("SE_OFFLINE", "true")
    options = webdriver.ChromeOptions()
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync" + " no-sandbox" * (os.geteuid() == 0)
    for flag in (*flags.split(), f"user-data-dir={tmp_path}"):
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:

        def read(selector):
            return [found.text for found in browser.find_elements("css selector", selector)]

        def check(charts):
            assert not read("script, img, b, link")
            for width in (1200, 360):
                size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
                browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
                assert (
                    browser.execute_script("return document.documentElement.scrollWidth") <= width
                )
                drawn = [svg.size["width"] for svg in browser.find_elements("css selector", "svg")]
                assert len(drawn) == charts and min(drawn) > 300

        for name in (NAME, "net"):
            browser.get((done.outbox / "index.html").as_uri())
            check(charts=1)
            assert "is not a model" in read("table")[1]
            browser.find_element("link text", name).click()
            check(charts=5)
            assert read("h1")[0].startswith(name) and read(".verdict")[0].startswith("On cpu, ")
        assert "0 ms" not in read("svg text.value")
        assert {"disabled", "basic", "extended", "all"} <= set(read("svg text"))
        assert len(read("svg .gate path")) == len(read("svg .noise path")) == 1
        for folded in browser.find_elements("css selector", "details:not([open]) > summary"):
            folded.click()
        table = " ".join(read("table"))
        assert all(row["reason"] in table for row in done.results("net").values())


def test_a_wrong_file_stops_the_start(site):
    site.configure(more="efort = 1")
    outcome = site.run_once()
    assert outcome.returncode == 2 and not site.state.exists()
    assert "model.efort" in outcome.stderr and "Traceback" not in outcome.stderr


def test_init_writes_the_defaults_and_keeps_an_existing_file(tmp_path):
    command = [sys.executable, "-m", "onnxd", "init", tmp_path / "new"]
    subprocess.run(command, check=True)
    path = tmp_path / "new/config.toml"
    assert path.read_text() == (ROOT / "config.toml").read_text()
    config = load_config(path)
    assert config.paths.inbox == tmp_path / "new/inbox" and config.paths.inbox.is_dir()
    assert config.model_dump(exclude={"paths"}) == Config().model_dump(exclude={"paths"})
    # Nothing is set, so that a later release's defaults apply; and each comment is a true default.
    text = path.read_text()
    assert not [key for table in tomllib.loads(text).values() for key in table if table[key]]
    path.write_text(re.sub(r"(?m)^# (on_regression|effort|code|days) =", r"\1 =", text))
    assert "on_regression" in load_config(path).model.model_fields_set
    assert load_config(path).model_dump() == config.model_dump()
    path.write_text("# mine")
    subprocess.run(command, check=True)
    assert path.read_text() == "# mine"


def test_init_sets_the_folders_if_the_configuration_lies_elsewhere(tmp_path):
    path = tmp_path / "etc/onnxd.toml"
    subprocess.run([sys.executable, "-m", "onnxd", "init", tmp_path, "--config", path], check=True)
    assert dict(load_config(path).paths) == {
        name: tmp_path / name for name in ("inbox", "outbox", "state")
    }


def test_version_is_the_packages():
    printed = subprocess.check_output([sys.executable, "-m", "onnxd", "--version"], text=True)
    assert printed == f"onnxd {onnxd.__version__}\n"


def test_the_printed_code_of_several_models_and_versions_loads_each_in_one_process(done):
    folders = sorted(done.outbox.glob("*/[0-9]*"))
    assert len(folders) >= 3
    code = ""
    for folder in folders:
        loading = phrases.snippet(str(folder), read_manifest(folder)).partition("\noutputs")[0]
        code += f"{loading.partition('print(')[0]}\nprint(model.root)\n"
    assert run_python(code) == [str(folder) for folder in folders]
