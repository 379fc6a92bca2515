"""Where a model's time goes: by operator, and on a GPU without the copies."""

import json
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import onnxruntime as ort

from onnxd.messages import OperatorTime
from onnxd.runtime.session import Model, Settings
from onnxd.worker import tasks
from onnxd.worker.benchmark import timing
from onnxd.worker.errors import brief
from onnxd.worker.values import Values


def resident_ms(model: Any, feeds: Values) -> float | None:
    """The time with inputs and outputs that stay on the GPU, where their types can."""
    try:
        inputs = {name: model.to_device(value) for name, value in feeds.items()}
        model.run(inputs, device_outputs=True)
    except Exception as error:
        print(f"It does not run on device arrays: {brief(error)}")
        return None
    (found,) = timing.measure(None, [lambda _: model.run(inputs, True)], feeds, 0.1, min_runs=2)
    return found.p50_ms


def by_operator(
    path: Path, settings: Settings, task: str, feeds: Values, folder: Path
) -> tuple[OperatorTime, ...]:
    """Write profile.json into `folder`, and sum its time by operator, slowest first."""
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(folder / "profile")
    # A replayed CUDA graph runs no node of its own, so there would be nothing to see.
    plain = {k: v for k, v in settings["provider_options"].items() if k != "enable_cuda_graph"}
    settings = {**settings, "provider_options": plain, "pinned": False}
    model = Model(path, settings, options=options)
    for own in (runs := tasks.load(task).profiled(feeds)):
        tasks.load(task).drive(model)(own)
    profile = Path(model.session.end_profiling()).replace(folder / "profile.json")
    # Names of nodes are written unescaped.
    events = json.loads(profile.read_bytes(), strict=False)

    durations: dict[tuple[str, str, str], list[int]] = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time"):
            details = event["args"]
            durations[details["op_name"], details["provider"], event["name"]].append(event["dur"])
    spent: dict[tuple[str, str], list[float]] = defaultdict(list)
    for (operator, provider, _name), micros in durations.items():
        # The median leaves out the first run; a node in a loop runs more than once in each.
        spent[operator, provider].append(median(micros) * len(micros) / len(runs) / 1000)
    total = sum(map(sum, spent.values())) or 1
    return tuple(
        OperatorTime(*key, len(nodes), sum(nodes), sum(nodes) / total)
        for key, nodes in sorted(spent.items(), key=lambda item: -sum(item[1]))
    )
