"""Drop real models with real samples, and set onnxd beside other tools.

Speed is over the baseline at batch 1 and 16, in one run. Quality is against the baseline's answers,
on held-out samples that no tool has seen.
"""

import argparse
from functools import partial

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import onnxd
import peers
from cases import CASES, add_arguments, answers, as_inputs, describe_job, divide, drop, quality
from harness import processor, scratch_site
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
        "openvino": partial(peers.openvino, plain, scratch),
        "nncf": partial(peers.openvino, plain, scratch, calibration),
        "olive": partial(peers.exported_by, "olive", olive, *olive_arguments),
        "optimum": partial(peers.exported_by, "optimum", optimum, folder, task, optimum),
    }
    found = {"onnxd": onnxd.load(site.outbox / "model/latest", "cpu").run}
    for name in wanted:
        try:
            found[name] = makers[name]()
            found[name](calibration[0])
        except Exception as error:
            found.pop(name, None)
            print(f"  {name} failed: {str(error)[-200:]}")
    return found


def compare(site, task, arguments):
    baseline = sessions.open_model(site.outbox / "model/latest/portable/model.onnx", Session())

    def read(items):
        samples, timed = as_inputs(site.inbox / "model", task, items, arguments)
        return [{key: feeds[key] for key in baseline.inputs} for feeds in [*samples, timed]]

    dropped, held_out = divide(task, arguments)
    *samples, timed_feeds = read(held_out)
    calls = contenders(site, task, read(dropped[:64])[:-1], arguments.peers)
    plain, expected = baseline.engine.bare_call(), answers(baseline.run, samples)
    timings = []
    for rows in (1, 16):
        batch = {key: value.repeat(rows, 0) for key, value in timed_feeds.items()}
        timings.append(timing.measure(plain, [*calls.values()], batch, 8, min_runs=2))
    milliseconds = " / ".join(f"{at_batch[0].baseline_p50_ms:.1f}" for at_batch in timings)
    print(
        f"  at batch 1 / 16 the baseline takes {milliseconds} ms; quality on {len(samples)} samples"
    )
    for (name, call), *found in zip(calls.items(), *timings, strict=True):
        speeds = (f"{t.speedup:.2f}× ({t.speedup_low:.2f}–{t.speedup_high:.2f})" for t in found)
        print(f"  {name:12}{' / '.join(speeds)}  {quality(task, expected, answers(call, samples))}")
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
    parser.add_argument("--next", action="store_true", help="also time a second checkpoint")
    arguments = parser.parse_args()
    print(processor())
    for name in arguments.cases or CASES:
        with scratch_site("[providers.cpu]") as site:
            task = drop(site, name, arguments)
            describe_job(site, "job")
            if arguments.peers:
                compare(site, task, arguments)
            if arguments.next:
                next_checkpoint(site)


main()
