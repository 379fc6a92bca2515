"""What becomes of a job: published, failed, cancelled, or back in the queue after a fault."""

import errno
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from pathlib import Path
from sqlite3 import SQLITE_FULL

import structlog
from sqlalchemy.exc import OperationalError

from onnxd.config import Config
from onnxd.executors.stage_cache import StageCache
from onnxd.executors.stages import CancelledError, Stages
from onnxd.jobs.builder import VersionBuilder
from onnxd.jobs.dispatch import Dispatcher
from onnxd.messages import Failure, Manifest, Result, StageError, own_fault
from onnxd.outbox.manifest import read_manifest
from onnxd.outbox.publish import ModelFolder
from onnxd.store import disk, history
from onnxd.store.progress import Place
from onnxd.store.queue import Job, Queue
from onnxd.store.results import Published, regression_among
from onnxd.store.tables import File
from onnxd.versions import promotion

log = structlog.get_logger()

MAX_INTERRUPTIONS = 25
_RETRY_FULL_SECONDS = 600


class StoppedError(Exception):
    """The daemon is stopping, or its fleet is away; the job is not to blame."""


class Lifecycle:
    def __init__(
        self, config: Config, queue: Queue, dispatcher: Dispatcher, heartbeat: Callable[[], None]
    ) -> None:
        self.config, self.queue = config, queue
        self.dispatcher, self.heartbeat = dispatcher, heartbeat
        self.failed = 0
        # Set when a job may have ended, so that an idle loop need not ask the database.
        self.ended = threading.Event()
        self.ended.set()
        # For each job that filled a disk: the folder, its free bytes then, and when to try again.
        self._out_of_room: dict[int, tuple[Path, int, float]] = {}

    def _outbox(self, job: Job) -> ModelFolder:
        return ModelFolder(self.config.paths.outbox, job.drop.model)

    def recover(self, active: Collection[int]) -> None:
        """Finish or requeue the jobs that are marked as running, but are not `active`."""
        for job in self.queue.running():
            if job.id in active:
                continue
            outbox = self._outbox(job)
            outbox.sweep()
            if folder := outbox.published_by(job.id, job.created_at):
                self._record(job, folder)
            elif job.id in self._out_of_room:
                self.queue.requeue(job.id)
            elif job.interruptions < MAX_INTERRUPTIONS:
                self.queue.requeue(job.id, interrupted=True)
            else:
                message = (
                    f"It was interrupted {job.interruptions + 1} times, by the daemon's death or "
                    "an input/output error."
                )
                hint = "Look in the journal for the cause, such as too little memory."
                self._fail(job, Place("recover"), Failure("interrupted", message, hint), None, [])

    def claim(self, only: Collection[int], busy: Collection[str]) -> Job | None:
        for job_id, (folder, room, until) in list(self._out_of_room.items()):
            roomier = disk.free_bytes(folder) > room + disk.RESERVE_BYTES
            if (
                roomier
                or time.monotonic() > until
                or not self.queue.progress.is_in(job_id, "queued")
            ):
                del self._out_of_room[job_id]
        return self.queue.claim(list(self._out_of_room), only, busy)

    @property
    def waiting_for_room(self) -> str | None:
        for job_id, (folder, room, _) in self._out_of_room.items():
            return f"the disk of {folder} is full: job {job_id} needs over {room / 1e6:,.0f} MB"
        return None

    def run(self, job: Job) -> None:
        """Run the job to its end. A disk fault is raised, and leaves the job for `recover`."""
        stages = Stages(job, self.config, self.queue.progress, self.heartbeat)
        results: list[Result] = []
        structlog.contextvars.bind_contextvars(job=job.id, model=job.drop.model, stage="start")
        log.info("started", source=job.drop.source)
        try:
            builder = VersionBuilder(stages, self.queue, results)
            self.dispatcher.run(builder)
            folder = builder.publish()
        except StoppedError:
            self.queue.requeue(job.id)
            log.info("requeued")
        except CancelledError:
            stages.cache.forget(with_work=True)
            log.info("cancelled")
        except Exception as error:
            if self._is_storage_fault(error, stages):
                raise
            unpublished = [
                replace(result, status="passed") if result.status == "published" else result
                for result in results
            ]
            hint = "Check the permissions of the state and outbox folders, and the model's name."
            self._fail(job, stages.place, as_failure(error, hint), stages.log, unpublished)
        else:
            self._record(job, folder)
        finally:
            structlog.contextvars.clear_contextvars()

    def _is_storage_fault(self, error: Exception, stages: Stages) -> bool:
        paths, code = self.config.paths, getattr(error, "errno", None)
        # The database may be the first to meet the full disk, as it records the stage.
        if isinstance(error, OperationalError) and error.orig.sqlite_errorcode == SQLITE_FULL:  # type: ignore[union-attr]
            code = errno.ENOSPC
        if code in disk.FULL:
            stages.cache.forget(with_work=True)
            folder = min(paths.state, paths.outbox, key=disk.free_bytes)
            until = time.monotonic() + _RETRY_FULL_SECONDS
            self._out_of_room[stages.job.id] = folder, disk.free_bytes(folder), until
        is_temporary = code in (*disk.FULL, errno.EROFS, errno.EIO, errno.ESTALE)
        blocked = isinstance(error, OSError) and disk.obstacle(paths)
        return bool(is_temporary or blocked or isinstance(error, OperationalError))

    def _fail(
        self, job: Job, place: Place, failure: Failure, log_file: Path | None, results: list[Result]
    ) -> None:
        if not self.queue.progress.is_in(job.id, "running"):
            return
        StageCache(self.config.paths.job(job.id)).forget(with_work=False)
        if failure.command:
            failure = replace(failure, hint=f"{failure.hint} To reproduce it: {failure.command}")
        self.explain(job, place, failure, log_file)
        self.queue.fail(job.id, place, failure, log_file, results)
        self.ended.set()

    def explain(self, job: Job, place: Place, failure: Failure, log_file: Path | None) -> None:
        self.failed += 1
        try:
            self._outbox(job).explain(job.id, job.drop.source, place.stage, failure, log_file)
        except OSError as error:
            log.error("cannot write the failure's note", error=str(error))
        log.error(
            "failed", job=job.id, stage=place.stage, cause=failure.message, next_step=failure.hint
        )

    def _record(self, job: Job, folder: Path) -> None:
        outbox, manifest, engine = self._outbox(job), read_manifest(folder), self.queue.engine
        scores = history.scores_of(engine, job.id)
        rivals = history.rivals(engine, job.drop.model, job.id, outbox.versions())
        revisions = list(promotion.revisions(manifest, scores, rivals, outbox))
        published = replace(_published(folder, manifest), revisions=revisions)
        outbox.failure_note(job.id).unlink(missing_ok=True)
        StageCache(self.config.paths.job(job.id)).forget(with_work=True)
        self.queue.succeed(job, published, outbox.point_latest)
        self.ended.set()
        winners = {
            result.provider: f"{result.variant}: {result.reason}"
            for result in published.results
            if result.status == "published"
        }
        log.bind(**winners).info("published", job=job.id, stage="publish", path=str(folder))
        if loss := regression_among(published.changes):
            log.warning("regression", job=job.id, stage="publish", loss=loss, held=published.held)
        if self.queue.latest.has_passed_over(job.id):
            step = f"To serve it, run `onnxd rollback {job.drop.model} {folder.name}`."
            log.warning("its weights were rolled back", job=job.id, stage="publish", next_step=step)
        for revision in revisions:
            revised = log.bind(job=revision.job_id, stage="publish")
            if revision.regression:
                revised.warning("regression", loss=revision.regression, held=revision.held)
            else:
                revised.info("no longer held")


def _published(folder: Path, manifest: Manifest) -> Published:
    """A version's record, read from its manifest alone, since nothing else survives a crash."""
    files: list[File] = []
    for artifact, entry in manifest.artifacts.items():
        bundle = manifest.bundle(artifact)
        digests = manifest.files_of(bundle) | manifest.files_of(bundle.in_ort_format())
        recipe = [asdict(step) for step in entry.recipe]
        files += [File(name, sha, artifact, entry.variant, recipe) for name, sha in digests.items()]
    environment = dict.fromkeys(result.provider for result in manifest.results) | {
        name: {"hardware": hardware, "versions": manifest.provider_versions[name]}
        for name, hardware in manifest.hardware.items()
    }
    return Published(folder, manifest.results, manifest.changes, files, environment, manifest.held)


def as_failure(error: Exception, storage_hint: str) -> Failure:
    if isinstance(error, StageError):
        return error.failure
    if isinstance(error, OSError):
        return Failure("storage", str(error), storage_hint)
    log.exception("onnxd itself failed")
    return own_fault(error, "The daemon's log")
