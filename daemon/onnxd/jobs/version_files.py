"""The files of a version that the daemon writes itself, since no worker is trusted with them."""

import json
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from onnxd.executors.stages import Stages
from onnxd.files import file_digest
from onnxd.messages import (
    ASSET_NAMES,
    MAIN,
    MODEL_CONFIG,
    SHARED,
    SNAPSHOT,
    TOKENIZER,
    VERSION,
    Bundle,
    Exported,
    Manifest,
    asset_name,
    is_model_config,
)
from onnxd.outbox import genai, report
from onnxd.outbox.manifest import write_manifest
from onnxd.outbox.proven import require_proven
from onnxd.outbox.requirements import write_requirements
from onnxd.outbox.run_py import write_code
from onnxd.search.winner import has_shared_form
from onnxd.store.disk import total_bytes

_MAX_CONFIG_BYTES = 64 << 20
_MODULE = re.compile(r"\.(py.?|so)$")


def _is_published(snapshot: Path, asset: str) -> bool:
    """Whether the asset belongs in a version.

    A trainer's settings named config.json do not, nor do other files that an old release queued.
    """
    name = asset_name(asset)
    if name != Path(MODEL_CONFIG):
        return name.name in ASSET_NAMES or len(name.parts) > 1
    try:
        with (snapshot / asset).open("rb") as file:
            return is_model_config(json.loads(file.read(_MAX_CONFIG_BYTES)))
    except (ValueError, RecursionError):
        return False


def _may_be_left_by_worker(name: Path, bundles: Sequence[Bundle]) -> bool:
    if name == Path(TOKENIZER):
        return True
    # Users put a version on their import path, so a worker must not leave a module in it.
    if _MODULE.search(name.name):
        return False
    for bundle in bundles:
        extras = (*bundle.in_ort_format().paths, bundle.cache, Path(bundle.folder, "profile.json"))
        if bundle.holds(name) or name in extras:
            return True
    return False


def _remove_all_but(bundles: Sequence[Bundle], folder: Path) -> None:
    for path in sorted(folder.rglob("*"), reverse=True):  # A folder comes after its contents.
        if _may_be_left_by_worker(path.relative_to(folder), bundles):
            continue
        if not path.is_dir():
            path.unlink()
        elif not any(path.iterdir()):
            path.rmdir()


def write_support_files(stages: Stages, exported: Exported, bundles: Sequence[Bundle]) -> None:
    """Leave only these bundles, and copy in the tokenizer and the like from the drop."""
    root, folder = stages.folder, stages.folder / VERSION
    _remove_all_but(bundles, folder)
    for asset in stages.job.drop.assets:
        if not _is_published(root / SNAPSHOT, asset):
            continue
        target = folder / asset_name(asset)
        target.parent.mkdir(exist_ok=True)
        shutil.copyfile(root / SNAPSHOT / asset, target)
    if config := exported.new_model_config:
        (folder / MODEL_CONFIG).write_text(json.dumps(config, indent=2) + "\n")
    for library in map(Path, exported.libraries):
        (folder / "lib").mkdir(exist_ok=True)
        shutil.copyfile(root / library, folder / "lib" / library.name)


def _place_shared(folder: Path, shared_winner: Bundle) -> None:
    """Put a graph where Hugging Face's tools look for one.

    sentence-transformers looks in onnx/. Optimum takes the first graph that it finds.
    """
    if (folder / shared_winner.main).exists():
        (folder / shared_winner.folder).rename(folder / SHARED)
    elif (folder / "portable" / f"{MAIN}.data").exists():  # A weights file cannot be hard-linked.
        (folder / SHARED).symlink_to("portable")
    else:
        shutil.copytree(
            folder / "portable", folder / SHARED, ignore=lambda *_: [Path(TOKENIZER).name]
        )
    if not (folder / SHARED / f"{MAIN}.data").exists():  # The runtime refuses linked weights.
        (folder / MAIN).symlink_to(Path(SHARED, MAIN))


def finalize(stages: Stages, exported: Exported, manifest: Manifest) -> Path:
    folder = stages.folder / VERSION
    shared_winner = Bundle(f"cpu/{SHARED}")
    bundles = [*map(manifest.bundle, manifest.artifacts), shared_winner]
    write_support_files(stages, exported, bundles)
    if has_shared_form(exported) and SHARED not in manifest.artifacts:
        _place_shared(folder, shared_winner)
    # A sparse file costs a worker nothing, and would cost the daemon hours.
    stages.check_size("The version holds", total_bytes(folder))
    write_code(folder)
    write_requirements(folder, manifest)
    genai.write_config(folder, manifest)
    report.write_report(folder, manifest)
    files = {
        path.relative_to(folder).as_posix(): file_digest(path, stages.heartbeat)
        for path in sorted(folder.rglob("*"))
        if path.is_file()
    }
    require_proven(manifest.artifacts, files)
    write_manifest(folder, replace(manifest, files=files))
    return folder
