"""Time a model against itself 20 times, as a winner is timed, and count the false gains."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from onnxd.config.effort import EFFORTS
from onnxd.messages import Session, is_gain
from onnxd.worker import sessions
from onnxd.worker.benchmark import timing
from onnxd.worker.example import write_example

effort = EFFORTS[sys.argv[1] if len(sys.argv) > 1 else "standard"]
with tempfile.TemporaryDirectory() as folder:
    write_example(Path(folder))
    feeds = {"frames": np.load(Path(folder, "example.npz"))["frames"][:16]}
    timings = []
    for _ in range(20):
        one, other = (
            sessions.open_model(Path(folder, "example.onnx"), Session()) for _ in range(2)
        )
        baseline = partial(one.session.run, None)
        timings += timing.measure(baseline, [other.run], feeds, effort.prove, min_runs=2)
print(" ".join(f"{found.speedup:.2f}" for found in timings))
print(
    f'"No gain" {sum(not is_gain(found.speedup_low) for found in timings)} times in 20 (target: 19)'
)
