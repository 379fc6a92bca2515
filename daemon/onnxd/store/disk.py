"""Tell a fault of the disks, which pauses the queue, from a fault of a job."""

import errno
import os
import shutil
import tempfile
from pathlib import Path

from onnxd.config import Paths
from onnxd.files import sync
from onnxd.messages import SNAPSHOT
from onnxd.store import reading

# Left free, so that the database can still record what happened.
RESERVE_BYTES = 32_000_000
_RESERVE_INODES = 64
FULL = (errno.ENOSPC, errno.EDQUOT)


def make_folders(paths: Paths) -> None:
    paths.inbox.mkdir(parents=True, exist_ok=True)
    # After the first start, a missing outbox means a disk that is not mounted.
    if not (paths.state / reading.FILE).exists():
        paths.outbox.mkdir(parents=True, exist_ok=True)


def free_bytes(folder: Path) -> int:
    """0 on a disk that has too few inodes left for a job."""
    return 0 if _lacks_inodes(folder) else shutil.disk_usage(folder).free


def _lacks_inodes(folder: Path) -> bool:
    status = os.statvfs(folder)  # Some file systems do not count inodes.
    return bool(status.f_files) and status.f_favail < _RESERVE_INODES


def require_room(folder: Path, needed: int = 0) -> None:
    if free_bytes(folder) < RESERVE_BYTES + needed:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder))


def check_complaint(job_folder: Path, blames_disk: bool) -> None:
    """Raise OSError if a full disk caused a worker's failure. `blames_disk` is not trusted."""
    require_room(job_folder)
    if blames_disk:
        # The worker may have removed the copy of the model that did not fit.
        require_room(job_folder, 2 * total_bytes(job_folder / SNAPSHOT))
        with tempfile.TemporaryFile(dir=job_folder) as probe:  # For quotas, and inodes.
            probe.write(bytes(1 << 20))


def place_snapshot(staging: Path, job_folder: Path) -> None:
    shutil.rmtree(job_folder, ignore_errors=True)  # From a job that was never committed.
    job_folder.parent.mkdir(0o750, exist_ok=True)
    job_folder.mkdir()
    staging.rename(job_folder / SNAPSHOT)
    sync(job_folder)
    sync(job_folder.parent)


def total_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def obstacle(paths: Paths) -> str | None:
    """Why no job could finish now."""
    for name, folder in (("state folder", paths.state), ("outbox", paths.outbox)):
        if not folder.is_dir():
            return f"the {name} {folder} is missing; mount or create it"
        if (free := free_bytes(folder)) < RESERVE_BYTES:
            left = "no inodes" if _lacks_inodes(folder) else f"{free / 1e6:.0f} MB"
            return f"the disk of the {name} {folder} is full ({left} free)"
        # The mode counts too, since root may write where its owner meant nobody to.
        if not os.access(folder, os.W_OK | os.X_OK) or not folder.stat().st_mode & 0o222:
            return f"the {name} {folder} is read-only for this user"
    return None
