"""Tell when a drop is whole: its files hold still, nobody writes them, and no part is missing."""

import fcntl
import hashlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil
import structlog

from onnxd.inbox.group import Group
from onnxd.inbox.listing import Listing

log = structlog.get_logger()

_NETWORK = ("nfs", "cifs", "smb", "fuse.", "9p", "ceph", "lustre", "gpfs", "beegfs", "virtiofs")


def fingerprint(listing: Listing, group: Group) -> str:
    stamps = sorted((path, tuple(listing.files[path])) for path in group.files)
    return hashlib.sha256(repr(stamps).encode()).hexdigest()


def has_writer(path: Path) -> bool:
    """Linux refuses a read lease while any process has the file open for writing.

    A lease needs the file's owner or CAP_LEASE; without one, only stillness tells. The caller
    must ignore SIGIO, which a writer that opens the file during the lease would send.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return False
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        # Network file systems refuse leases in the same words when they hold no delegation.
        return isinstance(error, BlockingIOError) and not on_network(path)
    finally:
        os.close(descriptor)
    return False


def on_network(path: Path) -> bool:
    partitions = psutil.disk_partitions(all=True)
    mounts = [mount for mount in partitions if path.is_relative_to(mount.mountpoint)]
    nearest = max(mounts, key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.startswith(_NETWORK)


@dataclass
class _Wait:
    state: object
    since: float
    reason: str | None = None


class Settler:
    def __init__(self, settle_seconds: float, grace_seconds: float) -> None:
        self.settle, self.grace = settle_seconds, max(grace_seconds, settle_seconds)
        self.waiting: dict[str, _Wait] = {}
        self.settling = False
        # The files that had no writer in this scan. A folder's models share many files.
        self._closed: set[str] = set()

    def ready(self, listing: Listing, changed: list[Group], now: float) -> Iterator[Group]:
        """Yield those of the changed drops that are whole."""
        before, self.waiting, self.settling = self.waiting, {}, False
        held: set[str] = set()
        self._closed = set()
        for group in changed:
            source = group.drop.source
            around = [
                listing.partial.get(path) or listing.files[path]
                for path in (*group.arriving, *group.nearby)
            ]
            state = fingerprint(listing, group), hash(tuple(around))
            wait = before.get(source)
            if wait is None or wait.state != state:
                wait = _Wait(state, now, wait.reason if wait else None)
            settling = now - wait.since < self.settle
            self.settling |= settling
            reason = None if settling else self._obstacle(listing, group, now - wait.since)
            if reason and reason != wait.reason:
                log.info("waiting", source=source, reason=reason)
                wait.reason = reason
            self.waiting[source] = wait  # Also if it is whole, in case it cannot be taken yet.
            # A checkpoint waits a little for earlier ones, so that they are queued in order.
            is_behind = group.drop.model in held and now - wait.since < 2 * self.settle
            self.settling |= is_behind
            if settling or reason or is_behind:
                held.add(group.drop.model)
            else:
                yield group

    def _obstacle(self, listing: Listing, group: Group, still: float) -> str | None:
        if still < self.grace and group.missing:
            return f"it lacks {', '.join(group.missing)}"
        if still < self.grace and group.arriving:
            return f"{group.arriving[0]} is still arriving"
        nearby = group.nearby if still < self.grace else ()
        for path in {*group.files, *group.arriving, *nearby} - self._closed:
            listed = listing.files.get(path) or listing.partial[path]
            if listed.inode and has_writer(listing.root / path):
                return f"{path} is open for writing"
            self._closed.add(path)
        return None
