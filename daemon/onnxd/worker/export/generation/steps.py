"""A generator's own entry point: graphs with a cache, which are fed an answer step by step."""

import functools
import itertools
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxd.messages import MAIN, PORTABLE, WORK, Bundle, ChosenTask, Export, StageError
from onnxd.worker import tasks
from onnxd.worker.errors import is_own_fault, reason_to_withhold
from onnxd.worker.export.entry_point import Attempt, EntryPoint, GraphSummary
from onnxd.worker.export.generation import NO_CACHE, samples, serving
from onnxd.worker.export.generation.language_model import LanguageModel
from onnxd.worker.export.torch.torch_source import TorchSource
from onnxd.worker.graph import weights
from onnxd.worker.reference.probes import Probe, Reference, Run
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples import batches
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.samples.split import REAL_PROBES
from onnxd.worker.values import Values

# The graphs lie here until the forward pass is there to share its weights file with them.
_DRAFT = Path(WORK, "cached")
# In tokens.
_TIMED_PROMPT, _TIMED_ANSWER, _LONG_PROMPT, _MAX_VERIFIED_WINDOW = 128, 64, 600, 4200
_NO_LIMIT = 2**31


class Stepwise(EntryPoint):
    def __init__(self, request: Export, source: TorchSource) -> None:
        super().__init__(request, source)
        self._model = LanguageModel(source.flat.model, source.hints.task)
        self._task, self.tolerance = tasks.load(self._model.task), request.tolerance
        grounds = f"{type(source.flat.model).__name__} generates"
        self.task = ChosenTask(
            self._model.task, grounds if request.task == "auto" else tasks.BY_OPTIONS
        )

    def attempts(self) -> Iterator[Attempt]:
        yield "mobius", functools.partial(self._write, is_plain=False)
        yield "mobius, without fused attention", functools.partial(self._write, is_plain=True)

    def _write(self, is_plain: bool) -> None:
        decoder, *others = self._model.write_graphs(_DRAFT, is_plain)
        self.bundle = Bundle(str(_DRAFT), decoder, tuple(others), shares_weights=True)

    def _graphs(self) -> dict[str, ir.Model]:
        return {path.name: weights.widened(ir.load(path)) for path in self.bundle.paths}

    def open(self) -> tuple[Reference, Run]:
        model, graphs = self._model, self._graphs().values()
        operators = Counter(node.op_type for graph in graphs for node in graph.graph)
        self.summary = GraphSummary(
            max(graph.opset_imports[""] for graph in graphs),
            max(graph.ir_version for graph in graphs),
            operators,
            sum(count for name, count in operators.items() if name.endswith("Attention")),
        )
        self.notes = []
        if model.window > _MAX_VERIFIED_WINDOW:
            model.context = model.window
            self.notes.append(
                f"Its context ends at {model.context:,} tokens. The source attends in another way "
                "past that, which is too long to verify."
            )
        self._rng = np.random.default_rng(0)
        shape = self.request.shapes.get("input_ids")
        probes = [
            self._made_up(shape.opt[-1] if shape else _TIMED_PROMPT, _TIMED_ANSWER),
            self._made_up(prompt=1, answer=3),
            self._made_up(prompt=5, answer=19, step=7),  # Several tokens continue a cache at once.
        ]
        self._opened = serving.open_method(self.bundle, model.task)
        return Reference(probes, Rules(model.task)), self._task.drive(self._opened)

    def awkward_probes(self, reference: Reference) -> Iterator[Probe]:
        length = max(_LONG_PROMPT, self._model.window + 16)
        if self._model.has_encoder:  # Both of its sequences may be long.
            yield self._made_up(length, length // 2, step=50, is_long=True)
        else:
            yield self._made_up(length, answer=8, step=3)

    def _made_up(self, prompt: int, answer: int, step: int = 1, is_long: bool = False) -> Probe:
        """With that many random tokens, or as many as the context has room for."""
        model, config = self._model, self._model.config
        room = model.context or _NO_LIMIT
        answer = min(answer, room - 1 if is_long else max(room // 3, 2))
        prompt = min(prompt, room if model.has_encoder else room - answer)

        def token_ids(count: int) -> np.ndarray:
            return self._rng.integers(min(config.vocab_size, 20_000), size=(1, count))

        feeds: Values = {"prompt": token_ids(prompt)}
        if model.task == "transcribe":
            frames = 1, config.num_mel_bins, 2 * config.max_source_positions
            feeds["prompt"] = self._rng.normal(0, 0.5, frames).astype(np.float32)
        if model.start:
            feeds["start"] = np.array([model.start])
        feeds["answer"] = token_ids(answer)
        if step > 1:
            feeds["step"] = np.int64(step)
        return Probe(feeds, model.run(feeds))

    def sample_probes(self, reference: Reference) -> Iterator[Probe]:
        """A sample is a prompt with the method's answer to it, so the method is set up here."""
        request = self.request
        self._serving = serving.serve(self._model, self._opened, reference, self.notes)
        if not request.drop.samples or not self._serving:
            return
        self.splits = samples.write(
            self._opened, request.drop.samples, request.accuracy, request.seconds, self.notes
        )
        probes = map(self._real_probe, (batch.feeds for batch in read_batches("judge")))
        kept = list(itertools.islice(probes, REAL_PROBES))
        reference.probes += kept
        yield from itertools.chain(kept, probes)

    def _real_probe(self, feeds: Values) -> Probe:
        feeds = {name: value for name, value in feeds.items() if name != "free"}
        return Probe(self._task.at_once(feeds), self._model.run(feeds), real=True)

    def serve(self, reference: Reference) -> dict[str, Any]:
        del self._opened
        self.source.hints.kv_cache = True
        self.source.notes.remove(NO_CACHE)
        return self._serving

    def place(self) -> None:
        forward = ir.load(Path(PORTABLE, MAIN))
        weights.save_together({MAIN: forward, **self._graphs()}, Path(PORTABLE))
        shutil.rmtree(_DRAFT)

    def give_up(self, errors: dict[str, str], first_error: Exception) -> None:
        cause = [*errors.values()][-1].rstrip(".")
        if is_own_fault(first_error):
            cause = reason_to_withhold(first_error)
        problem = f"No graph with a cache gives PyTorch's answers: {cause}."
        if self.request.task != "auto":
            hint = "Leave `task` out, and the full forward pass is published."
            raise StageError("export", problem, hint)
        self.source.notes.append(problem)
        self._opened = None
        for folder in (_DRAFT, Path(PORTABLE), batches.FOLDER):
            shutil.rmtree(folder, ignore_errors=True)
