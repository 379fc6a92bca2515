"""Time a model against itself 20 times, as a winner is timed, and count the false gains."""

import sys
import tempfile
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
        first = sessions.open_model(Path(folder, "example.onnx"), Session())
        second = sessions.open_model(Path(folder, "example.onnx"), Session())
        baseline = first.engine.bare_call()
        timings += timing.measure(baseline, [second.run], feeds, effort.prove, min_runs=2)
print(" ".join(f"{found.speedup:.2f}" for found in timings))
no_gains = sum(not is_gain(found.speedup_low) for found in timings)
print(f'"No gain" {no_gains} times in 20 (target: 19)')
