"""The wheel, an install from git and the pins."""

import re
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from sites import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


@pytest.mark.parametrize("route", ["wheel", "git"])
def test_an_install_runs_the_main_job_outside_the_checkout(tmp_path, route):
    source, env = tmp_path / "source", tmp_path / "env"
    shutil.copytree(
        ROOT / "daemon",
        source / "daemon",
        ignore=shutil.ignore_patterns("*.egg-info", "__pycache__"),
    )
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if route == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, source], check=True)
        (package,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
        for words in (["init"], ["add", "."], ["commit", "-m", "test"]):
            subprocess.run(git + words, cwd=source, check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    venv.create(env)
    (packages,) = env.glob("lib/*/site-packages")
    # The libraries are borrowed; a path in a .pth file does not bring the editable onnxd along.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run(
        [env / "bin/python", *PIP[1:], "install", *OFFLINE, "--ignore-installed", package],
        check=True,
    )
    shutil.rmtree(source)

    def run(*command):
        return subprocess.run(
            command, cwd=tmp_path, check=True, capture_output=True, text=True
        ).stdout

    assert Path(
        run(env / "bin/python", "-c", "import onnxd; print(onnxd.__file__)")
    ).is_relative_to(env)
    run(env / "bin/onnxd", "init", ".")
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace('effort = "standard"', 'effort = "quick"'))
    run(env / "bin/onnxd", "run", "--once", "--example")
    assert "artifact cpu" in run(env / "bin/python", "outbox/example/latest/run.py")


def test_the_lock_holds_only_pins():
    lines = (ROOT / "requirements.lock").read_text().splitlines()[1:]
    assert len(lines) > 50
    assert all(re.fullmatch(r"[\w-]+==[\w.]+(; [^/]+)?", line) for line in lines)
