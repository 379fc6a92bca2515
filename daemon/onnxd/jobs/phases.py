"""The phases of a job that each run on one machine: its export, and its work on one provider."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import structlog

from onnxd import messages as m
from onnxd.catalog.tasks import TASKS
from onnxd.config import Options
from onnxd.config.effort import EFFORTS
from onnxd.executors.stages import Stages
from onnxd.jobs import templates
from onnxd.jobs.version_files import write_support_files
from onnxd.messages import PORTABLE, SNAPSHOT, VERSION, WORK, Change, Result, StageError
from onnxd.outbox.run_py import INPUT_KINDS
from onnxd.search import plans
from onnxd.search.artifacts import Artifacts
from onnxd.search.plan import Plan
from onnxd.search.results import results
from onnxd.search.search import Search
from onnxd.search.target import Leader, Target
from onnxd.search.winner import Finals
from onnxd.store.progress import Place
from onnxd.versions import regression
from onnxd.versions.regression import Previous

log = structlog.get_logger()

# What the export leaves for every later request to be verified against.
EXPORT_FILES = (f"{PORTABLE}/{m.MAIN}", f"{WORK}/reference.npz", f"{WORK}/rules.npz")


@dataclass(frozen=True)
class Prepared:
    """The portable model: its manifest entry, and the settings that give its true answers."""

    exported: m.Exported
    entry: m.Artifact
    reference: m.Session


@dataclass(frozen=True)
class Assignment:
    """One provider's part of a job.

    `last_winner` is the stored plan that won last time. It is reused only if the environment is
    still `last_environment`.
    """

    provider: str
    prepared: Prepared
    last_winner: Any
    last_environment: Any
    previous: Previous | None


@dataclass(frozen=True)
class Optimized:
    """One provider's outcome.

    `p50_ms` is None if no candidate passed. `load()` prefers the provider with the lowest.
    """

    provider: str
    facts: m.ProviderFacts
    results: tuple[Result, ...]
    artifacts: dict[str, m.Artifact]
    p50_ms: float | None
    change: Change | None
    label_scores: m.LabelScores | None


def prepare(stages: Stages, options: Options) -> Prepared:
    exported = _export(stages, options)
    log.info(
        "exported", format=exported.format, evidence=exported.evidence, shapes=list(exported.shapes)
    )
    for note in exported.notes:
        log.info("note", note=note)
    write_support_files(stages, exported, [exported.bundle.at("portable")])
    artifacts, limits = Artifacts(stages, exported), options.tolerance
    limit = limits.float32 if exported.precision == "float32" else limits.float16
    reference = artifacts.add_portable(m.Tolerance(limit))
    if exported.precision == "quantized":  # The runtime's fusions change how it rounds.
        reference = replace(reference, optimization="disabled")
    return Prepared(exported, artifacts.entries["portable"], reference)


def optimize(
    stages: Stages,
    options: Options,
    assignment: Assignment,
    facts: m.ProviderFacts,
    leader: Leader | None = None,
) -> Optimized:
    """Search, and leave the proven winner in the version's folder."""
    name, exported = assignment.provider, assignment.prepared.exported
    target = Target(stages, name, facts, assignment.prepared.reference, options, exported, leader)
    search, artifacts = Search(target), Artifacts(stages, exported)
    last_winner = None
    if options.keep == "winner" and assignment.last_environment == facts.environment:
        last_winner = Plan.from_record(assignment.last_winner)
    plans.explore(search, last_winner)
    winner = Finals(search, artifacts).add_winner()
    if winner:  # Each loser is a copy of the weights, and the next provider needs the room.
        shutil.rmtree(stages.folder / search.candidates.folder)

    change = None
    if winner and assignment.previous:
        published = replace(winner.runnable, bundle=winner.runnable.bundle.at(f"{VERSION}/{name}"))
        change = regression.compare(
            stages, name, published, assignment.previous, target.effort, exported
        )
    rows = []
    for candidate in search.candidates:
        rows += results(candidate, name, exported, stages.host)
    p50_ms = winner.timing.p50_ms if winner and winner.timing else None
    scores = winner.evaluation.label_scores if winner and winner.evaluation else None
    return Optimized(name, facts, tuple(rows), artifacts.entries, p50_ms, change, scores)


def _export(stages: Stages, options: Options) -> m.Exported:
    drop, code, trained = stages.job.drop, stages.config.security.code, None
    if drop.kind == "script":
        trained = stages.run(Place("train"), m.Train(drop, code), files=()).path
    request = m.Export(
        drop=drop,
        code=code,
        trained=trained,
        task=options.task,
        architecture=options.architecture,
        weights=options.weights,
        base=options.base,
        opset=options.opset,
        custom_ops=options.custom_ops,
        shapes=options.ranges(),
        preprocess=options.preprocess.message(),
        accuracy=options.accuracy.gate(),
        tolerance=options.tolerance.float32,
        half_tolerance=options.tolerance.float16,
        seconds=EFFORTS[options.effort].samples,
    )
    with templates.shared(stages, options):
        exported = stages.run(Place("export"), request, [*map(Path, EXPORT_FILES)])
    row, reader = TASKS.get(exported.task.name), exported.task.serving.get("input")
    if (
        not row
        or reader not in (None, *INPUT_KINDS)
        or exported.bundle.folder != PORTABLE
        or not {m.MAIN} <= {*exported.bundle.graphs} <= {*row.graphs}
    ):
        raise StageError("export", "The export names a task that onnxd lacks.", "Drop it again.")
    # The daemon copies these into the version, on the word of a worker that may have run code.
    dropped = {Path(SNAPSHOT, path) for path in stages.job.files} if options.custom_ops else set()
    if not dropped.issuperset(map(Path, exported.libraries)):
        message = "The export names an operator library that is not in the drop."
        raise StageError("outside-drop", message, "Name it by custom_ops in the options file.")
    return exported
