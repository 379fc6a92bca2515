"""Drop the CPU benchmark's models on OpenVINO, and time each winner against the CPU's baseline.

The two runtimes cannot share a process, so the winner answers over a pipe, in the same run.
"""

import argparse
import subprocess
from pathlib import Path

import numpy as np

from cases import add_arguments, as_inputs, describe_job, divide, drop
from harness import scratch_site
from onnxd.messages import Session
from onnxd.worker import sessions
from onnxd.worker.benchmark import timing

SERVER_SCRIPT = """
import sys, numpy
sys.path.insert(0, sys.argv[1])
import run
model, feeds = run.load("openvino"), dict(numpy.load(sys.argv[2]))
while sys.stdin.read(1):
    model.run(feeds)
    print(flush=True)
"""


def compare(site, task, arguments):
    version = site.outbox / "model/latest"
    baseline = sessions.open_model(version / "portable/model.onnx", Session())
    _, timed = as_inputs(site.inbox / "model", task, divide(task, arguments)[1], arguments)
    feeds = {name: timed[name] for name in baseline.inputs}
    np.savez(site.root / "feeds.npz", **feeds)
    command = [arguments.python, "-I", "-B", "-c", SERVER_SCRIPT, version, site.root / "feeds.npz"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as server:

        def ask(_):
            server.stdin.write(b".")
            assert server.stdout.readline()

        plain = baseline.engine.bare_call()
        (found,) = timing.measure(plain, [ask], feeds, 15, min_runs=2)
    print(
        f"  {found.p50_ms:.1f} ms, {found.speedup:.2f}× ({found.speedup_low:.2f}–"
        f"{found.speedup_high:.2f}) over the CPU provider's baseline",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--python", type=Path, required=True, help="OpenVINO's interpreter")
    parser.set_defaults(limit=50)
    arguments = parser.parse_args()
    for name in arguments.cases or ("distilbert", "minilm", "resnet"):
        config = f'[providers.openvino]\npython = "{arguments.python.absolute()}"'
        with scratch_site(config) as site:
            task = drop(site, name, arguments)
            describe_job(site, "job")
            compare(site, task, arguments)


main()
