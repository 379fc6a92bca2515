"""Drop real models with real samples, and set onnxd beside PyTorch, Optimum and Olive.

Speed is over the baseline at batch 1, in one run. Quality is against the baseline's answers.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import onnxd
from harness import fetch, scratch_site
from onnxd.messages import Session
from onnxd.worker import sessions, timing

PEERS = Path(__file__).parent / "peers"
ENVIRONMENTS = Path(__file__).parent / ".peers"
CASES = {
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "text-classification",
    ),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
    "resnet": ("microsoft/resnet-50", "image-classification"),
    "resnet-97": ("microsoft/resnet-50", "image-classification"),
    "vit": ("google/vit-base-patch16-224", "image-classification"),
    "e5": ("intfloat/e5-small-v2", "feature-extraction"),
}


def peer(name, output, *arguments):
    """Run a peer in its own environment, and open the model that it makes."""
    python = ENVIRONMENTS / name / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", ENVIRONMENTS / name], check=True)
        subprocess.run([python, "-m", "pip", "install", "-qr", PEERS / f"{name}.txt"], check=True)
    quiet = {"OLIVE_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1", "DO_NOT_TRACK": "1"}
    command = [python, PEERS / f"{name}_int8.py", *arguments]
    done = subprocess.run(command, env=os.environ | quiet, capture_output=True, text=True)
    try:
        done.check_returncode()
        model = sessions.open_model(output / "model.onnx", Session())
    except Exception as error:
        print(f"  {name} failed: {(done.stderr if done.returncode else str(error)).strip()[-200:]}")
        return {}
    return {f"{name} int8": lambda feeds: model.run({key: feeds[key] for key in model.inputs})}


def read_samples(folder, task, arguments):
    """Each sample as a batch of one, in a seeded order, and the input that is timed."""
    rng = np.random.default_rng(0)
    if task == "image-classification":
        prepare = transformers.AutoImageProcessor.from_pretrained(folder)
        files = rng.permutation(sorted(arguments.images.glob("*/*")))[: arguments.limit]
        samples = [dict(prepare(Image.open(f).convert("RGB"), return_tensors="np")) for f in files]
        return samples, samples[0]
    tokenize = partial(transformers.AutoTokenizer.from_pretrained(folder), return_tensors="np")
    with arguments.text.open(encoding="utf-8") as file:
        texts = [
            row["text"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        ]
    samples = [dict(tokenize(text)) for text in rng.permutation(texts)[: arguments.limit].tolist()]
    return samples, dict(tokenize(" ".join(texts[:50]), truncation=True, max_length=128))


def answers(run, samples):
    outputs = (next(iter(run(feeds).values()))[0] for feeds in samples)
    return np.array([output.mean(0) if output.ndim > 1 else output for output in outputs])


def quality(task, expected, actual):
    if task != "feature-extraction":
        return f"{(expected.argmax(1) == actual.argmax(1)).mean():.1%} agree"
    norms = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
    return f"cosine {((expected * actual).sum(1) / norms).mean():.4f}"


def describe_job(site, label):
    peak = site.run_once()
    if (job := site.job("model"))["state"] != "succeeded":
        sys.exit(site.failure("model"))
    (best,) = site.rows("SELECT * FROM best")
    judged = (
        f"{best['agreement']:.1%} agree" if best["agreement"] else f"cosine {best['cosine']:.4f}"
    )
    print(
        f"  {label}: {job['seconds']:.0f} s, {peak / 1e9:.2f} GB; {best['variant']}, "
        f"{best['speedup']:.2f}× "
        f"({best['speedup_low']:.2f}–{best['speedup_high']:.2f}), {judged} on "
        f"{best['samples']} unseen",
        flush=True,
    )
    stages = (
        "SELECT stage, sum(seconds) AS s FROM stage WHERE job_id = ? GROUP BY 1 ORDER BY s DESC"
    )
    print(
        "      " + ", ".join(f"{r['stage']} {r['s']:.0f} s" for r in site.rows(stages, job["id"]))
    )
    if label == "job":
        for row in site.rows("SELECT * FROM results WHERE is_opt"):
            speed = f"{row['speedup']:.2f}×" if row["speedup"] else ""
            print(f"      {row['variant']:38}{row['status']:10}{speed:7}{row['reason']}")
        slowest = (f"{o['operator']} {o['share']:.0%}" for o in json.loads(best["operators"])[:7])
        print(f"      slowest: {', '.join(slowest)}")


def compare(site, task, arguments):
    folder, version = site.inbox / "model", site.outbox / "model/latest"
    plain = version / "portable/model.onnx"
    baseline = sessions.open_model(plain, Session())
    samples, timed = read_samples(folder, task, arguments)
    *samples, timed = ({key: feeds[key] for key in baseline.inputs} for feeds in [*samples, timed])
    calibration = []
    if not site.manifest("model")["export"]["attention_blocks"]:
        calibration = [site.root / "calibration.npz"]
        np.savez(
            *calibration, pixel_values=np.concatenate([s["pixel_values"] for s in samples[:32]])
        )
    contenders = {"onnxd": onnxd.load(version, "cpu").run}
    contenders |= peer("optimum", site.root / "optimum", folder, task, site.root / "optimum")
    contenders |= peer("olive", site.root / "olive", plain, site.root / "olive", *calibration)
    module = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    eager = torch.no_grad()(module.from_pretrained(folder).eval())

    def pytorch(feeds):
        return eager(**{key: torch.from_numpy(value) for key, value in feeds.items()})

    calls = [*contenders.values(), pytorch]
    timings = timing.measure(partial(baseline.session.run, None), calls, timed, 20, fewest_runs=2)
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
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; default: all")
    parser.add_argument("--text", type=Path, required=True, help="a .tsv with a text column")
    parser.add_argument("--images", type=Path, required=True, help="photos in class folders")
    parser.add_argument("--limit", type=int, help="compare with the peers on this many samples")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--next", action="store_true", help="also time a second checkpoint")
    arguments = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for name in arguments.cases or CASES:
        model, task = CASES[name]
        accuracy = "[model.accuracy]\nmin_agreement = 0.97" if name.endswith("-97") else ""
        with scratch_site(f"[providers.cpu]\n{accuracy}") as site:
            print(f"{name}: {model}", flush=True)
            fetch(model, site.inbox / "model")
            samples = site.inbox / "model/samples"
            if task == "image-classification":
                shutil.copytree(arguments.images, samples, copy_function=shutil.copyfile)
            else:
                samples.mkdir()
                shutil.copyfile(arguments.text, samples / "text.tsv")
            describe_job(site, "job")
            if not arguments.no_peers:
                compare(site, task, arguments)
            if arguments.next:
                next_checkpoint(site)


main()
