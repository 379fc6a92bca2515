"""The inputs of `compare`: a data set in batches, in the form that one model takes."""

import functools
import pkgutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from onnxd.catalog.tasks import TASKS, UNKNOWN
from onnxd.messages import TOKENIZER, Dataset, Port, PrepareDataset, StageError
from onnxd.worker import sessions, tasks
from onnxd.worker.errors import explained
from onnxd.worker.evaluate.adapter import Rebatched
from onnxd.worker.export import outputs
from onnxd.worker.export.sources import sniff
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.inputs.dimensions import Dimensions
from onnxd.worker.inputs.fill import Filler
from onnxd.worker.inputs.search import InputSearch
from onnxd.worker.reference.probes import Probe, Reference, Run
from onnxd.worker.samples import preprocessors, readers, split
from onnxd.worker.samples.batches import Batch, Samples, write_batch
from onnxd.worker.samples.context import Context, gather_assets
from onnxd.worker.tasks.base import Clues
from onnxd.worker.values import Values

_GIVE_DATA = "Give samples with --data."


def prepare_dataset(request: PrepareDataset) -> Dataset:
    gather_assets(request.assets)
    preprocessors.use_saved_tokenizer(Path(request.model.bundle.folder).parent / TOKENIZER)
    if writer := TASKS.get(request.task, UNKNOWN).dataset_writer:
        dataset: Dataset = pkgutil.resolve_name(f"{__package__}.{writer}")(request)
        return dataset
    return _prepare_batches(request)


def _prepare_batches(request: PrepareDataset) -> Dataset:
    path = request.model.bundle.main
    if sniff(path) != "onnx":
        raise StageError("not-onnx", f"{path.name} is not an ONNX file.", "Submit it first.")
    with explained("does-not-run", f"{path.name} does not load", "Submit it, to learn why."):
        model = sessions.open_model(path, request.model.session)
        facts = GraphFacts(onnx.load(path, format="protobuf", load_external_data=False))
    hints, run = request.hints, Rebatched(model).run
    clues = Clues(hints.classifier, facts, request.task, label_names=hints.label_names)
    is_made_up = not (request.samples and facts.inputs)
    if request.samples and not is_made_up:
        context = outputs.sample_context(request.samples, clues, hints)
        context.inputs = _with_any_batch(facts.inputs)
        if request.judged_rows:
            context.max_rows = split.max_rows(request.gate.min_samples)
        samples = readers.read_samples(context, request.preprocess)
        clues.learn_from(samples)
        clues.learn_from_answers(samples, functools.partial(_run_rows, run, samples, context), 1)
        task = tasks.load(tasks.recognize(clues).name)
        samples = task.arrange(samples) if request.judged_rows else replace(samples, groups=None)
        timed, notes = _write_samples(request, samples, context), context.notes
        if clues.label_kind != "i" and not notes:
            why = "its outputs are no class scores"
            if context.classes and samples.labels is None:
                why = "the samples have no labels"
            notes.append(f"There is no accuracy, as {why}.")
    else:
        timed = _write_made_up(request, facts, run)
        notes = [f"The inputs were made up, so only latency and size tell much. {_GIVE_DATA}"]
    with explained(
        "samples",
        f"{path.name} does not run on the samples",
        "Check their values.",
        reads_samples=True,
    ):
        probes = [Probe(timed, run(timed))]
    Reference(probes, outputs.learn_rules(tasks.recognize(clues).name, clues, probes, run)).save()
    return Dataset(tuple(notes), is_made_up)


def _run_rows(run: Run, samples: Samples, context: Context, rows: list[int]) -> Values:
    return run(split.fit(samples.feeds(rows), context))


def _with_any_batch(ports: list[Port]) -> list[Port]:
    batch = (ports[0].shape or ())[:1]
    return [
        replace(port, shape=("batch", *port.shape[1:]))
        if port.shape and port.shape[:1] == batch
        else port
        for port in ports
    ]


def _chosen(samples: Samples, limit: int | None) -> list[int]:
    count = len(samples.identities)
    wanted = min(limit or count, count)
    # If the samples are sorted by class, the first few would all have the same class.
    if samples.labels is not None and (np.diff(samples.labels) >= 0).all():
        return [index * count // wanted for index in range(wanted)]
    return list(range(wanted))


def _write_samples(request: PrepareDataset, samples: Samples, context: Context) -> Values:
    """Return the batch to time."""
    if not (rows := _chosen(samples, request.limit)):
        raise StageError("samples", f"{context.name} holds no samples.", context.npz_hint())
    size = 1 if samples.one_at_a_time else request.batch_size
    timed = split.fit(samples.feeds(rows[:size]), context)
    if samples.lengths:
        rows.sort(key=samples.lengths.__getitem__)
    batches = request.judged_rows or [rows[i : i + size] for i in range(0, len(rows), size)]
    for index, batch in enumerate(batches):
        write_batch("judge", index, split.batch_of(samples, list(batch), context))
    return timed


def _write_made_up(request: PrepareDataset, facts: GraphFacts, run: Run) -> Values:
    dimensions = Dimensions(facts, request.shapes, {})
    search = InputSearch(dimensions, Filler(facts, {}), run)
    if not (probes := search.probes({})):
        raise StageError("no-inputs", f"No made-up inputs suit it: {search.problem}.", _GIVE_DATA)
    feeds = probes[0].feeds
    write_batch("judge", 0, Batch(feeds, None, 1))
    batched = {
        name: np.resize(value, (request.batch_size, *value.shape[1:]))
        for name, value in feeds.items()
        if getattr(value, "ndim", 0) > 1 and len(value) == 1
    }
    try:
        run(feeds | batched)
    except Exception:  # The first axis is not a batch axis.
        return feeds
    return feeds | batched
