"""The benchmark request: models against a baseline, on the probes' inputs."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, replace

import numpy as np

from onnxd.messages import Benchmark, Benchmarked
from onnxd.runtime.streams import stream_count
from onnxd.worker import tasks
from onnxd.worker.benchmark import timing
from onnxd.worker.errors import brief
from onnxd.worker.evaluate.loading import Loaded
from onnxd.worker.reference.probes import Reference, Run


def benchmark(
    request: Benchmark, loaded: Sequence[Run] = (), reference: Reference | None = None
) -> Benchmarked:
    """`loaded` are more candidates, which this process has open."""
    reference, final = reference or Reference.load(), request.goal == "final"
    (opt, *others), task = reference.timed(), reference.rules.task
    if request.rows_per_core:
        rows = request.rows_per_core * stream_count(asdict(request.candidates[0].session))
        opt = replace(
            opt, feeds={n: np.resize(a, (rows, *a.shape[1:])) for n, a in opt.feeds.items()}
        )
    calls = [*loaded, *(Loaded(own, task, spinning=final).run for own in request.candidates)]
    baseline = startup = problem = None
    if request.baseline:
        try:
            plain = Loaded(request.baseline, task, spinning=final)
            startup, baseline = plain.first_run(opt.feeds), plain.run
        except Exception as error:  # The runtime's own optimizer may break the plain model.
            print(f"The baseline does not run: {(problem := brief(error, 200))}")
    if not request.seconds:
        return Benchmarked((), startup, problem)
    enough = timing.is_decided if request.goal == "rough" else timing.is_precise
    axes = reference.rules.batch_axes
    measure = functools.partial(timing.measure, baseline, calls, batch_axes=axes)
    timings = measure(opt.feeds, request.seconds, enough, request.min_runs, request.min_rounds)
    pace = tasks.load(task).timings
    timings = [
        replace(t, metrics=pace(c, baseline, opt.feeds))
        for t, c in zip(timings, calls, strict=True)
    ]
    # Only reported, so a slow model gets a wide interval, not a long wait.
    for probe in others if final else ():
        timings += measure(probe.feeds, request.seconds / 20, min_rounds=2)
    return Benchmarked(tuple(timings), startup, problem)
