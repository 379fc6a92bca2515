"""The last word on an artifact: loaded as its user will, verified, timed afresh and profiled."""

import contextlib
import copy
import runpy
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from onnxd.catalog.providers import provider_of
from onnxd.messages import CPU, DECODER, VERSION, WORK, Proof, Prove, StageError, Tolerance
from onnxd.worker import tasks
from onnxd.worker.benchmark import benchmark, profile
from onnxd.worker.errors import explained
from onnxd.worker.reference.probes import Reference
from onnxd.worker.reference.tolerance import MismatchError
from onnxd.worker.values import Values, same
from onnxd.worker.verify.trial import rounds

_UNPUBLISHED = "It was not published."


@contextlib.contextmanager
def _published(request: Prove, problem: str) -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        message = f"{request.artifact}/{problem}: {error}"
        raise StageError("mismatch", message, _UNPUBLISHED) from error


def _prove_method(model: Any, reference: Reference, tolerance: Tolerance, is_exact: bool) -> None:
    """The method must make the same runs as at export, and turn the source's outputs into the
    same answer. Each run is verified as a probe is."""
    if not reference.call:
        return
    probes, real = iter(reference.served), model.run

    def run(feeds: Values) -> Values:
        if not (probe := next(probes, None)) or not same(feeds, probe.feeds):
            raise MismatchError("it prepares other inputs")
        # Ties cannot be told without the scores, so indices are left to the other probes.
        compared = {n: v for n, v in probe.expected.items() if n not in reference.rules.picks}
        reference.check(replace(probe, expected=compared), real, tolerance)
        return probe.expected

    twin = model
    if reference.served:  # The batches that were recorded are the CPU's.
        twin = copy.copy(model)
        twin.run, twin.settings = run, {**model.settings, "provider": CPU}
    try:
        answer = getattr(twin, reference.call["method"])(*reference.call["arguments"])
    except ModuleNotFoundError as error:  # A provider's own environment may lack it.
        print(f"The method was proven only on the portable model: {error}")
        return
    # A generator's method is not fed the source's outputs, and a lossy one may pick other tokens.
    if (reference.served or is_exact) and not same(answer, reference.call["answer"]):
        raise MismatchError("it reads another answer from the same outputs")


def _output_sizes(model: Any) -> dict[str, tuple[int, ...]]:
    ports = model.session.get_outputs()
    return {own.name: tuple(d if isinstance(d, int) else -1 for d in own.shape) for own in ports}


def prove(request: Prove) -> Proof:
    published = runpy.run_path(f"{VERSION}/run.py")
    reference = Reference.load()
    task, feeds = reference.rules.task, reference.probes[0].feeds
    drive = tasks.load(task).drive

    forward, formats = Reference.load_forward(), ["onnx"]
    formats += ["ort"] * Path(VERSION, request.artifact, "model.ort").exists()

    def load(format: str) -> Any:
        return published["load"](request.artifact, format=format)

    def verified(format: str) -> tuple[Any, dict[str, float]]:
        model, name = load(format), DECODER if forward else f"model.{format}"
        with _published(request, f"{name} differs from the source"):
            return model, reference.verify(drive(model), request.tolerance, rounds(request.session))

    sizes: dict[str, tuple[int, ...]] = {}
    for format in formats if forward else ():
        with _published(request, f"model.{format} differs from the source"):
            forward.verify((model := load(format)).run, request.exact_tolerance)  # type: ignore[union-attr]
        sizes, model = sizes or _output_sizes(model), None
    model, errors = verified("onnx")
    if "ort" in formats and not forward:
        with _published(request, "model.ort differs from model.onnx"):
            reference.require_alike(drive(model), drive(verified("ort")[0]), request.tolerance)
    is_exact = request.tolerance == request.exact_tolerance and request.session.provider == CPU
    with _published(request, "run.py fails in its method"):
        _prove_method(model, reference, request.tolerance, is_exact)
    if not forward and model.defaults:
        given = {name: own for name, own in feeds.items() if name not in model.defaults}
        with explained("mismatch", "It does not run without its optional inputs", _UNPUBLISHED):
            model.run(given)
    proof = Proof(errors, output_sizes=sizes or _output_sizes(model))
    if not request.benchmark:
        return proof
    timed = benchmark(request.benchmark, [drive(model)], reference)
    probes = reference.timed() if provider_of(request.session).on_gpu and not forward else []
    resident = {p.shape: ms for p in probes if (ms := profile.resident_ms(model, p.feeds))}
    path, settings, plain = model.path, model.settings, request.benchmark.baseline
    path = path.with_name(DECODER) if forward else path
    del model
    after = profile.by_operator(path, settings, task, feeds, path.parent)
    proof = replace(proof, timings=timed.timings, operators=after, device_p50_ms=resident)
    if not plain or timed.baseline_error:
        return proof
    before = profile.by_operator(plain.bundle.main, asdict(plain.session), task, feeds, Path(WORK))
    return replace(proof, baseline_operators=before)
