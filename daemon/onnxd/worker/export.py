"""Turn a drop into the portable model, and prove it against the source."""

from __future__ import annotations

import itertools
import shutil
import time
import traceback
from collections import Counter
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from onnxd.messages import PORTABLE, Export, Exported, StageError
from onnxd.worker import outputs, protos, sessions
from onnxd.worker.errors import brief, explained
from onnxd.worker.formats import open_source
from onnxd.worker.formats.source import Source
from onnxd.worker.inputs.dimensions import Dimensions
from onnxd.worker.inputs.fill import Filler
from onnxd.worker.inputs.graph import GraphFacts
from onnxd.worker.inputs.search import InputSearch, feed_shapes
from onnxd.worker.reference import Probe, Reference
from onnxd.worker.samples import split
from onnxd.worker.samples.batches import Batch, read_batches
from onnxd.worker.samples.context import Context, gather_assets, npz_hint
from onnxd.worker.values import is_float, leaves, shape_label

_REAL_PROBES = 3
_QUANTIZED = (
    *("QLinear", "QuantizeLinear", "DequantizeLinear", "MatMulInteger", "ConvInteger"),
    *("DynamicQuantize", "MatMulNBits", "QAttention", "QGemm"),
)


def export(request: Export) -> Exported:
    gather_assets(request.drop)
    source, path = open_source(request), Path(PORTABLE)
    errors: dict[str, str] = {}
    for strategy, write in source.strategies():
        shutil.rmtree(path.parent, ignore_errors=True)
        path.parent.mkdir(parents=True)
        try:
            write(path)
            return _Verification(request, source, path).run(strategy, errors)
        except StageError:
            raise
        except Exception as error:
            print(f"--- {strategy} failed", flush=True)
            traceback.print_exc()
            # The exporter wraps the error that matters in advice about itself.
            cause = error
            while type(cause).__module__.startswith("torch.onnx") and isinstance(
                cause.__cause__, Exception
            ):
                cause = cause.__cause__
            errors[strategy] = brief(cause, 300)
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
        model = onnx.load(path, load_external_data=False)
        self.opset, self.precision = protos.default_opset(model), _precision(model)
        self.ir_version = model.ir_version
        self.operators = Counter(node.op_type for node in protos.all_nodes(model.graph))
        self.facts = GraphFacts(model)
        self.dimensions = Dimensions(self.facts, request.shapes, source.hints.sizes)
        self.notes = list(source.notes)
        self.tuning = self.judging = 0
        self.labelled = False
        self.fixed_rows: int | None = None

    def run(self, strategy: str, earlier: dict[str, str]) -> Exported:
        request, source, facts = self.request, self.source, self.facts
        checker = _check(self.path)
        if checker != "passed":
            self.notes.append(
                f"Warning: the ONNX checker objects, but the runtime runs it: {checker}"
            )
        run = sessions.open_plain(self.path, source.hints.libraries).run
        probes = self._probes()
        rules = outputs.learn_rules(facts, probes, source.run)
        rules.measures = outputs.measures(
            facts, request.accuracy, source.hints.classifier or self.labelled
        )
        outputs.add_scores(self.path, facts, probes, rules, source.hints.libraries)
        reference = Reference(probes, rules)
        tolerance = request.tolerance if self.precision == "float32" else request.half_tolerance
        errors = reference.verify(run, tolerance)

        # The other samples too, as far as time allows: the gate takes this model for the source.
        end = time.monotonic() + request.seconds
        for batch in itertools.chain(
            itertools.islice(read_batches("judge"), _REAL_PROBES, None), read_batches("tune")
        ):
            if time.monotonic() > end:
                break
            probe = self._real_probe(batch)
            # Ties cannot be told without the scores, so indices are left to the probes.
            probe.expected = {k: v for k, v in probe.expected.items() if k not in rules.picks}
            reference.check(probe, run, tolerance)
        reference.save()

        evidence, why = outputs.evidence(probes, rules)
        self.notes += [why] if why else []
        self.notes += [
            f'Output "{name}" is random, so its values were not compared.' for name in rules.random
        ]
        if source.format != "onnx":
            self.notes += [f"Export by {name} failed: {text}" for name, text in earlier.items()]
        return Exported(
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
            size_bytes=protos.size_on_disk(self.path),
            evidence=evidence,
            error=max(errors.values()),
            shapes=tuple(probe.shape for probe in reference.timed()),
            random_outputs=tuple(rules.random),
            tune_samples=self.tuning,
            judge_samples=self.judging,
            kv_cache=source.hints.kv_cache,
            libraries=source.hints.libraries,
            notes=tuple(self.notes),
            versions=sessions.versions() | {"onnx": onnx.__version__} | source.hints.versions,
        )

    def _probes(self) -> list[Probe]:
        hints, dimensions = self.source.hints, self.dimensions
        samples = self._samples()
        first = samples[0].feeds if samples else {}
        filler = Filler(self.facts, first or hints.examples)
        search = InputSearch(dimensions, filler, self.source.try_inputs)
        made = search.probes(dimensions.sizes_of(feed_shapes(first)), hints.edges)
        if not made:
            name, hint = self.source.name, npz_hint(self.facts.inputs)
            if search.gave_nan and not samples:
                message = f"{name} gives NaN on every made-up input, and NaN never passes."
                raise StageError("nan", message, f"Check its weights for NaN. {hint}")
            if self.request.shapes and not search.gave_nan:
                message = f"{name} does not run at the shape in [shapes]: {search.problem}."
                raise StageError("options", message, "Correct [shapes] in the options file.")
            if not samples:
                raise StageError(
                    "no-inputs", f"No made-up inputs suit {name}: {search.problem}.", hint
                )
        sizes = [dimensions.sizes_of(feed_shapes(probe.feeds)) for probe in made]
        for limit in ("min", "max") if made else ():
            if not any(dimensions.pinned[limit].items() <= own.items() for own in sizes):
                self.notes.append(f"The source does not run at the {limit} shape in [shapes].")
        rows = {own[symbol] for own in sizes for symbol in dimensions.batches if symbol in own}
        if len(rows) == 1:
            self.fixed_rows = min(rows)
            self.notes.append(
                f"Only batch {min(rows)} runs, although the batch axis is declared dynamic."
            )
            samples = self._samples() if samples else samples
        probes = made + [self._real_probe(batch) for batch in samples]
        # Time real data where it has the right shape: some models' work depends on their input.
        opt = next((p for p in probes if p.real and p.shape == probes[0].shape), probes[0])
        return [opt, *(probe for probe in probes if probe is not opt)]

    def _samples(self) -> list[Batch]:
        """Split and write the samples, and return the first few batches."""
        request, hints = self.request, self.source.hints
        if not request.drop.samples or not self.facts.inputs:
            return []
        classes = outputs.class_count(self.facts)
        context = Context(
            request.drop.samples,
            self.facts.inputs,
            classes,
            hints.image_defaults,
            hints.label_names,
        )
        samples = split.read_samples(request, context)
        leading = (self.facts.inputs[0].shape or ("?",))[0]
        fixed = self.fixed_rows or (
            leading if isinstance(leading, int) and not samples.one_at_a_time else None
        )
        self.tuning, self.judging = split.write_shares(
            samples, context, fixed, request.accuracy.min_samples
        )
        self.labelled = samples.labels is not None
        self.notes += [note for note in context.notes if note not in self.notes]
        return list(itertools.islice(read_batches("judge"), _REAL_PROBES))

    def _real_probe(self, batch: Batch) -> Probe:
        name, shape = self.request.drop.samples, shape_label(batch.feeds)
        with explained(
            "samples",
            f"The model does not run on {name} at shape {shape}",
            npz_hint(self.facts.inputs),
        ):
            expected = self.source.run(batch.feeds)
        if any(is_float(a) and np.isnan(a).any() for a in leaves(list(expected.values()))):
            message = f"The source itself gives NaN on {name}, and NaN never passes."
            raise StageError("nan", message, "Check the weights and the samples for NaN.")
        return Probe(batch.feeds, expected, real=True)
