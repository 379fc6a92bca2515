"""A real server while `latest` moves, and its guards."""

import http.client
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import onnxd
from models import parse
from onnxd.outbox.publish import ModelFolder
from releases.record import HERE
from servers import serving
from sites import Site, normal, wait_for

HOLD = """
import pathlib, time
_load = load
def load(provider=None):
    model = _load(provider)
    run = model.run
    def wait(name):
        pathlib.Path({gate!r}, name + "-reached").touch()
        while pathlib.Path({gate!r}, name).exists():
            time.sleep(0.01)
    model.run = lambda inputs: wait("run") or run(inputs)
    wait("load")
    return model
"""


def times(factor):
    text = "(float[n, 2] x) => (float[n, 2] y) { y = Mul(x, factor) }"
    return parse(text, factor=normal(2) * 0 + factor)


@pytest.fixture(scope="module")
def published(shared_site):
    """Version N of "net" multiplies by N."""
    for number in (1, 2):
        shared_site.put("net.onnx", times(number))
        shared_site.put("net.toml", 'task = "regress"')
        shared_site.run_once()
    return shared_site


@pytest.fixture
def site(published, tmp_path):
    return published.copy(tmp_path / "site")


def factor(server, model="net"):
    reply = server.predict(model, [[1, 1]])
    assert reply.status == 200, reply.body
    assert reply.body["predictions"] == [[int(reply.version)] * 2]
    return int(reply.version)


def point(site, number):
    ModelFolder(site.outbox, "net").point_latest(number)


def hold(site, number, step):
    """Make that version wait in its `load` or its `run`, until the returned file is deleted."""
    with (site.outbox / f"net/{number}/run.py").open("a") as script:
        script.write(HOLD.format(gate=str(site.root)))
    (site.root / step).touch()
    return site.root / step


def test_swaps_and_rollbacks_under_load_drop_no_request(site):
    stop = threading.Event()

    def ask_until_stopped():
        seen = set()
        while not stop.is_set():
            seen.add(factor(server))
        return seen

    with serving(site) as server, ThreadPoolExecutor(4) as clients:
        loads = [clients.submit(ask_until_stopped) for _ in range(4)]
        try:
            for number in (2, 1, 2, 1, 2):
                site.command("rollback", "net", str(number))
                wait_for(lambda number=number: factor(server) == number)
        finally:
            stop.set()
        assert all(load.result() == {1, 2} for load in loads)
        wait_for(lambda: len(server.logged("unloaded")) == 4)
        assert (factor(server, "net/1"), server.metric("version", model="net")) == (1, 2)


def test_a_request_in_flight_ends_on_its_version_even_if_that_is_deleted(site):
    gate = hold(site, 2, "run")
    with serving(site) as server, ThreadPoolExecutor() as clients:
        slow = clients.submit(factor, server)
        wait_for((site.root / "run-reached").exists)
        point(site, 1)
        wait_for(lambda: server.logged("swapped"))
        shutil.rmtree(site.outbox / "net/2")
        assert factor(server) == 1 and not server.logged("unloaded")
        gate.unlink()
        assert slow.result() == 2


def test_a_version_that_is_rolled_back_while_it_loads_never_answers(site):
    gate = hold(site, 1, "load")
    with serving(site) as server:
        assert factor(server) == 2
        point(site, 1)
        wait_for((site.root / "load-reached").exists)
        assert factor(server) == 2
        point(site, 2)
        gate.unlink()
        wait_for(lambda: server.logged("unloaded"))
        assert factor(server) == 2 and not server.logged("swapped")


@pytest.mark.parametrize("damage", ["manifest.json", "run.py", "cpu/model.onnx"])
def test_the_old_version_goes_on_if_the_new_one_is_damaged(site, damage):
    (path := site.outbox / "net/1" / damage).unlink()
    path.write_bytes(times(7).SerializeToString())  # As a graph, it loads, and answers wrongly.
    with serving(site) as server:
        assert factor(server) == 2
        point(site, 1)
        wait_for(lambda: server.metric("behind_latest", model="net"))
        assert factor(server) == 2 and server.predict("net/1", [[1, 1]]).status == 503
        assert [entry["version"] for entry in server.logged("not loaded")] == [1]
        assert server.metric("load_failures_total", model="net") == 1
        point(site, 2)
        wait_for(lambda: not server.metric("behind_latest", model="net"))


def test_models_come_and_go_and_take_turns_in_a_small_budget(site):
    with serving(site, "memory_gb = 0.07") as server:
        assert server.predict("twin", [[1, 1]]).status == 404
        shutil.copytree(site.outbox / "net", site.outbox / "twin", symlinks=True)
        with ThreadPoolExecutor(4) as clients:
            assert set(clients.map(factor, [server] * 12, ["net", "twin"] * 6)) == {2}
        assert server.logged("unloaded") and 0 < server.metric("model_bytes") <= 0.07e9
        assert factor(server, "twin") == 2
        shutil.rmtree(site.outbox / "twin")
        wait_for(lambda: server.predict("twin", [[1, 1]]).status == 404)
    with serving(site, "memory_gb = 0.01") as server:
        assert server.predict("net", [[1, 1]]).status == 503
        assert "serve.memory_gb" in server.logged("not loaded")[0]["cause"]


def test_waiting_requests_run_together_and_a_full_queue_answers_at_once(site):
    gate, rows = hold(site, 2, "run"), [[[1, 2]], [[3, 4], [5, 6]], [[1, "x"]], [[7, 8]]]
    with serving(site, "queue = 5") as server, ThreadPoolExecutor(6) as clients:
        first = clients.submit(factor, server)
        wait_for((site.root / "run-reached").exists)
        replies = [clients.submit(server.predict, "net", instances) for instances in rows]
        wait_for(lambda: server.metric("requests_in_flight", model="net") == 5)
        assert server.predict("net", [[1, 1]]).status == 429
        gate.unlink()
        assert [reply.result().body.get("predictions") for reply in replies] == [
            *([[2, 4]], [[6, 8], [10, 12]], None, [[14, 16]])
        ]
        assert first.result() == server.metric("batch_requests_count") == 2


def test_a_name_cannot_leave_the_outbox(site):
    shutil.copytree(site.outbox / "net", site.root / "private", symlinks=True)
    (site.outbox / "linked").symlink_to(site.root / "private")
    names = ["../private", "../private/1", f"{site.root}/private", "net/../../private/1", "linked"]
    with serving(site) as server:
        for name in [*names, ".", "", "net/1/cpu", "net\0", "n" * 999, "net/٢"]:
            assert server.send("/v1/embeddings", {"model": name, "input": "a"}).status == 404
        assert server.predict("%2E%2E%2Fprivate", [[1, 1]]).status == 404
        assert server.send("/v1/models").body["models"] == ["net"]


def test_only_loopback_is_served_without_a_key(site, monkeypatch):
    monkeypatch.setenv("ONNXD_API_KEY", " ")
    refused = site.command("serve", "--host", "not-loopback.invalid")
    assert refused.returncode == 2 and "ONNXD_API_KEY" in refused.stderr
    with serving(site) as server:
        assert server.url.startswith("http://127.0.0.1:")
        assert server.send("/v1/models", Origin="https://site.invalid").status == 403
        assert server.send("/v1/models", Origin=server.url).status == 200


def test_a_key_guards_all_but_health(site):
    with serving(site, key="right") as server:
        assert factor(server) == 2
        for wrong in ("", "Bearer wrong", "right", "Bearer é"):
            for path in ("/v1/models", "/metrics"):
                assert server.send(path, Authorization=wrong).status == 401
        assert server.send("/health", Authorization="").status == 200


@pytest.mark.parametrize("is_announced", [True, False])
def test_a_large_body_is_refused_before_it_has_all_arrived(site, is_announced):
    with serving(site, "body_mb = 0.001") as server:
        connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
        connection.putrequest("POST", "/v1/embeddings")
        if is_announced:
            connection.putheader("Content-Length", 10**9)
            connection.endheaders()
        else:
            connection.putheader("Transfer-Encoding", "chunked")
            connection.endheaders(b"800\r\n" + b" " * 0x800 + b"\r\n")
        assert connection.getresponse().status == 413


@pytest.mark.parametrize("release", sorted(path.stem for path in HERE.glob("*.txt")))
def test_what_each_release_published_is_served_and_packed(release, tmp_path):
    site, rows = Site(tmp_path), normal(2, 32)
    shutil.unpack_archive(HERE / f"{release}.tar.xz", tmp_path, filter="data")
    (logits,) = site.load("net").run({"features": rows}).values()
    with serving(site) as server:
        predictions = server.predict("net", rows.tolist()).body["predictions"]
    is_labelled = release != "0.1.0"
    assert predictions == (site.load("net").predict(rows) if is_labelled else logits.tolist())
    assert site.command("pack", "net", "copy").returncode == 0
    assert (onnxd.load(tmp_path / "copy").run({"features": rows})["logits"] == logits).all()
