"""The daemon's side of one order: send its files, record its events, and fetch what it has made."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import get_args

import structlog

from onnxd.executors.stages import CancelledError, Stages
from onnxd.fleet import files
from onnxd.fleet.link import Lease, LostError
from onnxd.fleet.protocol import Blob, Ended, Entered, Event, Failed, Order, Timed
from onnxd.messages import PREVIOUS, StageError, wire
from onnxd.store import disk
from onnxd.store.progress import Place

log = structlog.get_logger()

# By its name in the job's folder: where each file is on this machine, and its digest.
Files = Mapping[str, tuple[Path, str]]


class RemoteError(StageError):
    """A failure that ends the job, with where it happened."""

    def __init__(self, failed: Failed, log: Path | None) -> None:
        super().__init__(failed.failure.kind, failed.failure.message, failed.failure.hint)
        self.place, self.log = failed.place, log


class RemoteCall:
    def __init__(self, stages: Stages, lease: Lease, provider: str) -> None:
        self._stages, self._lease, self._provider = stages, lease, provider

    def run(self, order: Order, inputs: Files, output_prefixes: tuple[str, ...]) -> Ended:
        """The worker may send back only logs, and files whose names start with a given prefix."""
        self._send(inputs)
        self._lease.call("begin", wire.dumps(order))
        ended = self._follow()
        if ended.fault:
            raise LostError(f"the worker {self._lease.name} failed: {ended.fault}")
        if stray := [
            name for name in ended.files if not name.startswith((*output_prefixes, "logs/"))
        ]:
            raise LostError(
                f"the worker {self._lease.name} sent {stray[0]}, which was not asked for"
            )
        self._fetch(ended.files)
        if ended.failed:
            raise RemoteError(ended.failed, self._log(ended.failed))
        return ended

    def _enter(self, place: Place, progress: str = "", waiting: bool = False) -> None:
        label = f"on {self._lease.name} {progress}".strip()
        if not self._stages.progress.enter(self._stages.job.id, place, label, waiting):
            raise CancelledError

    def _send(self, inputs: Files) -> None:
        digests = {name: digest for name, (_, digest) in inputs.items()}
        lacking = self._lease.call("place", digests)
        if not lacking:
            return
        self._enter(Place("send", self._provider))
        sources = {digest: path for path, digest in (inputs[name] for name in lacking)}
        sizes = {digest: path.stat().st_size for digest, path in sources.items()}
        for chunk in files.chunks(sizes):
            pieces = [
                (digest, offset, files.read_piece(sources[digest], offset, length))
                for digest, offset, length in chunk
            ]
            self._lease.call("receive", pieces)
        log.info("sent", worker=self._lease.name, files=len(sizes), bytes=sum(sizes.values()))
        damaged = self._lease.call("place", {name: digests[name] for name in lacking})
        # The previous version's files may have been edited in the outbox. That only prevents the
        # comparison with that version.
        if damaged := [name for name in damaged if not name.startswith(PREVIOUS)]:
            raise LostError(f"{damaged[0]} reached {self._lease.name} with another digest")

    def _follow(self) -> Ended:
        progress, job_id = self._stages.progress, self._stages.job.id
        while True:
            events: list[Event] = [
                wire.loads(text, *get_args(Event)) for text in self._lease.call("events")
            ]
            for item in events:
                match item:
                    case Entered():
                        self._enter(item.place, item.progress, item.waiting)
                    case Timed():
                        progress.record_stage(job_id, item.place, item.seconds, item.outcome)
                    case Failed():
                        progress.record_failure(job_id, item.place, item.failure, self._log(item))
                    case Ended():
                        return item

    def _log(self, failed: Failed) -> Path | None:
        return self._target(f"logs/{failed.log}") if failed.log else None

    def _target(self, name: str) -> Path:
        """Where a fetched file goes. Logs get a folder per worker, as their numbers may clash."""
        if name.startswith("logs/"):
            name = name.replace("logs/", f"logs/{self._lease.name}/", 1)
        return files.inside(self._stages.folder, name)

    def _fetch(self, blobs: Mapping[str, Blob]) -> None:
        self._enter(Place("fetch", self._provider))
        sizes = {name: blob.size for name, blob in blobs.items()}
        total = sum(sizes.values())
        self._stages.check_size("It has made", total)
        disk.require_room(self._stages.folder, total)
        digests = {name: hashlib.sha256() for name in blobs}
        for chunk in files.chunks(sizes):
            for (name, offset, _), data in zip(chunk, self._lease.call("send", chunk), strict=True):
                digests[name].update(data)
                files.write_piece(self._target(name), offset, data)
        log.info("fetched", worker=self._lease.name, files=len(sizes), bytes=total)
        for name, blob in blobs.items():
            if digests[name].hexdigest() != blob.digest:
                raise LostError(f"{name} came from {self._lease.name} with another digest")
