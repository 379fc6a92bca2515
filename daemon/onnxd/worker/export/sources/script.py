"""Run a training script, whose ONNX file goes on through the pipeline."""

import os
import shutil
from pathlib import Path

from onnxd.messages import WORK, StageError, Train, Trained, private
from onnxd.worker.export.sources.definition import Script


def train(request: Train) -> Trained:
    script = Script(request.drop.source, request.code, Path(WORK, "script").absolute())
    output, scratch = Path(WORK, "trained").absolute(), Path(WORK, "scratch").absolute()
    for folder in (output, scratch):
        shutil.rmtree(folder, ignore_errors=True)  # An interrupted attempt may have left it.
        folder.mkdir(parents=True)
    returned = script.call("train_and_export", str(output), str(scratch))
    if isinstance(returned, str | os.PathLike):
        for folder in (output, script.folder):
            path = (folder / returned).resolve()
            if path.is_file() and path.is_relative_to(Path.cwd()):
                return Trained(str(path.relative_to(Path.cwd())))
    raise StageError(
        "script",
        f"train_and_export() in {script.name} returned {private(repr(returned)[:200])}, which "
        "is no file in output_dir.",
        "Write the ONNX file under output_dir, and return its path.",
    )
