"""Turn a drop into the portable model, and verify each of its entry points against the source."""

import pkgutil
import shutil
from dataclasses import replace

import numpy as np
import onnx

from onnxd.catalog.tasks import TASKS, UNKNOWN
from onnxd.messages import PORTABLE, Export, Exported, SampleHints, is_model_config
from onnxd.worker import sessions
from onnxd.worker.export.forward import ForwardPass
from onnxd.worker.export.source import Source
from onnxd.worker.export.sources import open_source
from onnxd.worker.export.verification import Verified, export_entry_point
from onnxd.worker.samples import preprocessors
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.samples.context import gather_assets, model_config
from onnxd.worker.samples.labels import class_names


def export(request: Export) -> Exported:
    """The entry point that leads gets the samples, and is the one that is optimized and timed.

    It is the task's own, if the task has one that verifies. The forward pass is then only carried.
    """
    shutil.rmtree(PORTABLE, ignore_errors=True)  # From an attempt that was interrupted.
    gather_assets(request.drop.assets)
    preprocessors.gather_code(preprocessors.config_folders(request.drop.assets), request.code)
    source = open_source(request)
    source.hints.obstacle = source.hints.obstacle or preprocessors.obstacle()
    lead = None
    stated = TASKS.get(source.hints.task, UNKNOWN)
    if stated.entry_point and request.task in ("auto", stated.name):
        entry_point = pkgutil.resolve_name(f"{__package__}.{stated.entry_point}")
        lead = export_entry_point(entry_point(request, source))
    if lead:
        request = replace(request, task=UNKNOWN.name, drop=replace(request.drop, samples=None))
    forward_pass = ForwardPass(request, source)
    forward = export_entry_point(forward_pass)
    assert forward
    if lead:
        forward.reference.save_as_forward()
    verified = [lead, forward] if lead else [forward]
    verified[0].reference.save()
    for part in verified:
        part.entry_point.place()
    return _describe(source, verified, forward_pass)


def _mean_sample_size() -> float:
    sizes = [np.size(next(iter(batch.feeds.values()))) for batch in read_batches("timed")]
    return float(np.mean(sizes)) if sizes else 0


def _describe(source: Source, verified: list[Verified], forward: ForwardPass) -> Exported:
    lead, hints = verified[0], source.hints
    summaries = [part.entry_point.summary for part in verified]
    carried = tuple(graph for part in verified[1:] for graph in part.entry_point.bundle.graphs)
    bundle = replace(
        lead.entry_point.bundle, folder=PORTABLE, carried=carried, libraries=hints.libraries
    )
    notes = [note for part in reversed(verified) for note in part.entry_point.notes]
    if source.is_converted:
        for strategy, error in verified[-1].failed.items():
            notes.append(f"Exported by {verified[-1].strategy}, after {strategy} failed: {error}")
    has_model_config = is_model_config(model_config())
    # Any other config.json is not published, and `compare` needs the names in it.
    label_names = hints.label_names if has_model_config else class_names(hints.label_names)
    splits, nan_reaches = lead.entry_point.splits, lead.reference.rules.nan_reaches
    return Exported(
        task=lead.task,
        format=source.format,
        strategy=" and ".join(part.strategy for part in verified),
        bundle=bundle,
        size_bytes=bundle.size(),
        opset=max(summary.opset for summary in summaries),
        ir_version=max(summary.ir_version for summary in summaries),
        operators=dict(summaries[0].operators),
        attention_blocks=summaries[0].attention_blocks,
        openvino_fault=summaries[0].openvino_fault,
        centres_an_input=summaries[0].centres_an_input,
        checker=forward.checker,
        precision=forward.precision,
        inputs=tuple(forward.facts.inputs),
        outputs=tuple(forward.facts.outputs),
        random_outputs=tuple(verified[-1].reference.rules.random),
        kv_cache=hints.kv_cache,
        evidence=lead.evidence,
        error=max(part.error for part in verified),
        shapes=tuple(probe.shape for probe in lead.reference.timed()),
        row_size=lead.entry_point.row_size,
        sample_size=_mean_sample_size(),
        nan_reaches={name: tuple(reached) for name, reached in nan_reaches.items()},
        non_negative=forward.non_negative if lead.entry_point is forward else (),
        state_output=forward.state_output if lead.entry_point is forward else "",
        wide_batch=lead.entry_point.wide_batch,
        tune_samples=splits.tune_samples,
        judge_samples=splits.judge_samples,
        judged_rows=tuple(map(tuple, splits.judge)),
        has_model_config=has_model_config,
        new_model_config=hints.model_config,
        notes=tuple(notes),
        library_speeds=forward.library_speeds,
        versions=sessions.versions() | {"onnx": onnx.__version__} | hints.versions,
        sample_hints=SampleHints(
            lead.task.name == "classify", tuple(label_names), hints.image_defaults
        ),
    )
