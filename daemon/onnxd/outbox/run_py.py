"""Copy the runtime into a version, unchanged: run.py, and the package beside it."""

import shutil
from pathlib import Path

import onnxd

RUN_PY, PACKAGE = "run.py", "onnxd_runtime"
# What the runtime's methods can take.
INPUT_KINDS = ("rows", "text", "image", "ids", "prompt", "audio", "sound")
_SOURCE = Path(onnxd.__file__).with_name("runtime")


def write_code(folder: Path) -> None:
    """Replace whatever is there under these two names, since a worker may have left it."""
    for path in (folder / RUN_PY, folder / PACKAGE):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    (folder / PACKAGE).mkdir()
    for module in _SOURCE.glob("*.py"):
        target = folder if module.name == RUN_PY else folder / PACKAGE
        shutil.copyfile(module, target / module.name)
