"""Run this model with the settings that it was verified and timed with.

    import runpy
    load = runpy.run_path("path/to/run.py")["load"]
    model = load()                         # or load("cpu"), load("portable")
    outputs = model.run({"input": array})  # a dict of outputs by name

`run` needs only numpy and the artifact's runtime. requirements.txt also lists what the task's
method needs. `python run.py INPUT...` calls that method, and `python run.py` describes the version.
"""

import contextlib
import importlib.machinery
import importlib.util
import os
import sys
import uuid
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# Not resolved: this may be the link `latest`, which `load` follows anew at each call.
_FOLDER = Path(__file__).absolute().parent


class _SourceOnlyLoader(importlib.machinery.SourceFileLoader):
    """Neither reads nor writes __pycache__, since a version never changes."""

    def get_code(self, fullname: str) -> Any:
        return self.source_to_code(self.get_data(self.path), self.path)


def _import_runtime(root: Path) -> tuple[Any, Any]:
    """Import the version's package, and return it with the version that it has read.

    The package gets a unique name, and leaves sys.modules again. So versions share no module, and
    a version's code is freed with its last model.
    """
    name, folder = f"onnxd_runtime_{uuid.uuid4().hex}", str(root / "onnxd_runtime")
    finder = importlib.machinery.FileFinder(folder, (_SourceOnlyLoader, [".py"]))
    loader = _SourceOnlyLoader(name, f"{folder}/__init__.py")
    spec: Any = importlib.util.spec_from_loader(name, loader)
    # A search path that only this import uses, so that other threads cannot remove its finder.
    search_path = f"{folder}/{name}"
    spec.submodule_search_locations = [search_path]
    sys.path_importer_cache[search_path] = finder
    package = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(package)
        return package, package.Version(root)
    finally:
        sys.path_importer_cache.pop(search_path, None)
        for imported in sys.modules.copy():
            if imported.partition(".")[0] == name:
                del sys.modules[imported]


def _remove_bytecode() -> None:
    """`import run` writes __pycache__ into the version before this file gets to run."""
    if bytecode := globals().get("__cached__"):
        with contextlib.suppress(OSError):
            Path(bytecode).unlink()
            Path(bytecode).parent.rmdir()


_remove_bytecode()
_runtime, _version = _import_runtime(_FOLDER.resolve())
Model, UnavailableError = _runtime.Model, _runtime.UnavailableError


def load(provider: str | None = None, *, format: str = "onnx") -> Any:
    """Load a provider's artifact, or with no provider the fastest one that works here.

    `format="ort"` loads model.ort. A kept variant is named as its folder: "variants/cpu/fused".
    """
    # Resolved once, so that a link that moves meanwhile cannot mix two versions.
    root = _FOLDER.resolve()
    if _version.is_at(root):
        return _version.load(provider, format)
    # The link has moved, and the version that it names now must be run by its own code.
    script = root / "run.py"
    other: dict[str, Any] = {"__name__": f"onnxd_run_{uuid.uuid4().hex}", "__file__": str(script)}
    exec(compile(script.read_bytes(), script, "exec"), other)
    try:
        return other["load"](provider, format=format)
    except other["UnavailableError"] as error:
        raise UnavailableError(*error.args) from None


if __name__ == "__main__":
    print(_version.answer(sys.argv[1:]) if sys.argv[1:] else _version.describe())
