"""Run this model with the settings that it was verified and timed with.

    import run
    model = run.load()                     # or load("cpu"), load("portable")
    outputs = model.run({"input": array})  # a dict of outputs by name

`run` needs only numpy and onnxruntime. requirements.txt lists what the task's method needs too.
`python run.py INPUT...` calls that method, and `python run.py` describes the version.
"""

import contextlib
import json
import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxd.runtime.session import MODELS, Model, UnavailableError, hardware_name


def _has_nearer_twin(manifest: Mapping[str, Any], name: str) -> bool:
    """Whether it was built on other hardware, and another of its provider on this machine's."""
    sessions = {own: entry["session"] for own, entry in manifest["artifacts"].items()}
    built_on = {
        own: hardware["name"]
        for own, hardware in manifest.get("hardware", {}).items()
        if own in sessions and sessions[own]["provider"] == sessions[name]["provider"]
    }
    if name not in built_on or len(set(built_on.values())) < 2:
        return False
    with contextlib.suppress(UnavailableError):
        return (
            built_on[name] != (here := hardware_name(sessions[name])) and here in built_on.values()
        )
    return False


def load(
    provider: str | None = None,
    *,
    folder: str | os.PathLike[str] | None = None,
    format: str = "onnx",
) -> Model:
    """Load a provider's artifact, or with no provider the fastest one that works here.

    `format="ort"` loads model.ort. A kept variant is named as its folder: "variants/cpu/fused".
    """
    # Resolved once, so that a `latest` link that moves cannot mix two versions.
    root = Path(folder).resolve() if folder else _FOLDER
    manifest = json.loads((root / "manifest.json").read_bytes())
    if provider is None:
        *faster, last = (n for n in manifest["preference"] if not _has_nearer_twin(manifest, n))
        for name in faster:
            try:
                return load(name, folder=root, format=format)
            except UnavailableError as error:
                warnings.warn(f'Not using "{name}": {error}', RuntimeWarning, stacklevel=2)
        return load(last, folder=root, format=format)
    artifacts = manifest["artifacts"]
    if provider not in artifacts:
        raise UnavailableError(f'No "{provider}" artifact here; there is {", ".join(artifacts)}.')
    files, settings = artifacts[provider]["files"], artifacts[provider]["session"]
    if format not in files:
        raise UnavailableError(f'The "{provider}" artifact has no .{format} file.')
    libraries = [root / library for library in settings["libraries"]]
    task = manifest.get("task", {})
    kind = MODELS.get(task.get("name"), Model)
    model = kind(root / files[format], {**settings, "libraries": libraries}, provider)
    model.root, model.serving = root, task.get("serving", {})
    return model


_FOLDER = Path(__file__).resolve().parent

if __name__ == "__main__" and sys.argv[1:]:
    _model: Any = load()
    if not _model.serving:
        sys.exit("This version has no method for its inputs. Import it, and call load().run().")
    _answer = _model.command(sys.argv[1:])
    if not isinstance(_answer, str):
        _answer = json.dumps(_answer, ensure_ascii=False, default=lambda array: array.tolist())
    print(_answer)
elif __name__ == "__main__":
    _manifest = json.loads((_FOLDER / "manifest.json").read_bytes())
    print(f"{_manifest['model']}, version {_manifest['version']}")
    for _side in ("inputs", "outputs"):
        for _port in _manifest[_side]:
            print(f"{_side[:-1]:9}{_port['name']}: {_port['type']} {_port['shape']}")
    for _name, _artifact in _manifest["artifacts"].items():
        print(f"artifact {_name}: {_artifact['variant']}")
