"""Drop real models with real samples, and set onnxd beside PyTorch, Optimum and Olive.

Speed is over the baseline at batch 1, in one run. Quality is against the baseline's answers, on
held-out samples that no tool has seen.
"""

import argparse
import os
import subprocess
from functools import partial

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

import onnxd
from cases import CASES, add_arguments, answers, as_inputs, describe_job, divide, drop, quality
from harness import PEERS, peer_python, scratch_site
from onnxd.messages import Session
from onnxd.worker import sessions
from onnxd.worker.benchmark import timing


def peer(name, output, *arguments):
    """Run a peer in its own environment, and open the model that it makes."""
    quiet = {"OLIVE_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    command = [peer_python(name), PEERS / f"{name}_int8.py", *arguments]
    done = subprocess.run(command, env=os.environ | quiet, capture_output=True, text=True)
    try:
        done.check_returncode()
        model = sessions.open_model(output / "model.onnx", Session())
    except Exception as error:
        print(f"  {name} failed: {(done.stderr if done.returncode else str(error)).strip()[-200:]}")
        return {}
    return {f"{name} int8": lambda feeds: model.run({key: feeds[key] for key in model.inputs})}


def compare(site, task, arguments):
    folder, version = site.inbox / "model", site.outbox / "model/latest"
    plain = version / "portable/model.onnx"
    baseline = sessions.open_model(plain, Session())
    dropped, held_out = divide(task, arguments)
    samples, timed = as_inputs(folder, task, held_out, arguments)
    *samples, timed = ({key: feeds[key] for key in baseline.inputs} for feeds in [*samples, timed])
    calibration = []
    if not site.manifest("model")["export"]["attention_blocks"]:
        calibration = [site.root / "calibration.npz"]
        photos, _ = as_inputs(folder, task, dropped[:32], arguments)
        np.savez(*calibration, pixel_values=np.concatenate([p["pixel_values"] for p in photos]))
    contenders = {"onnxd": onnxd.load(version, "cpu").run}
    contenders |= peer("optimum", site.root / "optimum", folder, task, site.root / "optimum")
    contenders |= peer("olive", site.root / "olive", plain, site.root / "olive", *calibration)
    module = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    eager = torch.no_grad()(module.from_pretrained(folder).eval())

    def pytorch(feeds):
        return eager(**{key: torch.from_numpy(value) for key, value in feeds.items()})

    calls = [*contenders.values(), pytorch]
    timings = timing.measure(partial(baseline.session.run, None), calls, timed, 20, min_runs=2)
    expected = answers(baseline.run, samples)
    print(
        f"  {'baseline':14}{timings[0].baseline_p50_ms:7.1f} ms; quality on {len(samples)} samples"
    )
    for name, found in zip([*contenders, "PyTorch eager"], timings, strict=True):
        score = (
            quality(task, expected, answers(contenders[name], samples))
            if name in contenders
            else ""
        )
        interval = f"({found.speedup_low:.2f}–{found.speedup_high:.2f})"
        print(
            f"  {name:14}{found.p50_ms:7.1f} ms {found.speedup:5.2f}× {interval} {score}",
            flush=True,
        )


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
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--next", action="store_true", help="also time a second checkpoint")
    arguments = parser.parse_args()
    for name in arguments.cases or CASES:
        with scratch_site("[providers.cpu]") as site:
            task = drop(site, name, arguments)
            describe_job(site, "job")
            if not arguments.no_peers:
                compare(site, task, arguments)
            if arguments.next:
                next_checkpoint(site)


main()
