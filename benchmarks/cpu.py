"""Drop real models with real samples, and set onnxd beside other tools.

Speed is over the baseline, in one run. Quality is against the baseline's answers. Both are measured
on held-out samples that no tool has seen.
"""

import argparse
import tempfile
from functools import partial
from itertools import chain, product
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import onnxd
import peers
from cases import CASES, add_arguments, answers, describe_job, divide, drop, quality, workloads
from harness import Site, processor
from onnxd.messages import Session
from onnxd.worker import sessions
from onnxd.worker.benchmark import timing

PEERS = ("onnxruntime", "openvino", "nncf", "olive", "optimum")


def contenders(site, task, calibration, wanted):
    folder, plain = site.inbox / "model", site.outbox / "model/latest/portable/model.onnx"
    is_static = not site.manifest("model")["export"]["attention_blocks"]
    scratch = site.root
    olive, optimum = scratch / "olive", scratch / "optimum"
    olive_arguments = [plain, olive]
    if is_static:
        arrays = {key: [feeds[key][0] for feeds in calibration] for key in calibration[0]}
        np.savez(scratch / "calibration.npz", **arrays)
        olive_arguments.append(scratch / "calibration.npz")
    makers = {
        "onnxruntime": partial(peers.runtime_int8, plain, scratch, calibration, is_static),
        "openvino": partial(peers.openvino, plain),
        "nncf": partial(peers.nncf, plain, scratch, calibration),
        "olive": partial(peers.exported_by, "olive", olive, *olive_arguments),
        "optimum": partial(peers.exported_by, "optimum", optimum, folder, task, optimum),
    }
    model = onnxd.load(site.outbox / "model/latest")
    print(f"  load() gives the winner on {model.provider}")
    found = {"onnxd": model.run}
    for name in wanted:
        try:
            found[name] = makers[name]()
            found[name](calibration[0])
        except Exception as error:
            found.pop(name, None)
            print(f"  {name} failed: {str(error)[-200:]}")
    return found


def compare(site, case, arguments):
    folder, task = site.inbox / "model", case.task
    baseline = sessions.open_model(site.outbox / "model/latest/portable/model.onnx", Session())
    read = partial(workloads, folder, case, inputs=list(baseline.inputs))
    dropped, held_out = divide(case, folder, arguments)
    calibration, timed = next(iter(read(dropped).values()))[:64], read(held_out)
    samples = next(iter(timed.values()))
    calls = contenders(site, task, calibration, arguments.peers)
    plain, expected = baseline.engine.bare_call(), answers(task, baseline.run, samples)
    # An engine prepares each new shape once, which a short timing would count as if it recurred.
    for call, feeds in product([plain, *calls.values()], chain(*timed.values())):
        call(feeds)
    # Total times are compared, so that the rows which onnxd runs twice count in full.
    timings = [
        timing.measure(plain, [*calls.values()], feeds, arguments.seconds, is_uneven=True)
        for feeds in timed.values()
    ]
    milliseconds = " / ".join(f"{found[0].baseline_p50_ms:.1f}" for found in timings)
    print(f"  {' / '.join(timed)}: the baseline takes {milliseconds} ms; {len(samples)} held out")
    for (name, call), *found in zip(calls.items(), *timings, strict=True):
        speeds = (f"{t.speedup:.2f}× ({t.speedup_low:.2f}–{t.speedup_high:.2f})" for t in found)
        score = quality(task, expected, answers(task, call, samples))
        print(f"  {name:12}{' / '.join(speeds)}  {score}")
    leads = (ours.speedup / max(t.speedup for t in others) for ours, *others in timings if others)
    print("  lead over the fastest peer:", " / ".join(f"{lead:.2f}×" for lead in leads), flush=True)


def next_checkpoint(site):
    """The same architecture, with every weight moved a little."""
    path = site.inbox / "model/model.safetensors"
    moved = {
        key: value * (1 + 0.002 * torch.randn_like(value))
        if value.is_floating_point()
        else value.clone()
        for key, value in load_file(path).items()
    }
    path.unlink()
    save_file(moved, path, {"format": "pt"})
    describe_job(site, "next checkpoint")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=PEERS[:3])
    parser.add_argument("--seconds", type=float, default=45, help="the most for each timing")
    parser.add_argument("--next", action="store_true", help="also time a second checkpoint")
    parser.add_argument("--keep", type=Path, help="a folder for the sites, which a rerun reuses")
    arguments = parser.parse_args()
    print(processor())
    for name in arguments.cases or CASES:
        case = CASES[name]
        print(f"{name}: {case.model}", flush=True)
        with tempfile.TemporaryDirectory(prefix="onnxd-benchmark-") as scratch:
            site = Site((arguments.keep or Path(scratch)) / name, "")
            if not site.outbox.exists():
                drop(site, case, arguments)
                describe_job(site, "job")
            compare(site, case, arguments)
            if arguments.next:
                next_checkpoint(site)


main()
