"""A generator's inputs for `compare`: prompts with their answers, prepared as at export."""

import itertools
import shutil
from pathlib import Path
from typing import Any

from onnxd.messages import TOKENIZER, Dataset, PrepareDataset
from onnxd.runtime.loading import task_classes
from onnxd.runtime.settings import DecoderSettings
from onnxd.worker import tasks
from onnxd.worker.errors import explained
from onnxd.worker.export.generation.made_up import MadeUpFeeds
from onnxd.worker.export.generation.method import TOKENIZER_PATH, configure, open_method
from onnxd.worker.export.generation.samples import Budget, SampleReader
from onnxd.worker.reference.probes import Probe, Reference
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch, write_batch
from onnxd.worker.samples.context import model_config
from onnxd.worker.values import Values

_CONTEXT_SETTINGS = ("max_target_positions", "max_position_embeddings", "n_positions")


def prepare_dataset(request: PrepareDataset) -> Dataset:
    bundle, task = request.model.bundle, tasks.load(request.task)
    with explained("does-not-run", f"{bundle.entry} does not load", "Submit it, to learn why."):
        model = open_method(request.task, bundle.main, request.model.session)
    if request.serving:
        _configure_as_published(model, request)
    timed, notes = _made_up(model, request).timed(request.shapes), list[str]()
    if not request.serving:
        judged = [timed]
        notes.append(f"It has no {request.task}(), so it is compared on a made-up prompt.")
    elif request.samples:
        judged = _answered_samples(model, request, request.samples, notes)
    else:
        judged = [timed]
        notes.append("The prompt was made up, so only latency and size tell much. Give --data.")
    for index, feeds in enumerate(judged):
        write_batch("judge", index, Batch(feeds, None, 1))
    probe = Probe(timed, task.drive(model)(task.at_once(timed)))
    Reference([probe], Rules(request.task, settings=request.serving)).save()
    return Dataset(tuple(notes), is_made_up=not (request.serving and request.samples))


def _configure_as_published(model: Any, request: PrepareDataset) -> None:
    _, settings_class = task_classes(request.task)
    assert settings_class and issubclass(settings_class, DecoderSettings)
    settings = settings_class.from_dict(request.serving)
    if settings.input != "ids":
        TOKENIZER_PATH.parent.mkdir(parents=True, exist_ok=True)
        version = Path(request.model.bundle.folder).parent
        shutil.copyfile(version / TOKENIZER, TOKENIZER_PATH)
    configure(model, settings)


def _made_up(model: Any, request: PrepareDataset) -> MadeUpFeeds:
    """A version whose method was withheld has no settings, so its config.json stands in."""
    config, start, context = model_config(), model.settings.start, model.settings.context
    if not request.serving:
        context = next(filter(None, map(config.get, _CONTEXT_SETTINGS)), None)
        if request.model.bundle.companions:
            start = (config.get("decoder_start_token_id") or 0,)
    sound_shape = None
    if request.task == "transcribe":
        sound_shape = (1, config["num_mel_bins"], 2 * config["max_source_positions"])
    return MadeUpFeeds(model.output_ports[0].shape[-1], context, start, sound_shape)


def _answered_samples(
    model: Any, request: PrepareDataset, path: str, notes: list[str]
) -> list[Values]:
    budget = Budget.for_model(request.model.bundle, request.task, request.gate, request.seconds)
    reader = SampleReader(model, path, budget, notes)
    if request.judged_rows:
        rows = [row for batch in request.judged_rows for row in batch]
        prompts = list(itertools.islice(reader.prompts(), max(rows) + 1))
        return [reader.answer(prompts[row]) for row in rows if row < len(prompts)]
    if request.limit:
        return [
            reader.answer(prompt) for prompt in itertools.islice(reader.prompts(), request.limit)
        ]
    return reader.answer_within_budget()
