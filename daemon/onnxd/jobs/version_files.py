"""The files of a version that the daemon writes itself, since no worker is trusted with them."""

from __future__ import annotations

import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from onnxd.executors.stages import Stages
from onnxd.messages import SNAPSHOT, VERSION, Exported, StageError
from onnxd.outbox import manifest, report
from onnxd.store.disk import total_bytes


def write_support_files(stages: Stages, exported: Exported, artifacts: Iterable[str]) -> None:
    """Leave only the artifacts, and write afresh all that does not come from a worker."""
    root, folder = stages.folder, stages.folder / VERSION
    manifest.keep_only(folder, artifacts)
    manifest.add_support_files(folder, [root / SNAPSHOT / a for a in stages.job.drop.assets])
    for library in map(Path, exported.libraries):
        (folder / "lib").mkdir(exist_ok=True)
        shutil.copyfile(root / library, folder / "lib" / library.name)


def check_size(stages: Stages, subject: str, size: int) -> None:
    if size > (limit := stages.config.limits.version_gb) * 1e9:
        message = f"{subject} {size / 1e9:,.1f} GB, over limits.version_gb = {limit:g}."
        raise StageError("too-large", message, "Keep fewer variants, or have that limit raised.")


def finalize(stages: Stages, exported: Exported, description: dict[str, Any]) -> Path:
    folder = stages.folder / VERSION
    write_support_files(stages, exported, description["artifacts"])
    # A sparse file costs a worker nothing, and would cost the daemon hours.
    check_size(stages, "The version holds", total_bytes(folder))
    report.write_report(folder, description)
    files = manifest.file_digests(folder, stages.heartbeat)
    manifest.write_manifest(folder, description | {"files": files})
    return folder
