"""Turn a drop into the portable model, and prove it against the source."""

import contextlib
import copy
import itertools
import shutil
import time
import traceback
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import onnx

from onnxd.catalog.tasks import TASKS
from onnxd.messages import (
    PORTABLE,
    Bundle,
    Export,
    Exported,
    SampleHints,
    StageError,
    is_model_config,
    private,
)
from onnxd.worker import sessions, tasks
from onnxd.worker.errors import blames_disk, brief, is_own_fault
from onnxd.worker.export import outputs
from onnxd.worker.export.evidence import weigh
from onnxd.worker.export.formats import open_source
from onnxd.worker.export.missing import probe_missing
from onnxd.worker.export.probing import Probing, first_clues
from onnxd.worker.export.serving import serve
from onnxd.worker.graph import protos
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.inputs.search import TIES
from onnxd.worker.reference.noise import learn_floors
from onnxd.worker.reference.probes import Reference, Run
from onnxd.worker.reference.source import Source
from onnxd.worker.reference.tolerance import MismatchError
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.samples.context import gather_assets, model_config
from onnxd.worker.samples.labels import class_names
from onnxd.worker.samples.split import REAL_PROBES

_QUANTIZED = (
    *("QLinear", "QuantizeLinear", "DequantizeLinear", "MatMulInteger", "ConvInteger"),
    *("DynamicQuantize", "MatMulNBits", "QAttention", "QGemm"),
)
_BREAK_TIES = {"TopK", "ArgMax", "ArgMin", "NonMaxSuppression", "MaxUnpool"}


def export(request: Export) -> Exported:
    gather_assets(request.drop.assets)
    source = open_source(request)
    if source.generator is None:
        return _export(request, source)
    from onnxd.worker.export import generators  # It imports torch.

    return generators.export(request, source, _export)


def _export(request: Export, source: Source) -> Exported:
    path = Bundle(PORTABLE).main
    task = tasks.recognize(first_clues(request, source))
    errors: dict[str, str] = {}
    first_error = None
    for strategy, write in tasks.load(task.name).exporters(source):
        shutil.rmtree(path.parent, ignore_errors=True)
        path.parent.mkdir(parents=True)
        written = False
        try:
            write(path)
            written = True
            return _Verification(request, source, path).run(strategy, errors)
        except StageError:
            raise
        except Exception as error:
            if blames_disk(error):
                raise
            print(f"--- {strategy} failed", flush=True)
            traceback.print_exc()
            # The exporter wraps the error that matters in advice about itself.
            cause = error
            while type(cause).__module__.startswith("torch.onnx") and isinstance(
                cause.__cause__, Exception
            ):
                cause = cause.__cause__
            errors[strategy] = brief(cause, 300)
            if written and request.drop.samples and not isinstance(error, MismatchError):
                errors[strategy] = private(errors[strategy])
            first_error = first_error or error
    if first_error and is_own_fault(first_error):
        raise first_error
    raise source.failure(errors)


def _check(path: Path) -> str:
    """The checker errs both ways, so its verdict is recorded and the runtime decides."""
    try:
        onnx.checker.check_model(path)
    except Exception as error:
        return brief(error, 200).removeprefix("ValidationError: ")
    return "passed"


def _precision(model: onnx.ModelProto) -> Literal["float32", "half", "quantized"]:
    nodes = list(protos.all_nodes(model.graph))
    if any(node.op_type.startswith(_QUANTIZED) for node in nodes):
        return "quantized"
    types = {tensor.data_type for _, tensor in protos.all_tensors(model.graph)}
    types |= {protos.element(v.type).elem_type for v in (*model.graph.input, *model.graph.output)}
    types |= {protos.attribute(node, "to", 0) for node in nodes if node.op_type == "Cast"}
    return "half" if types & {onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16} else "float32"


def _attention_blocks(facts: GraphFacts) -> int:
    """Softmaxes that feed a product of two activations, and blocks that came fused."""

    def attends(name: str) -> bool:
        products = (use.node for use in facts.uses(name) if use.node.op_type == "MatMul")
        return any(node.input[1] not in facts.weights for node in products)

    nodes = {id(node): node for node in facts.producers.values()}.values()
    return sum(
        node.op_type.endswith("Attention")
        or (node.op_type == "Softmax" and attends(node.output[0]))
        for node in nodes
    )


class _Verification:
    def __init__(self, request: Export, source: Source, path: Path) -> None:
        self.request, self.source, self.path = request, source, path
        model, added = onnx.load(path, load_external_data=False), list[str]()
        clues = first_clues(request, source, GraphFacts(model))
        if derive := tasks.load(tasks.recognize(clues).name).extend(clues, path, added):
            del model, clues
            model = onnx.load(path, load_external_data=False)
        self.opset, self.precision = protos.default_opset(model), _precision(model)
        self.ir_version = model.ir_version
        self.operators = Counter(node.op_type for node in protos.all_nodes(model.graph))
        self.facts = GraphFacts(model)
        self.probing = Probing(request, source, self.facts, derive)
        self.notes = self.probing.notes
        self.notes += added

    def run(self, strategy: str, earlier: dict[str, str]) -> Exported:
        request, source, facts = self.request, self.source, self.facts
        checker = _check(self.path)
        if checker != "passed":
            self.notes.append(
                f"Warning: the ONNX checker objects, but the runtime runs it: {checker}"
            )
        model = sessions.open_plain(self.path, source.hints.libraries)
        probes, clues = self.probing.probes(), self.probing.clues
        rules = outputs.learn_rules(clues, probes, self.probing.run)
        run = tasks.load(rules.task).drive(model)
        outputs.add_scores(self.path, facts, probes, rules, source.hints.libraries)
        reference = Reference(probes, rules)
        tolerance = request.tolerance if self.precision == "float32" else request.half_tolerance
        rules.batch_axes = self.probing.dimensions.batch_axes()
        errors = self._verify(reference, run, tolerance)
        self._verify_awkward(reference, run, tolerance)

        # The other samples too, as far as time allows: the gate takes this model for the source.
        end = time.monotonic() + request.seconds
        for batch in itertools.chain(
            itertools.islice(read_batches("judge"), REAL_PROBES, None), read_batches("tune")
        ):
            if time.monotonic() > end:
                break
            probe = self.probing.real_probe(batch)
            # Ties cannot be told without the scores, so indices are left to the probes.
            probe.expected = {k: v for k, v in probe.expected.items() if k not in rules.picks}
            reference.check(probe, run, tolerance)
        row_size = outputs.separable_row_size(facts, probes, rules, run)
        evidence, why = weigh(probes, rules, run)
        del model, run
        if real := sorted((probe for probe in probes if probe.real), key=lambda p: p.shape):
            reference.missing, rules.nan_reaches = probe_missing(real[-1], self.probing.run)
        serving = self._serve(reference)
        reference.save()

        self.notes += [why] if why else []
        self.notes += [
            f'Output "{name}" is random, so its values were not compared.' for name in rules.random
        ]
        if source.format != "onnx":
            self.notes += [
                f"Export by {name} failed: {text}"
                for name, text in earlier.items()
                if name != strategy
            ]
        batching, label_names = self.probing.batching, source.hints.label_names
        has_model_config = is_model_config(model_config())
        if not has_model_config:  # It is not published, and `compare` needs the names in it.
            label_names = class_names(label_names)
        return Exported(
            task=replace(tasks.recognize(clues), serving=serving),
            wide_batch=batching.largest * (batching.wide and not batching.fixed),
            row_size=row_size,
            has_model_config=has_model_config,
            judged_rows=tuple(map(tuple, self.probing.splits.judge)),
            format=source.format,
            strategy=strategy,
            opset=self.opset,
            ir_version=self.ir_version,
            checker=checker,
            inputs=tuple(facts.inputs),
            outputs=tuple(facts.outputs),
            precision=self.precision,
            operators=dict(self.operators),
            attention_blocks=_attention_blocks(facts),
            graphs=TASKS[rules.task].graphs,
            size_bytes=Bundle(PORTABLE, TASKS[rules.task].graphs).size(),
            evidence=evidence,
            error=max(errors.values()),
            shapes=tuple(probe.shape for probe in reference.timed()),
            random_outputs=tuple(rules.random),
            tune_samples=self.probing.splits.tune_samples,
            judge_samples=self.probing.splits.judge_samples,
            kv_cache=source.hints.kv_cache,
            libraries=source.hints.libraries,
            notes=tuple(self.notes),
            versions=sessions.versions() | {"onnx": onnx.__version__} | source.hints.versions,
            sample_hints=SampleHints(
                rules.task == "classify", tuple(label_names), source.hints.image_defaults
            ),
        )

    def _verify(self, reference: Reference, run: Run, tolerance: float) -> dict[str, float]:
        # An ONNX file equals itself exactly, so only its candidates would meet its noise.
        with contextlib.suppress(MismatchError):
            errors = reference.verify(run, tolerance) if self.source.hints.examples else {}
            if errors and max(errors.values()) < tolerance / 3:
                return errors
        if variant := self.source.harmless_variant():
            self.notes += learn_floors(reference.probes, reference.rules, tolerance, *variant)
        return reference.verify(run, tolerance)

    def _verify_awkward(self, reference: Reference, run: Run, tolerance: float) -> None:
        libraries = self.source.hints.libraries
        for probe in self.probing.awkward():
            outputs.add_scores(self.path, self.facts, [probe], reference.rules, libraries)
            with contextlib.suppress(MismatchError):
                reference.check(probe, run, tolerance)
                continue
            # An input this odd may have a noise floor of its own, which excuses nothing elsewhere.
            alone = Reference([probe], copy.deepcopy(reference.rules))
            if variant := self.source.harmless_variant():
                said = learn_floors([probe], alone.rules, tolerance, *variant)
                self.notes += [
                    f"At shape {probe.shape} {probe.about}".rstrip() + f": {own}" for own in said
                ]
            try:
                alone.verify(run, tolerance)
            except MismatchError:
                if probe.about != TIES or not self.operators.keys() & _BREAK_TIES:
                    raise
                self.notes.append("Where inputs tie exactly, it may pick another than PyTorch.")

    def _serve(self, reference: Reference) -> dict[str, Any]:
        probing, context = self.probing, self.probing.context()
        batches = {"batch": probing.fixed_batch(), "max_batch": probing.max_batch()}
        preprocess, libraries = self.request.preprocess, self.source.hints.libraries
        serving = serve(reference, context, preprocess, batches, libraries, probing.run)
        self.notes += context.notes
        return serving
