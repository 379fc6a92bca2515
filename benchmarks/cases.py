"""The real models of the CPU benchmarks, their samples, and how a job on one is reported."""

import json
import random
import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np
import transformers
from PIL import Image

from harness import fetch

CASES = {
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "text-classification",
    ),
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "feature-extraction"),
    "resnet": ("microsoft/resnet-50", "image-classification"),
    "resnet-97": ("microsoft/resnet-50", "image-classification"),
    "vit": ("google/vit-base-patch16-224", "image-classification"),
    "l12": ("sentence-transformers/all-MiniLM-L12-v2", "feature-extraction"),
    "e5": ("intfloat/e5-small-v2", "feature-extraction"),
}


def add_arguments(parser):
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--text", type=Path, required=True, help="a .tsv with a text column")
    parser.add_argument("--images", type=Path, required=True, help="photos in class folders")
    parser.add_argument("--limit", type=int, help="score on at most this many held-out samples")
    transformers.logging.disable_progress_bar()


def divide(task, arguments):
    """Photos or lines of text, in a seeded order: two thirds to drop, and a third held out."""
    if task == "image-classification":
        items = sorted(arguments.images.glob("*/*"))
    else:
        items = arguments.text.read_text(encoding="utf-8").splitlines()[1:]
    random.Random(0).shuffle(items)
    third = len(items) // 3
    return items[third:], items[:third][: arguments.limit]


def drop(site, name, arguments):
    model, task = CASES[name]
    print(f"{name}: {model}", flush=True)
    fetch(model, site.inbox / "model")
    dropped, _ = divide(task, arguments)
    samples = site.inbox / "model/samples"
    samples.mkdir()
    if task == "image-classification":
        for photo in dropped:
            (samples / photo.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(photo, samples / photo.parent.name / photo.name)
    else:
        (samples / "text.tsv").write_text("\n".join([_header(arguments), *dropped]), "utf-8")
    if name.endswith("-97"):
        (site.inbox / "model/onnxd.toml").write_text("[accuracy]\nmin_agreement = 0.97")
    return task


def _header(arguments):
    return arguments.text.read_text(encoding="utf-8").partition("\n")[0]


def as_inputs(folder, task, items, arguments):
    """Each sample as a batch of one, and the input that is timed."""
    if task == "image-classification":
        prepare = transformers.AutoImageProcessor.from_pretrained(folder)
        samples = [dict(prepare(Image.open(f).convert("RGB"), return_tensors="np")) for f in items]
        return samples, samples[0]
    tokenize = partial(transformers.AutoTokenizer.from_pretrained(folder), return_tensors="np")
    column = _header(arguments).split("\t").index("text")
    texts = [line.split("\t")[column] for line in items]
    timed = tokenize(" ".join(texts[:50]), truncation=True, max_length=128)
    return [dict(tokenize(text)) for text in texts], dict(timed)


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
        f"{best['samples']} unseen; {best['size_bytes'] / 1e6:.0f} MB",
        flush=True,
    )
    stages = site.rows(
        "SELECT stage, sum(seconds) AS seconds FROM stage WHERE job_id = ? "
        "GROUP BY 1 ORDER BY 2 DESC",
        job["id"],
    )
    print("      " + ", ".join(f"{row['stage']} {row['seconds']:.0f} s" for row in stages))
    if label == "job":
        for row in site.rows("SELECT * FROM results WHERE is_opt"):
            speed = f"{row['speedup']:.2f}×" if row["speedup"] else ""
            print(f"      {row['variant']:38}{row['status']:10}{speed:7}{row['reason']}")
        operators = json.loads(best["operators"])[:7]
        slowest = (f"{entry['operator']} {entry['share']:.0%}" for entry in operators)
        print(f"      slowest: {', '.join(slowest)}")
