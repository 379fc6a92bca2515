"""Remove what `[retention]` no longer keeps. `latest` always stays, with its snapshot."""

import shutil
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

from sqlalchemy import Engine

from onnxd.config import Config
from onnxd.inbox.pool import FilePool
from onnxd.outbox.publish import ModelFolder
from onnxd.store import expiry


def prune(
    config: Config, engine: Engine, model: str | None = None, dry_run: bool = False
) -> list[Path]:
    """Prune one model or all, and return what went."""
    paths, count, days = config.paths, config.retention.versions, config.retention.days
    removed, trash = [], paths.state / "jobs" / ".removed"
    before = (datetime.now(UTC) - timedelta(days=min(days, 1e5))).isoformat()
    for job_id, name, version in expiry.old_versions(engine, count, model):
        outbox = ModelFolder(paths.outbox, name)
        if version != outbox.latest() and paths.outbox.is_dir():
            removed.append(outbox.path / str(version))
            if not dry_run:
                outbox.remove(version)
                expiry.forget_version(engine, job_id)
    for job_id, name in expiry.old_jobs(engine, count, before, model):
        if not dry_run:
            # Moved while the row is locked, so that `retry` cannot queue a job without files.
            with expiry.forgetting_folder(engine, job_id) as still_finished:
                if not still_finished:
                    continue
                trash.mkdir(parents=True, exist_ok=True)
                if paths.job(job_id).exists():
                    paths.job(job_id).rename(trash / str(job_id))
                if len(name.encode()) < 256:
                    ModelFolder(paths.outbox, name).failure_note(job_id).unlink(missing_ok=True)
        removed.append(paths.job(job_id))
    if not model:
        caches = _older_than(paths.timing_cache, days)
        removed += caches
        if not dry_run:
            for cache in caches:
                cache.unlink()
            for staging in _older_than(paths.submitted, 1):  # A `submit` was killed as it copied.
                shutil.rmtree(staging, ignore_errors=True)
    if not dry_run:
        shutil.rmtree(trash, ignore_errors=True)
        if removed or not model:
            FilePool(paths.stored_files).prune()
    return removed


def _older_than(folder: Path, days: float) -> list[Path]:
    cutoff = time.time() - days * 86400
    return [path for path in folder.glob("*") if path.stat().st_mtime < cutoff]
