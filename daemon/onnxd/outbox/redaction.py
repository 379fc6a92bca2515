"""Leave out of a manifest whatever could reveal the samples."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from onnxd.files import listing_digest
from onnxd.messages import GIVEN_SAMPLES, Drop, Manifest, public


def source_files(drop: Drop, files: Mapping[str, str]) -> dict[str, str]:
    """The drop's files with their digests. A folder of samples or of training data is one entry."""
    entries: dict[str, dict[str, str]] = defaultdict(dict)
    for path, digest in files.items():
        entries[_private_folder(drop, path) or path][path] = digest
    return {name: listing_digest(digests) for name, digests in entries.items()}


def _private_folder(drop: Drop, path: str) -> str | None:
    for folder in (GIVEN_SAMPLES, f"{drop.samples}/"):
        if path.startswith(folder):
            return folder
    is_known = path.endswith(".py") or path in (drop.options, drop.samples, *drop.assets)
    if drop.kind == "script" and not is_known:
        return path.partition("/")[0] + "/"
    return None


def redact(manifest: Manifest) -> Manifest:
    return replace(
        manifest,
        notes=tuple(map(public, manifest.notes)),
        results=tuple(replace(row, reason=public(row.reason)) for row in manifest.results),
        changes=tuple(replace(row, summary=public(row.summary)) for row in manifest.changes),
    )
