"""Turn what has settled in the inbox into queued jobs."""

import errno
import functools
import shutil
import time
from collections import Counter
from collections.abc import Callable

import structlog

from onnxd.files import listing_digest
from onnxd.inbox import consume, order, snapshot
from onnxd.inbox.group import Group, find_drops
from onnxd.inbox.listing import DropChangedError, Listing, list_inbox
from onnxd.inbox.pool import FilePool
from onnxd.inbox.settle import Settler, fingerprint
from onnxd.jobs import positions, upgrades
from onnxd.jobs.lifecycle import Lifecycle
from onnxd.messages import SNAPSHOT, Drop, Failure, StageError, private
from onnxd.outbox.publish import ModelFolder
from onnxd.store import disk
from onnxd.store.progress import Place
from onnxd.store.queue import Job

log = structlog.get_logger()

_TRANSIENT_ERRNOS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)
_MAX_RETRIES = 60


class Intake:
    def __init__(
        self, lifecycle: Lifecycle, grace_seconds: float, on_queued: Callable[[], None]
    ) -> None:
        self.lifecycle, self.config, self.queue = lifecycle, lifecycle.config, lifecycle.queue
        self._settler = Settler(self.config.inbox.settle_seconds, grace_seconds)
        self._seen = self.queue.seen.fingerprints()
        self._seen_by_other_releases = self.queue.seen.by_other_releases()
        self._pool = FilePool(self.config.paths.stored_files)
        self._staging = self.config.paths.state / "incoming"
        self._listing = Listing(self.config.paths.inbox)
        self._on_queued = on_queued
        self._quiet_at: int | None = None
        self._mentioned: set[str] = set()
        self._stuck: set[str] = set()
        # The checkpoints that the last scan saw and did not take, as they were listed then.
        self._untaken: dict[str, tuple[Listing, Group]] = {}
        self._retries: Counter[str] = Counter()
        # Whether any drop is not queued yet, and whether one is about to be.
        self.waiting = self.settling = False
        self.obstacle: str | None = None

    def scan(self) -> None:
        inbox, max_files = self.config.inbox, self.config.limits.drop_files
        listing = list_inbox(self.config.paths.inbox, inbox.ignore, inbox.link_targets, max_files)
        self._listing = listing
        state = hash(tuple(listing.files.items()))
        if state == self._quiet_at and not inbox.consume:
            return
        groups = find_drops(listing)
        changed, unchanged = [], set[str]()
        for group in groups:
            if self._seen.get(group.drop.source) == fingerprint(listing, group):
                unchanged.add(group.drop.source)
            else:
                changed.append(group)
        self._confirm(unchanged)
        ready = list(self._settler.ready(listing, changed, time.monotonic()))
        self._record_lost(listing, changed)
        obstacles, taken = [], 0
        for group in ready:
            try:
                if self._take(listing, group):
                    taken += 1
            except OSError as error:
                obstacles.append(self._explain(listing, group, error))
        self.obstacle = next(iter(obstacles), None)
        self.waiting = len(changed) > taken
        self.settling = self._settler.settling
        self._quiet_at = None if changed else state
        self._mention_leftovers(listing, groups)
        if inbox.consume:
            self._consume(listing, groups)

    def _confirm(self, unchanged: set[str]) -> None:
        if sources := unchanged & self._seen_by_other_releases:
            self.queue.seen.confirm(sources)
            self._seen_by_other_releases -= sources

    def _is_regrouped(self, listing: Listing, drop: Drop, files: dict[str, str]) -> bool:
        """Whether the drop's files differ only because an upgrade groups them differently.

        Such a drop gets no job, since a job would move `latest`.
        """
        source = drop.source
        if source not in self._seen_by_other_releases:
            return False
        if not (before := self.queue.seen.last_taken(source)):
            return False
        rolled_back_ns = 0
        if self.queue.latest.is_chosen(drop.model):
            rolled_back_ns = ModelFolder(self.config.paths.outbox, drop.model).latest_moved_ns()
        if not upgrades.is_same_drop(listing, files, before, rolled_back_ns):
            return False
        if names := sorted(files.keys() - before.files.keys()):
            event = "not built again, although this release would use more files"
            log.info(event, source=source, names=names[:5], next_step="`onnxd submit` builds it")
        return True

    def _offer(
        self,
        listing: Listing,
        group: Group,
        stamp: str,
        files: dict[str, str],
        refusal: Failure | None,
    ) -> Job | None:
        """Queue the drop with the staged snapshot, or record the `refusal` as its failure."""

        def keep(job: Job) -> None:
            if refusal:
                self.lifecycle.explain(job, Place("snapshot"), refusal, None)
            else:
                disk.place_snapshot(self._staging, self.config.paths.job(job.id))

        source = group.drop.source
        digest = None if refusal else listing_digest(files)
        written = order.written(listing, source, group.files)
        place = functools.partial(positions.place, source, files, written, self._is_there)
        job = self.queue.offer(group.drop, stamp, digest, files, keep, refusal, place, written)
        if refusal:
            self.lifecycle.ended.set()
        return job

    def _is_there(self, source: str) -> bool:
        """A checkpoint that onnxd itself has removed is no sign of a new run."""
        return self.config.inbox.consume or self._listing.holds(source)

    def _record_lost(self, listing: Listing, changed: list[Group]) -> None:
        """Record a failure for each checkpoint that was deleted before it could be copied."""
        for source, (then, group) in self._untaken.items():
            checkpoint_files = group.files - group.lasting
            if listing.holds(source) or order.is_renamed(checkpoint_files, then, listing):
                continue
            hint = "Have the trainer keep more checkpoints, or lower inbox.settle_seconds."
            lost = Failure("lost", f"{source} was deleted before it could be copied.", hint)
            self._offer(then, group, "", {}, lost)
        self._untaken = {
            group.drop.source: (listing, group)
            for group in changed
            if any(order.progress(group.drop.source)) and group.files - group.lasting
        }

    def _explain(self, listing: Listing, group: Group, error: OSError) -> str:
        if error.errno not in disk.FULL:
            return f"cannot take a snapshot of {group.drop.source}: {error}"
        return (
            f"the disk of {self.config.paths.state} is full: {group.drop.source} needs "
            f"{(snapshot.size(listing, group) + disk.RESERVE_BYTES) / 1e6:,.0f} MB"
        )

    def _consume(self, listing: Listing, groups: list[Group]) -> None:
        users = Counter(path for group in groups for path in group.files)
        for group in groups:
            source, stamp = group.drop.source, fingerprint(listing, group)
            if self._seen.get(source) != stamp or stamp in self._stuck:
                continue
            job_id = self.queue.seen.published_copy(source)
            if not job_id or not (self.config.paths.job(job_id) / SNAPSHOT).is_dir():
                continue
            if not listing.is_unchanged(group.files):  # The listing may be minutes old.
                continue
            users.subtract(group.files)
            unshared = [path for path in group.files - group.lasting if not users[path]]
            try:
                # The model first: without its options or samples it would be a new drop.
                consume.remove(listing, sorted(unshared, key=lambda path: path != source))
                log.info("consumed", job=job_id, stage="consume", source=source)
            except OSError as error:
                self._stuck.add(stamp)
                log.warning("cannot be consumed", source=source, cause=error.strerror)

    def _mention_leftovers(self, listing: Listing, groups: list[Group]) -> None:
        """Log, once, each file that is unreadable or not part of any drop."""
        used = {path.partition("/")[0] for group in groups for path in group.files}
        unused = {path.partition("/")[0] for path in listing.files} - used
        if names := sorted(unused - self._mentioned):
            log.info("no model yet, so left alone", names=names[:5], count=len(names))
        if names := sorted(set(listing.unreadable) - self._mentioned):
            log.warning(
                "cannot be listed: check its name, or run chmod a+rX on it", names=names[:5]
            )
        near_misses = {path for group in groups for path in group.drop.unused}
        if names := sorted(near_misses - self._mentioned):
            log.warning("looks meant for onnxd, and is not used", names=names[:5], count=len(names))
        self._mentioned = unused | near_misses | set(listing.unreadable)

    def _take(self, listing: Listing, group: Group) -> bool:
        """Snapshot and queue a drop. False means that it changed meanwhile."""
        paths, stamp, staging = self.config.paths, fingerprint(listing, group), self._staging
        source = group.drop.source
        files: dict[str, str] = {}
        refusal = job = None
        try:
            shutil.rmtree(staging, ignore_errors=True)
            try:
                snapshot.check(listing, group, self.config.limits)
                disk.require_room(paths.state, snapshot.size(listing, group))
                files = snapshot.take_snapshot(listing, group, staging, self._pool)
            except DropChangedError:
                return False
            except StageError as error:
                refusal = error.failure
            except OSError as error:
                is_state_fault = str(error.filename).startswith(str(staging))
                if error.errno in disk.FULL or (
                    is_state_fault and error.errno != errno.ENAMETOOLONG
                ):
                    raise
                # Retry a network folder's transient errors. One that persists fails the drop.
                self._retries[stamp] += 1
                if error.errno in _TRANSIENT_ERRNOS and self._retries[stamp] < _MAX_RETRIES:
                    return False
                hint = "Check the disk or the share that holds the inbox."
                refusal = Failure(
                    "unreadable",
                    f"It cannot be copied: {error.strerror}, at {private(error.filename)}.",
                    hint,
                )
            if self._is_regrouped(listing, group.drop, files):
                self.queue.seen.remember(source, stamp, listing_digest(files))
            else:
                job = self._offer(listing, group, stamp, files, refusal)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        self._seen[source] = stamp
        self._seen_by_other_releases.discard(source)
        self._untaken.pop(source, None)
        if job and not refusal:
            parts = {"samples": job.drop.samples, "options": job.drop.options}
            given_parts = {part: path for part, path in parts.items() if path}
            log.info(
                "queued",
                job=job.id,
                stage="snapshot",
                model=job.drop.model,
                source=source,
                **given_parts,
            )
            self._on_queued()
        return True
