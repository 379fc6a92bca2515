"""The benchmark request: models against a baseline, on the user's samples or on the probes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice

import numpy as np

from onnxd.messages import Benchmark, Benchmarked
from onnxd.runtime.streams import stream_count
from onnxd.worker import tasks
from onnxd.worker.benchmark import timing
from onnxd.worker.errors import brief
from onnxd.worker.evaluate.loading import Loaded
from onnxd.worker.reference.probes import Probe, Reference, Run
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.samples.split import SMALL_BATCH
from onnxd.worker.values import Values, shape_label

_MAX_TIMED_BATCHES = 64


def benchmark(
    request: Benchmark, loaded: Sequence[Run] = (), reference: Reference | None = None
) -> Benchmarked:
    """`loaded` are more candidates, which this process has open."""
    reference, final = reference or Reference.load(), request.goal == "final"
    probes, task = reference.timed(), reference.rules.task
    feeds = probes[0].feeds
    if request.short_call:
        feeds = tasks.load(task).profiled(feeds)[0]
    samples = _samples(request.in_batches)
    if request.rows_per_core:
        samples = [_repeated(samples[0] if samples else feeds, request)]
    candidates = [Loaded(candidate, task, spinning=final) for candidate in request.candidates]
    calls = [*loaded, *(candidate.run for candidate in candidates)]
    baseline = startup = problem = None
    if request.rows_per_core:
        baseline = candidates[0].whole().run
    elif request.baseline:
        try:
            plain = Loaded(request.baseline, task, spinning=final)
            startup, baseline = plain.first_run(feeds), plain.run
        except Exception as error:  # The runtime's own optimizer may break the plain model.
            problem = brief(error, 200)
            print(f"The baseline does not run: {problem}")
    if not request.seconds:
        return Benchmarked((), startup, problem)
    enough = timing.is_decided if request.goal == "rough" else timing.is_precise
    if final and samples:
        enough = timing.is_clear
    axes = reference.rules.batch_axes
    measure = functools.partial(
        timing.measure, baseline, calls, batch_axes=axes, is_uneven=request.is_uneven
    )
    timings = measure(
        samples or feeds, request.seconds, enough, request.min_runs, request.min_rounds
    )
    task_metrics = tasks.load(task).timings
    timings = [
        replace(measured, metrics=task_metrics(call, baseline, feeds))
        for measured, call in zip(timings, calls, strict=True)
    ]
    if request.other_shapes:
        # The other shapes are only reported, so a slow model gets a wide interval, not a long wait.
        # With two rounds, it could span a factor of a thousand.
        for probe in probes:
            inputs = _samples_like(probe) if request.other_shapes == "samples" else [probe.feeds]
            if inputs and probe.shape != timings[0].shape:
                timings += measure(inputs, request.seconds / 30, min_rounds=3)
    return Benchmarked(tuple(timings), startup, problem)


def _samples(in_batches: bool) -> list[Values]:
    """The samples to time. Without any small batch of them, `in_batches` has no effect."""
    judging = read_batches("judge") if in_batches else ()
    small = (batch.feeds for batch in judging if batch.rows == SMALL_BATCH)
    return [*islice(small, _MAX_TIMED_BATCHES)] or [batch.feeds for batch in read_batches("timed")]


def _repeated(feeds: Values, request: Benchmark) -> Values:
    session, row_size = request.candidates[0].session, next(iter(feeds.values()))[0].size
    rows_per_core = math.ceil(request.rows_per_core * session.piece / row_size)
    rows = rows_per_core * stream_count(asdict(session))
    return {name: np.resize(array, (rows, *array.shape[1:])) for name, array in feeds.items()}


def _samples_like(probe: Probe) -> list[Values]:
    """The batches of its shape. A made-up input may be run again where real ones are not."""
    batches = (batch.feeds for batch in read_batches("judge"))
    return [feeds for feeds in batches if shape_label(feeds) == probe.shape]
