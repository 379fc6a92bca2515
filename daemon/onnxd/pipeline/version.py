"""The files of a version that the daemon writes itself, since no worker is trusted with them."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnxd.messages import SNAPSHOT, VERSION, Exported, StageError
from onnxd.outbox import manifest, report
from onnxd.pipeline.steps import Steps
from onnxd.pipeline.storage import total_bytes


def furnish(steps: Steps, exported: Exported, artifacts: Iterable[str]) -> None:
    """Leave only the artifacts, and write afresh all that does not come from a worker."""
    root, folder = steps.folder, steps.folder / VERSION
    manifest.keep_only(folder, artifacts)
    manifest.add_support_files(folder, [root / SNAPSHOT / a for a in steps.job.drop.assets])
    for library in map(Path, exported.libraries):
        (folder / "lib").mkdir(exist_ok=True)
        shutil.copyfile(root / library, folder / "lib" / library.name)


def check_size(steps: Steps, subject: str, size: int) -> None:
    if size > (most := steps.config.limits.version_gb) * 1e9:
        message = f"{subject} {size / 1e9:,.1f} GB, over limits.version_gb = {most:g}."
        raise StageError("too-large", message, "Keep fewer variants, or have that limit raised.")


def seal(steps: Steps, exported: Exported, description: dict[str, Any]) -> Path:
    folder = steps.folder / VERSION
    furnish(steps, exported, description["artifacts"])
    # A sparse file costs a worker nothing, and would cost the daemon hours.
    check_size(steps, "The version holds", total_bytes(folder))
    report.write_report(folder, description)
    files = manifest.file_digests(folder, steps.pulse)
    manifest.write_manifest(folder, description | {"files": files})
    return folder
