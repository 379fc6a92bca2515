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
    messages.CheckProvider: "onnxd.worker.providers:check_provider",
    messages.Train: "onnxd.worker.formats.script:train",
    messages.Export: "onnxd.worker.export:export",
    messages.Build: "onnxd.worker.recipes:build",
    messages.Weigh: "onnxd.worker.recipes.sensitivity:weigh",
    messages.Compile: "onnxd.worker.engines:compile_engine",
    messages.Convert: "onnxd.worker.trial:convert",
    messages.Trial: "onnxd.worker.trial:trial",
    messages.Judge: "onnxd.worker.quality:judge",
    messages.Race: "onnxd.worker.trial:race",
    messages.Prove: "onnxd.worker.prove:prove",
    messages.Versus: "onnxd.worker.versus:versus",
    messages.Feed: "onnxd.worker.feeding:feed",
    messages.Evaluate: "onnxd.worker.contest:evaluate",
    messages.Pace: "onnxd.worker.contest:pace",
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
