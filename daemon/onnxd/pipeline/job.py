"""One job from its snapshot to its version: export, search each provider, prove, publish."""

from __future__ import annotations

import hashlib
import json
import platform
import shutil
import threading
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import structlog

from onnxd import __version__
from onnxd import messages as m
from onnxd.config import Config, ConfigError, Options, load_options
from onnxd.executors import Executor, StoppedError
from onnxd.messages import SNAPSHOT, WORK, Failure, StageError
from onnxd.outbox.manifest import read_manifest
from onnxd.outbox.publish import ModelFolder
from onnxd.pipeline import plans
from onnxd.pipeline.effort import EFFORTS
from onnxd.pipeline.providers import Providers
from onnxd.pipeline.search import Search, plan_from
from onnxd.pipeline.steps import Steps
from onnxd.pipeline.version import Version
from onnxd.store.queue import Job, Place, Queue, now
from onnxd.store.tables import Result

log = structlog.get_logger()


def job_folder(config: Config, job_id: int) -> Path:
    return config.paths.state / "jobs" / str(job_id)


class Pipeline:
    def __init__(
        self, config: Config, queue: Queue, executor: Executor, quiet: threading.Lock
    ) -> None:
        self.config, self.queue, self.executor, self.quiet = config, queue, executor, quiet
        self.providers = Providers(config, executor)
        self.failed = 0

    def _outbox(self, job: Job) -> ModelFolder:
        return ModelFolder(self.config.paths.outbox, job.drop.model)

    def recover(self) -> None:
        """Settle the jobs that a dead daemon left running."""
        for job in self.queue.running():
            if folder := self._outbox(job).published_by(job.id, job.created_at):
                self._record(job, folder)
            else:
                self.queue.requeue(job.id)

    def run(self, job: Job) -> None:
        folder = job_folder(self.config, job.id)
        steps = Steps(
            job, folder, self.queue, self.executor, self.quiet, self.config.limits.stage_seconds
        )
        results: list[Result] = []
        structlog.contextvars.bind_contextvars(job=job.id, model=job.drop.model, stage="start")
        log.info("started", source=job.drop.source)
        try:
            for name in (WORK, "logs"):
                shutil.rmtree(folder / name, ignore_errors=True)
                (folder / name).mkdir(parents=True)
            self._record(job, self._publish(steps, results))
        except StoppedError:
            self.queue.requeue(job.id)
            log.info("requeued")
        except Exception as error:
            unpublished = [
                replace(r, status="passed") if r.status == "published" else r for r in results
            ]
            self.fail(job, steps.place, _failure(error), steps.log, unpublished)
        finally:
            structlog.contextvars.clear_contextvars()

    def fail(
        self, job: Job, place: Place, failure: Failure, log_file: Path | None, results: list[Result]
    ) -> None:
        self.failed += 1
        try:
            self._outbox(job).explain(job.id, job.drop.source, place.stage, failure, log_file)
        except OSError as error:
            log.error("cannot write the failure's note", error=str(error))
        self.queue.fail(job.id, place, failure, log_file, results)
        log.error(
            "failed", job=job.id, stage=place.stage, cause=failure.message, next_step=failure.hint
        )

    def _record(self, job: Job, folder: Path) -> None:
        outbox, is_latest = self._outbox(job), self.queue.is_newest(job)
        results = [Result(**row) for row in read_manifest(folder)["results"]]
        if is_latest:
            outbox.point_latest(folder)
        outbox.failure_note(job.id).unlink(missing_ok=True)
        self.queue.succeed(job, folder, results, is_latest)
        shutil.rmtree(job_folder(self.config, job.id) / WORK, ignore_errors=True)
        winners = {
            r.provider: f"{r.variant}: {r.reason}" for r in results if r.status == "published"
        }
        log.info("published", job=job.id, stage="publish", path=str(folder), **winners)

    def _publish(self, steps: Steps, results: list[Result]) -> Path:
        job, options = steps.job, self._options(steps)
        working = self._working_providers(steps, options, results)
        exported = _export(steps, self.config, options)
        architecture = _architecture(exported, options, working)
        self.queue.record_export(job.id, asdict(exported), architecture)
        log.info(
            "exported",
            format=exported.format,
            evidence=exported.evidence,
            shapes=list(exported.shapes),
        )
        for note in exported.notes:
            log.info("note", note=note)

        version = Version(steps, exported)
        exact = exported.precision == "float32"
        reference = version.add_portable(
            options.tolerance.float32 if exact else options.tolerance.float16
        )
        if exported.precision == "quantized":  # The runtime's fusions change how it rounds.
            reference = replace(reference, optimization="disabled")
        for name in working:
            session = replace(
                self.config.session(name),
                threads=options.threads or 0,
                libraries=exported.libraries,
            )
            search = Search(steps, name, session, reference, options, exported)
            recipe = (
                self.queue.last_winner(architecture, name) if options.keep == "winner" else None
            )
            plans.explore(search, plan_from(recipe) if recipe else None)
            winner = version.add_winner(search)
            results += [row for c in search.candidates for row in c.results(name, exported)]
            nothing_left = name == list(working)[-1] and not version.latencies
            if winner is None and (self.config.providers[name].required or nothing_left):
                steps.enter(Place("verify", name))
                message = f"No candidate passed on {name}. The first: {search.candidates[0].reason}"
                raise StageError(
                    "no-candidate", message, f"`onnxd show {job.id}` has every reason."
                )

        steps.enter(Place("publish"))
        outbox = self._outbox(job)
        number = max([self.queue.last_version(job.drop.model), *outbox.versions()]) + 1
        version.seal(_description(job, number, options, exported, working, results))
        return outbox.publish(version.folder, number)

    def _options(self, steps: Steps) -> Options:
        steps.enter(Place("options"))
        if steps.job.digest is None:
            hint = "Mend what its first failure named, and drop it again."
            raise StageError("no-snapshot", f"{steps.job.drop.source} was never copied.", hint)
        if not (name := steps.job.drop.options):
            return self.config.model
        try:
            return load_options(self.config, steps.folder / SNAPSHOT / name, name)
        except ConfigError as error:
            raise StageError(
                "options", f"{error}.", f"Correct {name}; that starts a new job."
            ) from error

    def _working_providers(
        self, steps: Steps, options: Options, results: list[Result]
    ) -> dict[str, m.ProviderFacts]:
        working, wanted = {}, list(dict.fromkeys(options.providers or self.config.providers))
        for name in wanted:
            steps.enter(Place("providers", name))
            facts = self.providers.check(name)
            if isinstance(facts, m.ProviderFacts):
                working[name] = facts
                continue
            results.append(Result(name, None, "skipped", facts.message, platform.node()))
            required = self.config.providers[name].required
            if required or (name == wanted[-1] and not working):
                why = "is required, but" if required else "is the only choice left, but"
                raise StageError(
                    facts.kind, f"The provider {name} {why} {facts.message}.", facts.hint
                )
        return working


def _export(steps: Steps, config: Config, options: Options) -> m.Exported:
    drop, code, trained = steps.job.drop, config.security.code, None
    if drop.kind == "script":
        seconds = config.limits.train_seconds
        trained = steps.ask(Place("train"), m.Train(drop, code), m.Trained, seconds).path
    request = m.Export(
        drop=drop,
        code=code,
        trained=trained,
        architecture=options.architecture,
        weights=options.weights,
        opset=options.opset,
        custom_ops=options.custom_ops,
        shapes={name: m.ShapeRange(**shape.model_dump()) for name, shape in options.shapes.items()},
        preprocess=m.Preprocess(**options.preprocess.model_dump()),
        accuracy=options.accuracy.message(),
        tolerance=options.tolerance.float32,
        half_tolerance=options.tolerance.float16,
        seconds=EFFORTS[options.effort].samples,
    )
    return steps.ask(Place("export"), request, m.Exported)


def _architecture(
    exported: m.Exported, options: Options, providers: dict[str, m.ProviderFacts]
) -> str:
    """A key for everything but the weights that decides which candidate wins."""
    graph = [exported.operators, exported.shapes[0], round(exported.size_bytes, -4)]
    ports = [asdict(port) for port in (*exported.inputs, *exported.outputs)]
    enough = exported.judge_samples >= options.accuracy.min_samples
    machine = {name: asdict(facts) for name, facts in providers.items()}
    key = [__version__, graph, ports, enough, options.model_dump(), machine]
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()


def _description(
    job: Job,
    number: int,
    options: Options,
    exported: m.Exported,
    providers: dict[str, m.ProviderFacts],
    results: list[Result],
) -> dict[str, Any]:
    export = asdict(exported)
    shown = ("inputs", "outputs", "evidence", "kv_cache", "notes")
    return {
        "model": job.drop.model,
        "version": number,
        "published_at": now(),
        "job": {"id": job.id, "created_at": job.created_at},
        "source": {"path": job.drop.source, "digest": job.digest, "files": job.files},
        **{key: export.pop(key) for key in shown},
        "versions": {"onnxd": __version__} | export.pop("versions"),
        "hardware": {name: facts.hardware for name, facts in providers.items()},
        "export": {key: value for key, value in export.items() if key != "libraries"},
        "options": options.model_dump(),
        "results": [asdict(result) for result in results],
    }


def _failure(error: Exception) -> Failure:
    if isinstance(error, StageError):
        return error.failure
    if isinstance(error, OSError):
        hint = "Check the free space and permissions of the state and outbox folders."
        return Failure("storage", str(error), hint)
    log.exception("onnxd itself failed")
    return Failure(
        "unexpected", f"{type(error).__name__}: {error}", "The daemon's log has the details."
    )
