"""Where a model's time goes: by operator, and on a GPU without the copies."""

from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

from onnxd.messages import VERSION, OperatorTime
from onnxd.runtime import Model, OpenOptions
from onnxd.runtime.engine import SessionSettings
from onnxd.worker import tasks
from onnxd.worker.benchmark import timing
from onnxd.worker.errors import brief
from onnxd.worker.values import Values


def resident_ms(model: Any, feeds: Values) -> float | None:
    """The time with inputs and outputs that stay on the GPU, or None if their types forbid that."""
    try:
        inputs = {name: model.to_device(value) for name, value in feeds.items()}
        model.run(inputs, device_outputs=True)
    except Exception as error:
        print(f"It does not run on device arrays: {brief(error)}")
        return None
    calls = [lambda _: model.run(inputs, device_outputs=True)]
    (measured,) = timing.measure(None, calls, feeds, 0.1, min_runs=2)
    return measured.p50_ms


def by_operator(
    path: Path, session: SessionSettings, task_name: str, feeds: Values, folder: Path
) -> tuple[OperatorTime, ...]:
    """Write profile.json into `folder`, and sum its time by operator, slowest first."""
    # A replayed CUDA graph runs no node of its own, so there would be nothing to see.
    provider_options = dict(session["provider_options"])
    provider_options.pop("enable_cuda_graph", None)
    # Pieces would run in other sessions than the one that is profiled.
    session = {**session, "provider_options": provider_options, "pinned": False, "piece": 0}
    options = OpenOptions(profile_path=folder / "profile.json")
    model, task = Model(path, session, root=Path(VERSION), options=options), tasks.load(task_name)
    runs = task.profiled(feeds)
    for run_feeds in runs:
        task.drive(model)(run_feeds)

    durations: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for run in model.end_profile():
        durations[run.operator, run.provider, run.node].append(run.microseconds)
    # By operator and provider, the milliseconds of each node.
    spent: dict[tuple[str, str], list[float]] = defaultdict(list)
    for (operator, provider, _name), micros in durations.items():
        # The median leaves out the first run; a node in a loop runs more than once in each.
        spent[operator, provider].append(median(micros) * len(micros) / len(runs) / 1000)
    total = sum(map(sum, spent.values())) or 1
    return tuple(
        OperatorTime(*key, len(nodes), sum(nodes), sum(nodes) / total)
        for key, nodes in sorted(spent.items(), key=lambda item: -sum(item[1]))
    )
