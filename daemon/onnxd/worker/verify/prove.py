"""An artifact's final proof: load it as its user will, verify it, time it afresh and profile it."""

import contextlib
import copy
import runpy
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from onnxd.catalog.providers import provider_of
from onnxd.messages import CPU, VERSION, WORK, Proof, Prove, StageError, Tolerance
from onnxd.runtime.session import optional_inputs
from onnxd.worker import tasks
from onnxd.worker.benchmark import benchmark, profile
from onnxd.worker.errors import explained
from onnxd.worker.reference.probes import Reference
from onnxd.worker.reference.tolerance import MismatchError
from onnxd.worker.values import Values, same
from onnxd.worker.verify.trial import rounds

_NOT_PUBLISHED = "It was not published."


@contextlib.contextmanager
def _mismatch_fails(request: Prove, problem: str) -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        message = f"{request.artifact}/{problem}: {error}"
        raise StageError("mismatch", message, _NOT_PUBLISHED) from error


def _replaying_source(model: Any, reference: Reference, tolerance: Tolerance) -> Any:
    """A copy of the model whose `run` expects the runs that the method made at export.

    It verifies each as a probe, and gives the method the source's outputs.
    """
    probes = iter(reference.served)

    def run(feeds: Values) -> Values:
        probe = next(probes, None)
        if not probe or not same(feeds, probe.feeds):
            raise MismatchError("it prepares other inputs")
        # Ties cannot be told without the scores, so indices are left to the other probes.
        indices = reference.rules.picks
        compared = {name: value for name, value in probe.expected.items() if name not in indices}
        reference.check(replace(probe, expected=compared), model.run, tolerance)
        return probe.expected

    twin = copy.copy(model)
    twin.run, twin.engine = run, copy.copy(model.engine)
    twin.engine.on_cpu = True  # The recorded batches have the sizes that a CPU gets.
    return twin


def _prove_method(model: Any, reference: Reference, request: Prove) -> None:
    """The method must make the same runs as at export, and give the same answer."""
    if not reference.call:
        return
    if reference.served:
        model = _replaying_source(model, reference, request.tolerance)
    try:
        answer = getattr(model, reference.call["method"])(*reference.call["arguments"])
    except ModuleNotFoundError as error:  # A provider's own environment may lack a package.
        if error.name and error.name.startswith("onnxd"):
            raise
        print(f"The method was proven only on the portable model: {error}")
        return
    # A generator's method is not fed the source's outputs, and a lossy one may pick other tokens.
    is_exact = request.tolerance == request.exact_tolerance and request.session.provider == CPU
    if (reference.served or is_exact) and not same(answer, reference.call["answer"]):
        raise MismatchError("it reads another answer from the same outputs")


def _prove_optional_inputs(model: Any, feeds: Values) -> None:
    if optional := optional_inputs(model.metadata):
        required = {name: value for name, value in feeds.items() if name not in optional}
        with explained("mismatch", "It does not run without its optional inputs", _NOT_PUBLISHED):
            model.run(required)


def _output_sizes(model: Any) -> dict[str, tuple[int, ...]]:
    return {
        port.name: tuple(size if isinstance(size, int) else -1 for size in port.shape)
        for port in model.output_ports
    }


def _prove_forward_pass(
    request: Prove, forward: Reference, load: Callable[[str], Any], format: str
) -> dict[str, tuple[int, ...]]:
    """Verify a generator's model.onnx or model.ort, and return its output sizes."""
    with _mismatch_fails(request, f"model.{format} differs from the source"):
        model = load(format)
        forward.verify(model.run, request.exact_tolerance)
    return _output_sizes(model)


def prove(request: Prove) -> Proof:
    published = runpy.run_path(f"{VERSION}/run.py")
    reference, forward = Reference.load(), Reference.load_forward()
    task, feeds = reference.rules.task, reference.probes[0].feeds
    drive = tasks.load(task).drive
    has_ort = Path(VERSION, request.artifact, "model.ort").exists()

    def load(format: str) -> Any:
        return published["load"](request.artifact, format=format)

    def load_and_verify(format: str) -> tuple[Any, dict[str, float]]:
        model, graph = load(format), request.entry if forward else f"model.{format}"
        with _mismatch_fails(request, f"{graph} differs from the source"):
            return model, reference.verify(drive(model), request.tolerance, rounds(request.session))

    if forward:
        # Each model is freed before the next is loaded, since each holds the weights.
        sizes = _prove_forward_pass(request, forward, load, "onnx")
        if has_ort:
            _prove_forward_pass(request, forward, load, "ort")
        model, errors = load_and_verify("onnx")
    else:
        model, errors = load_and_verify("onnx")
        if has_ort:
            from_ort, _ = load_and_verify("ort")
            with _mismatch_fails(request, "model.ort differs from model.onnx"):
                reference.require_alike(drive(model), drive(from_ort), request.tolerance)
            del from_ort
        _prove_optional_inputs(model, feeds)
        sizes = _output_sizes(model)
    with _mismatch_fails(request, "run.py fails in its method"):
        _prove_method(model, reference, request)
    proof = Proof(errors, output_sizes=sizes)
    if not request.benchmark:
        return proof

    timed = benchmark(request.benchmark, [drive(model)], reference)
    resident = {}
    if provider_of(request.session).on_gpu and not forward:
        for probe in reference.timed():
            if milliseconds := profile.resident_ms(model, probe.feeds):
                resident[probe.shape] = milliseconds
    path, session = model.engine.graph.path, model.engine.settings
    if forward:
        path = path.with_name(request.entry)
    del model
    operators = profile.by_operator(path, session, task, feeds, path.parent)
    proof = replace(proof, timings=timed.timings, operators=operators, device_p50_ms=resident)
    baseline = request.benchmark.baseline
    if not baseline or timed.baseline_error:
        return proof
    if request.is_baseline:
        return replace(proof, baseline_operators=operators)
    baseline_operators = profile.by_operator(
        baseline.bundle.main, asdict(baseline.session), task, feeds, Path(WORK)
    )
    return replace(proof, baseline_operators=baseline_operators)
