"""One job from its snapshot to its version: export, search each provider, prove, publish."""

from __future__ import annotations

import platform
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import structlog

from onnxd import __version__
from onnxd import messages as m
from onnxd.config import ConfigError, Options, load_options
from onnxd.messages import PORTABLE, SNAPSHOT, WORK, StageError
from onnxd.outbox.publish import ModelFolder
from onnxd.pipeline import plans
from onnxd.pipeline.effort import EFFORTS
from onnxd.pipeline.finished import digest
from onnxd.pipeline.providers import Providers
from onnxd.pipeline.search import Search, plan_from
from onnxd.pipeline.steps import Steps
from onnxd.pipeline.version import Version
from onnxd.store.queue import Job, Place, now
from onnxd.store.tables import Result

log = structlog.get_logger()


def run(steps: Steps, providers: Providers, outbox: ModelFolder, results: list[Result]) -> Path:
    """Return the published version. `results` fills as it goes, since a failure keeps them."""
    job, config, queue, options = steps.job, steps.config, steps.queue, _options(steps)
    working = _working_providers(steps, providers, options, results)
    (steps.folder / "logs").mkdir(exist_ok=True)
    steps.finished.begin([__version__, config.security.code, options.model_dump(), working])
    exported = _export(steps, options)
    architecture = _architecture(exported, options, working)
    queue.record_export(job.id, asdict(exported), architecture)
    log.info(
        "exported", format=exported.format, evidence=exported.evidence, shapes=list(exported.shapes)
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
    for name, facts in working.items():
        search = Search(steps, name, facts, reference, options, exported)
        recipe = queue.last_winner(architecture, name) if options.keep == "winner" else None
        plans.explore(search, plan_from(recipe) if recipe else None)
        winner = version.add_winner(search)
        results += [row for c in search.candidates for row in c.results(name, exported)]
        nothing_left = name == list(working)[-1] and not version.latencies
        if winner is None and (config.providers[name].required or nothing_left):
            steps.enter(Place("verify", name))
            message = f"No candidate passed on {name}. The first: {search.candidates[0].reason}"
            raise StageError("no-candidate", message, f"`onnxd show {job.id}` has every reason.")

    steps.enter(Place("publish"))
    number = max([queue.last_version(job.drop.model), *outbox.versions()]) + 1
    version.seal(_description(job, number, options, exported, working, results))
    return outbox.publish(version.folder, number, steps.pulse)


def _options(steps: Steps) -> Options:
    steps.enter(Place("options"))
    if not (steps.folder / SNAPSHOT).is_dir():
        message = f"There is no copy of {steps.job.drop.source} in the state folder."
        raise StageError("no-snapshot", message, "Change the drop, or drop it under a new name.")
    if not (name := steps.job.drop.options):
        return steps.config.model
    try:
        return load_options(steps.config, steps.folder / SNAPSHOT / name, name)
    except ConfigError as error:
        hint = f"Correct {name}; that starts a new job."
        raise StageError("options", f"{error}.", hint) from error


def _working_providers(
    steps: Steps, providers: Providers, options: Options, results: list[Result]
) -> dict[str, m.ProviderFacts]:
    working, wanted = {}, list(dict.fromkeys(options.providers or steps.config.providers))
    for name in wanted:
        steps.enter(Place("providers", name))
        facts = providers.check(name, lambda _: steps.pulse())
        if isinstance(facts, m.ProviderFacts):
            working[name] = facts
            continue
        results.append(Result(name, None, "skipped", facts.message, platform.node()))
        required = steps.config.providers[name].required
        if required or (name == wanted[-1] and not working):
            why = "is required, but" if required else "is the only choice left, but"
            raise StageError(facts.kind, f"The provider {name} {why} {facts.message}.", facts.hint)
    return working


def _export(steps: Steps, options: Options) -> m.Exported:
    drop, code, trained = steps.job.drop, steps.config.security.code, None
    if drop.kind == "script":
        trained = steps.ask(Place("train"), m.Train(drop, code), m.Trained, files=()).path
    request = m.Export(
        drop=drop,
        code=code,
        trained=trained,
        architecture=options.architecture,
        weights=options.weights,
        opset=options.opset,
        custom_ops=options.custom_ops,
        shapes=options.ranges(),
        preprocess=m.Preprocess(**options.preprocess.model_dump()),
        accuracy=options.accuracy.message(),
        tolerance=options.tolerance.float32,
        half_tolerance=options.tolerance.float16,
        seconds=EFFORTS[options.effort].samples,
    )
    files = [PORTABLE, f"{WORK}/reference.npz"]
    exported = steps.ask(Place("export"), request, m.Exported, files)
    # The daemon copies these into the version, on the word of a worker that may have run code.
    dropped = {Path(SNAPSHOT, path) for path in steps.job.files} if options.custom_ops else set()
    if not dropped.issuperset(map(Path, exported.libraries)):
        message = "The export names an operator library that is not in the drop."
        raise StageError("outside-drop", message, "Name it by custom_ops in the options file.")
    return exported


def _architecture(
    exported: m.Exported, options: Options, providers: dict[str, m.ProviderFacts]
) -> str:
    """A key for everything but the weights that decides which candidate wins."""
    graph = [exported.operators, exported.shapes[0], round(exported.size_bytes, -4)]
    ports = [asdict(port) for port in (*exported.inputs, *exported.outputs)]
    enough = exported.judge_samples >= options.accuracy.min_samples
    machine = {name: asdict(facts) for name, facts in providers.items()}
    return digest([__version__, graph, ports, enough, options.model_dump(), machine])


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
        "provider_versions": {name: facts.versions for name, facts in providers.items()},
        "hardware": {name: facts.hardware for name, facts in providers.items()},
        "export": {key: value for key, value in export.items() if key != "libraries"},
        "options": options.model_dump(),
        "results": [asdict(result) for result in results],
    }
