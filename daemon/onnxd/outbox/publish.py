"""One model's folder in the outbox."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from onnxd.files import replace_text, sync
from onnxd.messages import WITHHELD, Failure, Manifest, PublishingJob, printable, public
from onnxd.outbox import phrases
from onnxd.outbox.manifest import read_manifest


def _move_tree(
    source: Path, target: Path, digests: Mapping[str, str], heartbeat: Callable[[], None]
) -> None:
    """File by file, since a copy of the whole tree would hide why it failed.

    Equal graphs become hard links to one file. Weights files cannot: onnx refuses linked ones.
    """
    graphs: dict[str, Path] = {}
    for path in [source, *sorted(source.rglob("*"))]:
        heartbeat()
        name = path.relative_to(source)
        if path.is_symlink():
            shutil.move(path, target / name)
        elif path.is_dir():
            (target / name).mkdir()
        elif name.suffix == ".onnx":
            first = graphs.setdefault(digests[name.as_posix()], target / name)
            if first == target / name or not _link(first, target / name):
                shutil.move(path, target / name)
        else:
            shutil.move(path, target / name)


def _link(existing: Path, new: Path) -> bool:
    try:
        new.hardlink_to(existing)
    except OSError:  # The file system has no hard links.
        return False
    return True


class ModelFolder:
    def __init__(self, outbox: Path, model: str) -> None:
        if "/" in model or model.startswith(".") or not model:
            raise ValueError(f"{model!r} cannot name a folder in the outbox")
        self.path = outbox / model

    def _make(self) -> None:
        # Never the outbox itself: where that is missing, a disk has not been mounted.
        self.path.mkdir(exist_ok=True)
        sync(self.path.parent)

    def sweep(self) -> None:
        """Remove what an interrupted publication or pruning has left."""
        for path in [self.path / ".staging", *self.path.glob(".removed-*")]:
            shutil.rmtree(path, ignore_errors=True)

    def remove(self, version: int) -> None:
        """Rename the folder first, so that no reader sees a part of a version."""
        folder, hidden = self.path / str(version), self.path / f".removed-{version}"
        if folder.exists():
            folder.rename(hidden)
        shutil.rmtree(hidden, ignore_errors=True)

    def latest(self) -> int | None:
        link = self.path / "latest"
        name = link.readlink().name if link.is_symlink() else ""
        return int(name) if name.isdecimal() else None

    def latest_moved_ns(self) -> int:
        """When the `latest` link was last set, or 0 if there is none."""
        link = self.path / "latest"
        return link.lstat().st_mtime_ns if link.is_symlink() else 0

    def manifest(self, version: int | str = "latest") -> Manifest | None:
        try:
            return read_manifest(self.path / str(version))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return None

    def versions(self) -> list[int]:
        return sorted(int(path.name) for path in self.path.glob("[0-9]*") if path.name.isdecimal())

    def publish(self, built: Path, heartbeat: Callable[[], None]) -> Path:
        manifest = read_manifest(built)
        # Staged here, because a rename cannot cross from the state's mount to the outbox's.
        staging, target = self.path / ".staging", self.path / str(manifest.version)
        self._make()
        shutil.rmtree(staging, ignore_errors=True)
        try:
            _move_tree(built, staging, manifest.files, heartbeat)
            for path in [*staging.rglob("*"), staging]:
                path.chmod(0o755 if path.is_dir() else 0o644)
                sync(path)
            staging.rename(target)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        sync(self.path)
        return target

    def point_latest(self, version: int) -> None:
        if not (self.path / str(version)).is_dir():
            raise LookupError(f"{self.path / str(version)} is no longer there")
        link = self.path / ".latest"
        link.unlink(missing_ok=True)
        link.symlink_to(str(version))
        link.replace(self.path / "latest")
        sync(self.path)

    def published_by(self, job_id: int, created_at: str) -> Path | None:
        """The version that this job renamed into place before it could record that, if any."""
        if not (versions := self.versions()):
            return None
        folder = self.path / str(versions[-1])
        try:
            job = read_manifest(folder).job
        except (OSError, ValueError):
            return None
        return folder if job == PublishingJob(job_id, created_at) else None

    def failure_note(self, job_id: int) -> Path:
        return self.path / f"failed-{job_id}.txt"

    def explain(
        self, job_id: int, source: str, stage: str, failure: Failure, log: Path | None
    ) -> None:
        lines = [
            f"Job {job_id} failed: {printable(source)}",
            "",
            f"Stage:     {stage}",
            f"Cause:     {public(failure.message)}",
            f"Next step: {public(failure.hint)}",
        ]
        if log:
            lines.append(f"Log:       {log}")
        lines += ["", *phrases.another_try(job_id, stage)]
        if any(WITHHELD in line for line in lines):
            lines.append(f"{WITHHELD} stands for text from the samples; see `onnxd show {job_id}`.")
        self._make()
        replace_text(self.failure_note(job_id), "\n".join(lines) + "\n")
