"""A generator's own entry point: graphs with a cache, which are fed an answer step by step."""

import functools
import itertools
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxd.messages import (
    DECODER,
    MAIN,
    PORTABLE,
    WORK,
    Bundle,
    ChosenTask,
    Export,
    Session,
    StageError,
)
from onnxd.runtime.cache import ROPE_SWITCH
from onnxd.worker import tasks
from onnxd.worker.errors import is_own_fault, reason_to_withhold
from onnxd.worker.export.entry_point import Attempt, EntryPoint, GraphSummary
from onnxd.worker.export.generation import (
    NO_CACHE,
    cached_graphs,
    captured_graphs,
    mobius_graphs,
    samples,
    serving,
)
from onnxd.worker.export.generation.language_model import LanguageModel
from onnxd.worker.export.generation.made_up import MadeUpFeeds
from onnxd.worker.export.generation.method import open_method
from onnxd.worker.export.torch.torch_source import TorchSource
from onnxd.worker.graph import weights
from onnxd.worker.reference.probes import Probe, Reference, Run
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples import batches
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.samples.context import has_tokenizer
from onnxd.worker.samples.split import REAL_PROBES
from onnxd.worker.values import Values

# The graphs lie here until the forward pass is exported. Then all share one weights file.
_DRAFT = Path(WORK, "cached")
_LONG_PROMPT_TOKENS = 600
_MOBIUS, _CAPTURE, _UNFUSED = "mobius", "torch.export with a cache", ", without fused attention"

# Takes whether attention must stay unfused, and returns the graphs by file name.
_Build = Callable[[LanguageModel, bool], dict[str, ir.Model]]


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
        yield _MOBIUS, functools.partial(self._write, mobius_graphs.build, False)
        yield _MOBIUS + _UNFUSED, functools.partial(self._write, mobius_graphs.build, True)
        # mobius is quicker and fuses more, but its copy of a model may be wrong or missing.
        if self._model.task != "generate":
            return
        self._captured: dict[str, ir.Model] = {}
        yield _CAPTURE, functools.partial(self._write, self._capture, False)
        if self._captured:
            yield _CAPTURE + _UNFUSED, functools.partial(self._write, self._capture, True)

    def _capture(self, model: LanguageModel, _is_plain: bool) -> dict[str, ir.Model]:
        self._captured = self._captured or captured_graphs.build(model)
        return {name: graph.clone() for name, graph in self._captured.items()}

    def _write(self, build: _Build, is_plain: bool) -> None:
        graphs = build(self._model, is_plain)
        cached_graphs.finish(graphs, is_plain)
        if switch := self._model.rope_switch:
            graphs[DECODER].metadata_props[ROPE_SWITCH] = str(switch)
        weights.save_together(graphs, _DRAFT)
        decoder, *others = graphs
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
        if model.is_shortened:
            self.notes.append(
                f"Its context ends at {model.context:,} tokens. The source attends in another way "
                "past that, which onnxd cannot verify."
            )
        config, sound_shape = model.config, None
        if model.task == "transcribe":
            sound_shape = (1, config.num_mel_bins, 2 * config.max_source_positions)
        self._made_up = MadeUpFeeds(config.vocab_size, model.context, model.start, sound_shape)
        probes = [
            self._probe(self._made_up.timed(self.request.shapes)),
            self._probe(self._made_up.feeds(prompt=1, answer=3)),
            # Several tokens continue a cache at once.
            self._probe(self._made_up.feeds(prompt=5, answer=19, step=7)),
        ]
        self._opened = open_method(model.task, self.bundle.main, Session())
        return Reference(probes, Rules(model.task)), self._task.drive(self._opened)

    def _probe(self, feeds: Values) -> Probe:
        return Probe(feeds, self._model.run(feeds))

    def awkward_probes(self, reference: Reference) -> Iterator[Probe]:
        model, feeds = self._model, self._made_up.feeds
        length = max(_LONG_PROMPT_TOKENS, max(model.turning_points, default=0) + 16)
        if model.has_encoder:  # Both of its sequences may be long.
            yield self._probe(feeds(length, length // 2, step=50, is_long=True))
        else:
            yield self._probe(feeds(length, answer=8, step=3))

    def sample_probes(self, reference: Reference) -> Iterator[Probe]:
        """A sample is a prompt with the method's answer to it, so the method is set up here."""
        request, model = self.request, self._opened
        compared_with = serving.serve(
            self._model, model, request.drop, reference, self.notes, self.source.hints.obstacle
        )
        self.task = replace(self.task, compared_with=compared_with)
        path = request.drop.samples
        if not path or not compared_with:
            return
        if model.settings.input == "ids" and has_tokenizer() and samples.as_dropped(path, False):
            self.notes.append("The samples were not used, since they are text.")
            return
        budget = samples.Budget.for_model(
            self.bundle, self._model.task, request.accuracy, request.seconds
        )
        reader = samples.SampleReader(model, path, budget, self.notes)
        self.splits = reader.write_splits(request.accuracy)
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
        return dict(reference.rules.settings)

    def place(self) -> None:
        forward = ir.load(Path(PORTABLE, MAIN))
        weights.save_together({MAIN: forward, **self._graphs()}, Path(PORTABLE))
        shutil.rmtree(_DRAFT)

    def give_up(self, errors: dict[str, str], first_error: Exception) -> None:
        last_errors = {name.removesuffix(_UNFUSED): error for name, error in errors.items()}
        cause = "; ".join(f"by {name}, {error.rstrip('.')}" for name, error in last_errors.items())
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
