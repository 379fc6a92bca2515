"""Check that a run's own settings and helpers make the same model as those of its definition.

A definition reads the files beside it. A run below it may have saved others by the same names, such
as hparams.yaml. Its weights often fit both models, so only the answers can tell them apart.
"""

import filecmp
import multiprocessing
import os
import shutil
from pathlib import Path

import torch

from onnxd.messages import SNAPSHOT, WORK, Export, StageError
from onnxd.worker import values
from onnxd.worker.errors import listed
from onnxd.worker.export.sources import weights
from onnxd.worker.export.sources.definition import Script
from onnxd.worker.export.sources.examples import example_inputs
from onnxd.worker.export.torch import departures
from onnxd.worker.export.torch.flat import Flat, varied

_SCRATCH = Path(WORK, "run-files")
_EXAMPLE, _ANSWERS = _SCRATCH / "example.pt", _SCRATCH / "answers.npz"


def require_same_model(request: Export, definition: str, states: dict[str, weights.State]) -> None:
    """Call this before the definition is imported, since its helpers would stay loaded."""
    source = Path(request.drop.source)
    if not (replacements := _replacements(Path(definition), source)):
        return
    shutil.rmtree(_SCRATCH, ignore_errors=True)
    as_run = _linked_snapshot(replacements)
    usual, own = (_answers(request, definition, states, root) for root in (Path(SNAPSHOT), as_run))
    shutil.rmtree(_SCRATCH)
    # If the run's files make no model, they only share a name with the definition's.
    if own is None or (usual is not None and values.same(usual, own)):
        return
    files = listed(sorted({str(path) for path in replacements.values()}))
    raise StageError(
        "ambiguous",
        f"{source} is another model if {definition} uses the run's own {files}.",
        f"Give {source.parent}/ a model.py that reads the run's own files. If they do not apply, "
        "remove them.",
    )


def _replacements(definition: Path, source: Path) -> dict[Path, Path]:
    """For each file outside the run, the different one of its name that is nearest the weights."""
    home = definition.parent
    run_folders = [folder for folder in reversed(source.parents) if home in folder.parents]
    if not run_folders:
        return {}
    snapshot = Path(SNAPSHOT)
    files = [path.relative_to(snapshot) for path in (snapshot / home).rglob("*") if path.is_file()]
    own = {path.name: path for folder in run_folders for path in files if path.parent == folder}
    for name in (definition.name, source.name, "__init__.py"):
        own.pop(name, None)
    return {
        path: own[path.name]
        for path in files
        if path.name in own and path.parent not in run_folders
        if not filecmp.cmp(snapshot / path, snapshot / own[path.name], shallow=False)
    }


def _linked_snapshot(replacements: dict[Path, Path]) -> Path:
    snapshot, root = Path(SNAPSHOT).absolute(), _SCRATCH / SNAPSHOT

    def place(original: str, target: str) -> None:
        path = Path(original).relative_to(snapshot)
        # A script finds its files by its own resolved path, which a link would lead back.
        put = shutil.copyfile if path.suffix == ".py" else os.symlink
        put(snapshot / replacements.get(path, path), target)

    shutil.copytree(snapshot, root, copy_function=place)
    return root


def _answers(
    request: Export, definition: str, states: dict[str, weights.State], root: Path
) -> object:
    """The outputs of the model that the files under `root` make, or None if they make none.

    Each call has a process of its own, and the example of the first that gets so far.
    """

    def build_and_run() -> None:
        torch.set_num_threads(1)  # Its thread pool does not survive a fork.
        script = Script(definition, request.code, root=root)
        module = script.call("build_model")
        weights.load_strictly(module, states, request.drop.source)
        if not _EXAMPLE.exists():
            torch.save(example_inputs(request, module, script), _EXAMPLE)
        flat = Flat(module, torch.load(_EXAMPLE, weights_only=False))
        list(departures.prepare(module))
        departures.choose_input_types(flat)
        torch.manual_seed(0)
        # An example of zeros may hide the difference.
        shifted = {name: varied(tensor, shift=1) for name, tensor in flat.inputs.items()}
        values.save(_ANSWERS, [flat.run(feeds) for feeds in (flat.inputs, shifted)])

    _ANSWERS.unlink(missing_ok=True)
    process = multiprocessing.get_context("fork").Process(target=build_and_run)
    process.start()
    process.join()
    return values.load(_ANSWERS) if _ANSWERS.exists() else None
