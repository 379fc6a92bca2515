"""Give a model that generates graphs with a cache, and verify them step by step."""

import shutil
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxd.catalog.tasks import UNKNOWN
from onnxd.messages import (
    MAIN,
    PORTABLE,
    WORK,
    Bundle,
    ChosenTask,
    Export,
    Exported,
    Session,
    StageError,
)
from onnxd.worker import sessions, tasks
from onnxd.worker.errors import blames_disk, brief, reason_to_withhold
from onnxd.worker.export import generator_samples, generator_serving
from onnxd.worker.export.formats.language_model import LanguageModel
from onnxd.worker.graph import weights
from onnxd.worker.reference.probes import Probe, Reference, Run
from onnxd.worker.reference.source import Source
from onnxd.worker.reference.tolerance import MismatchError, Rules
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.samples.split import REAL_PROBES
from onnxd.worker.values import Values

_DRAFT = Path(WORK, "cached")
_PROMPT, _ANSWER, _LONG, _LONGEST = 128, 64, 600, 4200


def export(
    request: Export, source: Source, forward: Callable[[Export, Source], Exported]
) -> Exported:
    """`forward` exports the full forward pass, as model.onnx."""
    model = LanguageModel(source.generator)
    note = "This is the full forward pass, with no key-value cache."
    if model.task and request.task in ("auto", model.task):
        try:
            cached = _Cached(request, model)
        except Exception as error:
            if blames_disk(error):
                raise
            traceback.print_exc()
            why = f"No graph with a cache gives PyTorch's answers: {reason_to_withhold(error)}."
            if request.task != "auto":
                hint = "Leave `task` out, and the full forward pass is published."
                raise StageError("export", why, hint) from error
            note += f" {why}"
        else:
            plain = replace(request, task=UNKNOWN.name, drop=replace(request.drop, samples=None))
            return cached.join(forward(plain, source))
    source.notes.append(note)
    return forward(request, source)


class _Cached:
    def __init__(self, request: Export, model: LanguageModel) -> None:
        self.request, self.model, self.notes = request, model, list[str]()
        self._rng = np.random.default_rng(0)
        if model.window > _LONGEST:
            model.context = model.window
            self.notes.append(
                f"Its context ends at {model.window:,} tokens. The source attends in another way "
                "past that, which is too long to verify."
            )
        *probes, long = (Probe(feeds, model.run(feeds)) for feeds in self._made_up())
        self.reference, problem = Reference(probes, Rules(model.task)), Exception()
        for build in model.graphs():
            try:
                graphs = build()
                self.graphs = (*graphs, MAIN)
                weights.save_together(graphs, _DRAFT)
                del graphs
                run = self._open(_DRAFT)
                self.error = max(
                    self.reference.check(p, run, request.tolerance) for p in [*probes, long]
                )
                return
            except Exception as error:
                print(f"One way to build it failed: {brief(problem := error)}", flush=True)
        raise problem

    def _open(self, folder: Path) -> Run:
        model = sessions.open_model(folder / self.graphs[0], sessions.without_spinning(Session()))
        return tasks.load(self.model.task).drive(model)

    def _made_up(self) -> Iterator[Values]:
        """The one that is timed, a prompt of one token, runs that continue a cache, a long one."""
        model, config, shape = self.model, self.model.config, self.request.shapes.get("input_ids")
        room, long = model.context or 2**31, max(_LONG, model.window + 16)

        def ids(count: int) -> np.ndarray:
            return self._rng.integers(min(config.vocab_size, 20_000), size=(1, count))

        sizes = (
            (shape.opt[-1] if shape else _PROMPT, _ANSWER, 1),
            (1, 3, 1),
            (5, 19, 7),
            (long, 8, 3),
        )
        for prompt, answer, step in sizes:
            if model.has_encoder and prompt == long:  # Both of its sequences may be long.
                answer, step = min(long // 2, room - 1), 50
            else:
                answer = min(answer, max(room // 3, 2))
            feeds = {"prompt": ids(min(prompt, room if model.has_encoder else room - answer))}
            if model.task == "transcribe":
                frames = 1, config.num_mel_bins, 2 * config.max_source_positions
                feeds["prompt"] = self._rng.normal(0, 0.5, frames).astype(np.float32)
            feeds |= {"start": np.array([model.start])} if model.start else {}
            yield feeds | {"answer": ids(answer)} | ({"step": np.int64(step)} if step > 1 else {})

    def join(self, forward: Exported) -> Exported:
        """Put its graphs beside model.onnx, and make them the ones that are judged and timed."""
        request, model, reference = self.request, self.model, self.reference
        Reference.load().save_as_forward()
        bundle = Bundle(PORTABLE, self.graphs)
        graphs = {name: weights.widened(ir.load(_DRAFT / name)) for name in self.graphs[:-1]}
        operators = Counter(node.op_type for own in graphs.values() for node in own.graph)
        opset = max(own.opset_imports[""] for own in graphs.values())
        ir_version = max(own.ir_version for own in graphs.values())
        weights.save_together({MAIN: ir.load(Path(PORTABLE, MAIN)), **graphs}, Path(PORTABLE))
        del graphs
        shutil.rmtree(_DRAFT)

        served = generator_serving.serve(model, reference, self.notes)
        splits = generator_samples.write(request, model, served, forward.inputs, self.notes)
        run, end = tasks.load(model.task).drive(served), time.monotonic() + request.seconds
        for count, batch in enumerate(read_batches("judge")):
            if count >= REAL_PROBES and time.monotonic() > end:
                break
            feeds = {name: own for name, own in batch.feeds.items() if name != "free"}
            probe = Probe(tasks.load(model.task).at_once(feeds), model.run(feeds), real=True)
            reference.probes += [probe] * (count < REAL_PROBES)
            try:
                self.error = max(self.error, reference.check(probe, run, request.tolerance))
            except MismatchError as error:
                hint = 'Set task = "tensors", and the full forward pass is published.'
                raise StageError("export", f"With a cache, {error}.", hint) from error
        reference.save()
        kind = type(model.model).__name__
        grounds = f"{kind} generates" if request.task == "auto" else "its options say so"
        return replace(
            forward,
            task=ChosenTask(model.task, grounds, served.serving),
            graphs=self.graphs,
            kv_cache=True,
            strategy=f"mobius and {forward.strategy}",
            opset=max(opset, forward.opset),
            ir_version=max(ir_version, forward.ir_version),
            operators=dict(operators),
            attention_blocks=sum(n for op, n in operators.items() if op.endswith("Attention")),
            size_bytes=bundle.size(),
            error=max(self.error, forward.error),
            shapes=tuple(probe.shape for probe in reference.timed()),
            evidence="real" if splits.judge else forward.evidence,
            tune_samples=splits.tune_samples,
            judge_samples=splits.judge_samples,
            notes=(*forward.notes, *self.notes),
        )
