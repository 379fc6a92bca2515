"""Turn what has settled in the inbox into queued jobs."""

from __future__ import annotations

import shutil
import time
from collections.abc import Callable

import structlog

from onnxd.inbox import snapshot
from onnxd.inbox.group import Group, find_drops
from onnxd.inbox.listing import Listing, list_inbox
from onnxd.inbox.settle import Settler, fingerprint
from onnxd.messages import SNAPSHOT, StageError
from onnxd.pipeline.job import Pipeline, job_folder
from onnxd.store.queue import Place

log = structlog.get_logger()


class Intake:
    def __init__(
        self, pipeline: Pipeline, grace_seconds: float, on_queued: Callable[[], None]
    ) -> None:
        self.pipeline, self.config, self.queue = pipeline, pipeline.config, pipeline.queue
        self._settler = Settler(self.config.inbox.settle_seconds, grace_seconds)
        self._seen = self.queue.fingerprints()
        self._on_queued = on_queued
        self._quiet_at: int | None = None
        self._mentioned: set[str] = set()
        # Whether any drop is not queued yet, and whether one is about to be.
        self.waiting = self.settling = False

    def scan(self) -> None:
        listing = list_inbox(self.config.paths.inbox, self.config.inbox.ignore)
        state = hash(tuple(listing.files.items()))
        if state == self._quiet_at:
            return
        groups = find_drops(listing)
        changed = [g for g in groups if self._seen.get(g.drop.source) != fingerprint(listing, g)]
        taken = [
            self._take(listing, g) for g in self._settler.ready(listing, changed, time.monotonic())
        ]
        self.waiting = len(changed) > sum(taken)
        self.settling = self._settler.settling
        self._quiet_at = None if changed else state
        self._mention_leftovers(listing, groups)

    def _mention_leftovers(self, listing: Listing, groups: list[Group]) -> None:
        """Say once what is not part of any drop, so that silence is never the only answer."""
        used = {path.partition("/")[0] for group in groups for path in group.files}
        unused = {path.partition("/")[0] for path in listing.files} - used
        if names := sorted(unused - self._mentioned):
            log.info("not a model, so left alone", names=names[:5], count=len(names))
        if names := sorted(set(listing.unreadable) - self._mentioned):
            log.warning(
                "cannot be listed: check its name, or run chmod a+rX on it", names=names[:5]
            )
        self._mentioned = unused | set(listing.unreadable)

    def _take(self, listing: Listing, group: Group) -> bool:
        """Snapshot and queue a drop. False means that it changed meanwhile."""
        staging, stamp = self.config.paths.state / "incoming", fingerprint(listing, group)
        files: dict[str, str] = {}
        failure = None

        def keep(job_id: int) -> None:
            folder = job_folder(self.config, job_id)
            shutil.rmtree(folder, ignore_errors=True)  # From a job that was never committed.
            folder.mkdir(parents=True)
            staging.rename(folder / SNAPSHOT)

        try:
            shutil.rmtree(staging, ignore_errors=True)
            try:
                files = snapshot.take_snapshot(listing, group, staging)
            except StageError as error:
                failure = error.failure
            digest = None if failure else snapshot.drop_digest(files)
            job = self.queue.offer(group.drop, stamp, digest, files, keep)
        except snapshot.DropChangedError:
            return False
        except OSError as error:
            log.error("cannot take a snapshot", source=group.drop.source, error=str(error))
            self.pipeline.failed += 1
            return True  # It is still unseen, so the next timed scan starts over with it.
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self._seen[group.drop.source] = stamp
        if job and failure:
            self.pipeline.fail(job, Place("snapshot"), failure, None, [])
        elif job:
            log.info(
                "queued", job=job.id, stage="snapshot", model=job.drop.model, source=job.drop.source
            )
            self._on_queued()
        return True
