"""Answer one request file with one outcome file."""

import pkgutil
import traceback
from dataclasses import replace
from pathlib import Path

from onnxd import messages
from onnxd.messages import Failure, StageError, own_fault, wire
from onnxd.worker.errors import blames_disk

# Named, not imported: a provider's own environment cannot import the graph tools.
HANDLERS: dict[type, str] = {
    messages.CheckProvider: "providers.probe:check_provider",
    messages.Train: "export.sources.script:train",
    messages.Export: "export.portable:export",
    messages.PrepareDataset: "export.dataset:prepare_dataset",
    messages.Build: "recipes:build",
    messages.MeasureSensitivity: "recipes.sensitivity:measure",
    messages.Compile: "providers.engines:compile_engine",
    messages.Trial: "verify.trial:trial",
    messages.Convert: "verify.trial:convert",
    messages.Share: "verify.share:share",
    messages.Prove: "verify.prove:prove",
    messages.Evaluate: "evaluate:evaluate",
    messages.Rehearse: "evaluate.rehearsal:rehearse",
    messages.Benchmark: "benchmark:benchmark",
}


def handle(path: Path, answer: Path) -> bool:
    request: object = wire.read(path, *HANDLERS)
    try:
        outcome = pkgutil.resolve_name(f"onnxd.worker.{HANDLERS[type(request)]}")(request)
    except Exception as error:
        traceback.print_exc()
        failure = error.failure if isinstance(error, StageError) else own_fault(error, "The log")
        outcome = replace(failure, blames_disk=blames_disk(error))
    wire.write(answer, outcome)
    return not isinstance(outcome, Failure)
