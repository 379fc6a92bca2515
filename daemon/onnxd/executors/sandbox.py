"""What a worker sees under bubblewrap: Python, the system's libraries, and one job's files."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable
from pathlib import Path

import onnxd
from onnxd.config import Config
from onnxd.executors.mounts import Mounts
from onnxd.messages import IN_SANDBOX, WORK

JOB = "/job"
_CONFINEMENT_FLAGS = (
    *("--unshare-all", "--unshare-user", "--cap-drop", "ALL"),
    # As process 1, the fork server cannot be killed by its workers, and outlives them all.
    *("--as-pid-1", "--die-with-parent", "--new-session"),
    *("--proc", "/proc", "--dev", "/dev"),
)
_SYSTEM_PATHS = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/sys"),
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/localtime", "/etc/OpenCL"),
)
_INHERITED_VARIABLES = (
    *("LANG", "LC_ALL", "TZ", "LD_LIBRARY_PATH", "PYTHONPATH"),
    *("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "OMP_NUM_THREADS", "ORT_INTRA_OP_NUM_THREADS"),
)
_ACCELERATOR_DEVICES = ("nvidia*", "dri", "kfd", "accel", "dxg")
_PRINT_PYTHON_PATHS = (
    "import json, sys; print(json.dumps([sys.prefix, sys.base_prefix, *sys.path]))"
)


def _read_only(paths: Iterable[str | Path]) -> list[str]:
    return [word for path in paths for word in ("--ro-bind-try", str(path), str(path))]


def obstacle() -> str | None:
    """Why workers cannot be confined here, found by trying."""
    if not (program := shutil.which("bwrap")):
        return "bubblewrap is not installed"
    command = [program, *_CONFINEMENT_FLAGS, *_read_only(_SYSTEM_PATHS), "/usr/bin/true"]
    tried = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    return f"bubblewrap does not work ({tried.stderr.strip()})" if tried.returncode else None


def lets_code_run(config: Config) -> bool:
    code = config.security.code
    return code == "trust" or (code == "sandbox" and not obstacle())


def accelerators() -> tuple[Path, ...]:
    return tuple(sorted(path for name in _ACCELERATOR_DEVICES for path in Path("/dev").glob(name)))


def environment() -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
    return inherited | {
        # Not /tmp, where Python may be installed and mounted read-only.
        "HOME": "/dev/shm",
        "TMPDIR": "/dev/shm",
        "PATH": "/usr/local/bin:/usr/bin:/bin",
        "USER": "onnxd",
        IN_SANDBOX: "1",
    }


def _python_folders(python: Path) -> set[Path]:
    asked = subprocess.run(
        [python, "-P", "-c", _PRINT_PYTHON_PATHS], capture_output=True, check=True
    )
    libraries = os.environ.get("LD_LIBRARY_PATH", "").split(":")
    paths = {Path(path) for path in [*json.loads(asked.stdout), *libraries, *onnxd.__path__]}
    while python.is_symlink():  # Every link on the way to the interpreter has to be there.
        python = python.parent / python.readlink()
        paths.add(Path(os.path.normpath(python.parent)))
    # Only the outermost: bubblewrap cannot mount onto a link inside another mount.
    mounted = {*map(Path, _SYSTEM_PATHS), *paths} - {Path("/")}
    return {
        path for path in paths & mounted if path.is_absolute() and mounted.isdisjoint(path.parents)
    }


def command(
    config: Config, mounts: Mounts, python: Path, devices: Iterable[Path], hidden: Iterable[Path]
) -> list[str]:
    shown = [*map(Path, _SYSTEM_PATHS), *sorted(_python_folders(python)), *config.security.readable]
    words = [shutil.which("bwrap") or "bwrap", *_CONFINEMENT_FLAGS]
    words += [*_read_only(shown), "--bind", str(mounts.scratch), "/dev/shm"]
    # A worker reads its CPU quota from its cgroup, which is the root of the sandbox's namespace.
    group = Path("/proc/self/cgroup").read_text().rpartition("::")[2].strip()
    words += ["--ro-bind-try", f"/sys/fs/cgroup{group}", "/sys/fs/cgroup"]
    if not any(path.is_relative_to("/tmp") for path in shown):
        words += ["--symlink", "/dev/shm", "/tmp"]
    for private in hidden:
        if private.exists() and any(private.is_relative_to(path) for path in shown):
            if private.is_dir():
                words += ["--tmpfs", str(private), "--remount-ro", str(private)]
            else:
                words += ["--ro-bind", os.devnull, str(private)]
    for device in devices:
        words += ["--dev-bind", str(device), str(device)]
    words += ["--ro-bind", str(mounts.readable), JOB]
    words += ["--bind", str(mounts.writable), f"{JOB}/{WORK}"]
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/", "--chdir", "/"]
