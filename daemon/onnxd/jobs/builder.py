"""One job on its way to a version: hand out its phases, gather their outcomes, and publish."""

import re
from dataclasses import asdict, replace
from pathlib import Path

import structlog

from onnxd import __version__
from onnxd import messages as m
from onnxd.catalog.tasks import TASKS
from onnxd.config import ConfigError, Options, for_drop, load_options
from onnxd.executors.stages import Stages
from onnxd.files import digest
from onnxd.inbox import unused
from onnxd.jobs import version_files
from onnxd.jobs.phases import Assignment, Optimized, Prepared
from onnxd.messages import PREVIOUS, SNAPSHOT, Result, StageError, wire
from onnxd.outbox import redaction
from onnxd.outbox.publish import ModelFolder
from onnxd.store import history
from onnxd.store.progress import Place
from onnxd.store.queue import Queue, now
from onnxd.versions import promotion
from onnxd.versions.regression import Previous

log = structlog.get_logger()


class VersionBuilder:
    """Gathers a job's outcomes. Its methods raise StageError once the job cannot succeed."""

    def __init__(self, stages: Stages, queue: Queue, results: list[Result]) -> None:
        """It appends to the caller's `results`, so that a job that fails still has them."""
        self.stages, self._queue, self._results = stages, queue, results
        self.options = _options(stages)
        self.wanted = list(dict.fromkeys(self.options.providers or stages.config.providers))
        self._outbox = ModelFolder(stages.config.paths.outbox, stages.job.drop.model)
        self._skipped: dict[str, m.Failure] = {}
        self._done: dict[str, Optimized] = {}
        self._rivals = history.rivals(
            queue.engine, stages.job.drop.model, stages.job.id, self._outbox.versions()
        )
        previous = self._rivals.previous
        self._previous = self._outbox.manifest(previous.number) if previous else None

    def skip(self, name: str, failure: m.Failure, host: str) -> None:
        self._results.append(Result(name, None, "skipped", failure.message, host))
        self._skipped[name] = failure
        required = self.stages.config.providers[name].required
        if required or len(self._skipped) == len(self.wanted):
            # Blame the first provider, which is expected to work: a GPU is often just not there.
            name = name if required else self.wanted[0]
            failure = self._skipped[name]
            self.stages.enter(Place("providers", name))
            why = "is required, but" if required else "does not work, nor does any other:"
            message = f"The provider {name} {why} {failure.message}."
            raise StageError(failure.kind, message, failure.hint)

    def begin(self, context: object) -> None:
        """Start or resume the job. Earlier work is reused only if `context` is unchanged too."""
        stages = self.stages
        (stages.folder / "logs").mkdir(exist_ok=True)
        code, options = stages.config.security.code, self.options.model_dump()
        stages.cache.begin([__version__, code, options, context])

    def adopt(self, prepared: Prepared) -> None:
        exported, drop = prepared.exported, self.stages.job.drop
        if exported.libraries and not self.stages.config.security.publishes_libraries:
            self.stages.enter(Place("export"))
            raise StageError(
                "code-refused",
                f"The operator library {self.options.custom_ops} would run unconfined in every "
                "program that loads this model.",
                "Export the model with standard operators. Or, if you trust everyone who can write "
                "to the inbox, set libraries = true under [security] in config.toml.",
            )
        notes = [unused.note(drop, path) for path in drop.unused]
        if self.options.custom_ops and not exported.libraries:
            notes.append(f"The graph has no use for {self.options.custom_ops}, so it was left out.")
        for note in notes:
            log.info("note", note=note)
        exported = replace(exported, notes=(*exported.notes, *notes))
        self.prepared = replace(prepared, exported=exported)
        self._architecture = _architecture(exported, self.options)
        self._queue.progress.record_export(self.stages.job.id, exported, self._architecture)

    def assignment(self, name: str) -> tuple[Assignment, dict[str, tuple[Path, str]]]:
        """A provider's work, and the path and digest of each previous file that it needs."""
        previous, files = None, {}
        old = self._previous
        if old and name in old.artifacts:
            bundle, folder = old.bundle(name), self._outbox.path / str(old.version)
            # An operator library is code, so the old version runs with this drop's, if any.
            session = replace(
                old.artifacts[name].session, libraries=self.prepared.exported.libraries
            )
            files = {
                f"{PREVIOUS}/{file}": (folder / file, sha)
                for file, sha in old.files_of(bundle).items()
                if (folder / file).is_file()
            }
            artifact = m.Runnable(bundle.at(f"{PREVIOUS}/{name}"), session)
            previous = Previous(old.version, artifact, self._is_degraded(old, name))
        recipe, environment = history.last_winner(self._queue.engine, self._architecture, name)
        return Assignment(name, self.prepared, recipe, environment, previous), files

    def _is_degraded(self, previous: m.Manifest, provider: str) -> bool:
        """Whether the previous version lost accuracy, and that was not accepted or cleared."""
        standing = self._rivals.previous
        if not standing or standing.is_chosen or not standing.regression:
            return False
        changes = (change for change in previous.changes if change.provider == provider)
        return any(change.is_less_accurate for change in changes)

    def add(self, optimized: Optimized) -> None:
        self._done[optimized.provider] = optimized
        self._results += optimized.results
        if optimized.p50_ms is None and self.stages.config.providers[optimized.provider].required:
            raise self._no_candidate(optimized)

    def winners(self) -> list[Optimized]:
        """The outcomes so far that have an artifact."""
        return [optimized for optimized in self._done.values() if optimized.p50_ms is not None]

    def amend(self, optimized: Optimized) -> None:
        """Replace the provider's earlier outcome."""
        self._results[:] = [row for row in self._results if row.provider != optimized.provider]
        self.add(optimized)

    def _no_candidate(self, optimized: Optimized) -> StageError:
        name, first = optimized.provider, optimized.results[0].reason
        self.stages.enter(Place("verify", name))
        hint = f"`onnxd show {self.stages.job.id}` has every reason."
        return StageError(
            "no-candidate", f"No candidate passed on {name}. The first: {first}", hint
        )

    def publish(self) -> Path:
        done = [self._done[name] for name in self.wanted if name in self._done]
        if all(part.p50_ms is None for part in done):
            raise self._no_candidate(done[0])
        stages = self.stages
        stages.enter(Place("publish"))
        last = max(
            [
                history.last_version(self._queue.engine, stages.job.drop.model),
                *self._outbox.versions(),
            ]
        )
        scores = {part.provider: part.label_scores for part in done if part.label_scores}
        self._queue.progress.record_scores(stages.job.id, scores)
        manifest = self._manifest(last + 1, done)
        manifest = promotion.weigh(manifest, scores, self._rivals, self._previous)
        folder = version_files.finalize(stages, self.prepared.exported, redaction.redact(manifest))
        return self._outbox.publish(folder, stages.heartbeat)

    def _manifest(self, number: int, done: list[Optimized]) -> m.Manifest:
        job, exported = self.stages.job, self.prepared.exported
        artifacts = {"portable": self.prepared.entry}
        artifacts |= {name: entry for part in done for name, entry in part.artifacts.items()}
        latencies = {part.provider: part.p50_ms for part in done if part.p50_ms is not None}
        hub = re.split("[@+]", job.drop.hub) if job.drop.hub else ()
        shown = ("task", "inputs", "outputs", "evidence", "kv_cache", "notes")
        return m.Manifest(
            model=job.drop.model,
            version=number,
            published_at=now(),
            job=m.PublishingJob(job.id, job.created_at),
            source=m.Origin(
                job.drop.source, job.digest, redaction.source_files(job.drop, job.files), *hub
            ),
            **{key: getattr(exported, key) for key in shown},
            versions={"onnxd": __version__} | exported.versions,
            provider_versions={part.provider: part.facts.versions for part in done},
            hardware={part.provider: part.facts.hardware for part in done},
            export=wire.decode(m.ExportFacts, asdict(exported)),
            options=self.options.model_dump(),
            results=tuple(sorted(self._results, key=lambda row: self.wanted.index(row.provider))),
            changes=tuple(part.change for part in done if part.change),
            held=False,
            preference=(*sorted(latencies, key=latencies.__getitem__), "portable"),
            artifacts=artifacts,
        )


def _options(stages: Stages) -> Options:
    stages.enter(Place("options"))
    if not (stages.folder / SNAPSHOT).is_dir():
        message = f"There is no copy of {stages.job.drop.source} in the state folder."
        raise StageError("no-snapshot", message, "Change the drop, or drop it under a new name.")
    drop = stages.job.drop
    config = for_drop(stages.config, drop)
    options = config.model
    try:
        if name := drop.options:
            options = load_options(config, stages.folder / SNAPSHOT / name, name)
        given = {"task": drop.task, "effort": drop.effort}
        return options.model_copy(update={key: value for key, value in given.items() if value})
    except ConfigError as error:
        raise StageError("options", f"{error}.", f"Correct {name}.") from error


def _architecture(exported: m.Exported, options: Options) -> str:
    """A digest of everything that decides the winner, except the weights and the machine."""
    graph = [exported.operators, exported.shapes[0], round(exported.size_bytes, -4)]
    ports = [asdict(port) for port in (*exported.inputs, *exported.outputs)]
    needed = TASKS[exported.task.name].samples_needed(options.accuracy.min_samples)
    enough = exported.judge_samples >= needed
    return digest([__version__, graph, ports, enough, options.model_dump()])
