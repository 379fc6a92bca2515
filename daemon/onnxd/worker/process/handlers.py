"""Answer one request file with one outcome file."""

from __future__ import annotations

import pkgutil
import traceback
from pathlib import Path

from onnxd import messages
from onnxd.messages import Failure, StageError, wire
from onnxd.worker.errors import brief

# Named, not imported: a provider's own environment cannot import the graph tools.
HANDLERS: dict[type, str] = {
    messages.CheckProvider: "onnxd.worker.providers.probe:check_provider",
    messages.Train: "onnxd.worker.export.formats.script:train",
    messages.Export: "onnxd.worker.export.portable:export",
    messages.Build: "onnxd.worker.recipes:build",
    messages.MeasureSensitivity: "onnxd.worker.recipes.sensitivity:sensitivity",
    messages.Compile: "onnxd.worker.providers.engines:compile_engine",
    messages.Convert: "onnxd.worker.evaluate.trial:convert",
    messages.Trial: "onnxd.worker.evaluate.trial:trial",
    messages.Judge: "onnxd.worker.evaluate.score:judge",
    messages.Race: "onnxd.worker.evaluate.trial:race",
    messages.Prove: "onnxd.worker.evaluate.prove:prove",
    messages.Versus: "onnxd.worker.evaluate.previous:versus",
    messages.Feed: "onnxd.worker.export.dataset:feed",
    messages.Evaluate: "onnxd.worker.evaluate.adapter:evaluate",
    messages.Pace: "onnxd.worker.evaluate.adapter:pace",
}


def handle(path: Path, answer: Path) -> bool:
    request: object = wire.read(path, *HANDLERS)
    try:
        outcome = pkgutil.resolve_name(HANDLERS[type(request)])(request)
    except StageError as error:
        traceback.print_exc()
        outcome = error.failure
    except Exception as error:
        traceback.print_exc()
        outcome = Failure("unexpected", brief(error), "The log has the details.")
    wire.write(answer, outcome)
    return not isinstance(outcome, Failure)
