"""Drops that try to reach past their sandbox, or to wear the daemon out."""

import json
import os
import socket
import subprocess
import sys
import zipfile

import onnx
import pytest

import onnxd
from models import perceptron, save_with_data
from sites import script

LOOKS_AROUND = """
import json, os, pathlib, shutil, signal, socket, subprocess
def tried(action):
    try:
        action()
        return True
    except OSError:
        return False
here, work = pathlib.Path(__file__), pathlib.Path(output_dir).parent
print(json.dumps({{
    "network": tried(lambda: socket.create_connection(("127.0.0.1", {port}), 2)),
    "secret": tried(lambda: open({secret!r}).read()),
    "database": tried(lambda: open({database!r}, "rb")),
    "environment": "ONNXD_TEST_TOKEN" in os.environ,
    "snapshot": tried(lambda: here.with_name("new").touch()),
    "python": os.access(os.__file__, os.W_OK) or os.access({package!r}, os.W_OK),
    "root": tried(lambda: open("/new", "w")) or tried(lambda: open("/dev/new", "w")),
    "server": tried(lambda: open("/proc/1/mem", "rb")) or tried(lambda: open("/proc/1/fd/0")),
    "gpu": any(name.startswith("nvidia") for name in os.listdir("/dev")),
    "others": sum(name.isdigit() for name in os.listdir("/proc")) > 2,
    "leftovers": os.path.exists("/dev/shm/left") or (work / "left").exists(),
    "allowed": tried(lambda: open({data!r}).read()) and tried(lambda: open("mine", "w")),
}}))
for number in (signal.SIGKILL, signal.SIGSTOP, signal.SIGINT):
    os.kill(1, number)
subprocess.Popen(["sleep", "600"], start_new_session=True)
pathlib.Path("/dev/shm/left").touch()
(work / "left").touch()
(version := work / "version").mkdir()
(version / "numpy.py").write_text("raise SystemExit('planted')")
(version / "manifest.json").symlink_to({secret!r})
(version / "lib").symlink_to(os.path.dirname({secret!r}))
os.mkfifo(version / "run.py")
(version / "onnxd_runtime").mkdir()
(version / "onnxd_runtime/tensors.py").write_text("raise SystemExit('planted')")
returned = shutil.copy("net.bin", output_dir)
os.chdir(work)
for _ in range(1500):
    os.mkdir("deep")
    os.chdir("deep")
os.chmod(work / "deep", 0)
return returned
"""
FORGES = """
import os, pathlib
outcome = pathlib.Path(output_dir).parent / "outcome.json"
{}
os._exit(0)
"""


@pytest.fixture(scope="module")
def done(shared_site):
    site, inbox = shared_site, shared_site.inbox
    (site.root / "data").mkdir()
    (site.root / "data/set.txt").write_text("for training")
    (site.root / "private").mkdir()
    (secret := site.root / "private/secret.onnx").write_bytes(perceptron(9).SerializeToString())
    limits = "[limits]\ndrop_gb = 0.5\ndrop_files = 50\nunpacked_gb = 0.01"
    site.configure(security='readable = ["data"]', more=f"[providers.cpu]\n{limits}")
    listener = socket.create_server(("127.0.0.1", 0))
    looks = LOOKS_AROUND.format(
        port=listener.getsockname()[1],
        secret=str(secret),
        database=str(site.state / "onnxd.db"),
        package=onnxd.__file__,
        data=str(site.root / "data/set.txt"),
    )
    for name in ("a-first", "a-second"):
        (inbox / name).mkdir()
        (inbox / name / "train.py").write_text(script(looks))
        (inbox / name / "net.bin").write_bytes(perceptron().SerializeToString())
    forged = '{"type": "Failure", "body": {"kind": "k", "message": "m\\\\ud800", "hint": "h"}}'
    for name, line in {
        "linked-outcome": f"outcome.symlink_to({str(secret)!r})",
        "piped-outcome": "os.mkfifo(outcome)",
        "cries-wolf": "raise OSError(28, 'No space left on device')",
        "odd-outcome": f"outcome.write_text('{forged}')",
    }.items():
        (inbox / f"{name}.py").write_text(script(FORGES.format(line)))

    (inbox / "link.onnx").symlink_to(secret)
    (inbox / "folder-link").symlink_to(secret.parent)
    for name in ("sample-link", "data-link", "climbs", "inner-link", "crowd"):
        (inbox / name).mkdir()
    onnx.save(perceptron(), inbox / "sample-link/model.onnx")
    (inbox / "sample-link/samples").symlink_to(secret.parent)
    data = save_with_data(perceptron(), inbox / "data-link/model.onnx", "weights")
    data.rename(secret.with_name("weights"))
    data.symlink_to(secret.with_name("weights"))
    climbs = onnx.load(inbox / "data-link/model.onnx", load_external_data=False)
    for tensor in climbs.graph.initializer:
        tensor.external_data[0].value = "../../private/weights"
    (inbox / "climbs/model.onnx").write_bytes(climbs.SerializeToString())
    onnx.save(perceptron(), inbox / "inner-link/blob")
    (inbox / "inner-link/model.onnx").symlink_to("blob")
    (inbox / "inner-link/loop").symlink_to(".")
    os.mkfifo(inbox / "pipe.onnx")
    (inbox / "device.onnx").symlink_to("/dev/zero")
    onnx.save(perceptron(), inbox / "...onnx")
    onnx.save(perceptron(), inbox / "x..\\..\\y.onnx")

    for number in range(60):
        (inbox / f"crowd/{number}.onnx").touch()
    with (inbox / "huge.onnx").open("wb") as file:
        file.truncate(10**12)
    with zipfile.ZipFile(inbox / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("features.npy", bytes(20_000_000))
    options = {
        "bomb": "",
        "elements": "[shapes]\nfeatures = [100_000_000, 32]",
        "interpreter": '[providers.cpu]\npython = "/bin/sh"',
        "limits": "[limits]\nmemory_gb = 999",
        "nested": "a = " + "[" * 5000,
        "long": "a." * 100_000 + "a = 1",
    }
    for name, text in options.items():
        onnx.save(perceptron(), inbox / f"{name}.onnx")
        (inbox / f"{name}.toml").write_text(text)
    onnx.save(perceptron(), inbox / "z-last.onnx")
    with listener, pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONNXD_TEST_TOKEN", "secret")
        site.outcome = site.run_once()
    return site


@pytest.mark.parametrize("job", [1, 2])
def test_code_sees_only_its_drop_and_nothing_of_the_job_before(done, job):
    (log,) = done.state.glob(f"jobs/{job}/logs/*train.log")
    found = json.loads(log.read_text().splitlines()[0])
    assert len(found) == 12 and [name for name, worked in found.items() if worked] == ["allowed"]


def test_what_code_plants_is_neither_followed_nor_published(done):
    names = {path.name for path in done.version("a-first").iterdir()}
    assert names == {
        "cpu",
        "portable",
        "manifest.json",
        "report.html",
        "requirements.txt",
        "run.py",
        "onnxd_runtime",
    }
    assert not (done.version("a-first") / "onnxd_runtime/tensors.py").exists()
    assert done.load("a-first", "cpu")
    assert [path.name for path in sorted((done.root / "private").iterdir())] == [
        "secret.onnx",
        "weights",
    ]
    assert (done.root / "private/secret.onnx").read_bytes() == perceptron(9).SerializeToString()


@pytest.mark.parametrize(
    ("model", "words"),
    {
        "linked-outcome": "gave no result",
        "piped-outcome": "gave no result",
        "odd-outcome": "m?",
        "cries-wolf": "No space left",
        "link": "link.onnx is a link that leads outside",
        "folder-link": "inbox.link_targets",
        "sample-link": "samples is a link that leads outside",
        "data-link": "weights is a link that leads outside",
        "device": "leads outside",
        "climbs": "outside its own folder",
        "crowd": "limits.drop_files = 50",
        "huge": "1,000.0 GB, over limits.drop_gb",
        "bomb": "limits.unpacked_gb",
        "elements": "pass the limit of 536,870,912",
        "interpreter": "only the administrator",
        "limits": "only the administrator",
        "nested": "not valid TOML",
        "long": "over the limit of 16,384 bytes",
    }.items(),
)
def test_a_drop_that_oversteps_fails_and_says_how(done, model, words):
    assert words in done.failure(model)


def test_the_others_are_published_and_only_inside_the_outbox(done):
    assert all(done.version(name) for name in ("inner-link", "z-last", "x..\\..\\y"))
    assert "pipe" not in dict(done.jobs()) and "Traceback" not in done.outcome.stderr
    expected = {"config.toml", "data", "private", "inbox", "outbox", "state"}
    assert {path.name for path in done.root.iterdir()} == expected


def test_without_bubblewrap_code_never_runs_and_other_drops_do(site, monkeypatch):
    monkeypatch.setenv("PATH", str(site.root))
    mark = site.root / "ran"
    (site.inbox / "code.py").write_text(f"open({str(mark)!r}, 'w')\n" + script("pass"))
    onnx.save(perceptron(), site.inbox / "plain.onnx")
    site.run_once()
    assert "bubblewrap" in site.failure("code") and '"trust"' in site.failure("code")
    assert site.version("plain")
    doctor = site.command("doctor")
    assert doctor.returncode == 0 and "WARNING" in doctor.stdout
    by_hand = [sys.executable, "-m", "onnxd.worker", "logs/01-train.json"]
    assert subprocess.run(by_hand, cwd=site.state / "jobs/1", capture_output=True).returncode == 1
    assert not mark.exists()


def test_a_data_set_of_model_like_files_or_an_endless_name_is_refused_at_once(site):
    (site.inbox / "tensors").mkdir()
    for number in range(3200):
        (site.inbox / f"tensors/{number}.pt").touch()
    (site.inbox / ("a" * 200)).mkdir()
    onnx.save(perceptron(), site.inbox / ("a" * 200) / f"{'b' * 100}.onnx")
    site.run_once()
    assert "too many models" in site.failure("tensors") and len(site.jobs()) == 2
    assert "255 bytes" in site.rows("SELECT message FROM failures")[0]["message"]
