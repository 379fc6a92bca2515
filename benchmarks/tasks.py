"""Submit a real model of each task with no options, and score its winner on samples it never saw.

Two thirds of the data go with the model. On the last third, the winner's method is held against
the portable model's, by code that shares nothing with the gate.
"""

import argparse
import json
import random
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import onnxd
from harness import Site


def agreement(source, winner, items):
    a, b = ([own[0]["label"] for own in model.predict(items)] for model in (source, winner))
    return f"agreement {np.mean(np.equal(a, b)):.1%}"


def neighbours(source, winner, items):
    a, b = (model.embed(items) for model in (source, winner))
    a, b = (own / np.linalg.norm(own, axis=1, keepdims=True) for own in (a, b))
    nearest = (np.argsort(-own @ own.T)[:, 1:11].tolist() for own in (a, b))
    shared = np.mean([len({*x} & {*y}) / 10 for x, y in zip(*nearest, strict=True)])
    return f"cosine {(a * b).sum(1).mean():.4f}, neighbour recall {shared:.1%}"


def best_passage(source, winner, items):
    a, b = (
        [model.rank(own["query"], own["passages"])[0]["index"] for own in items]
        for model in (source, winner)
    )
    return f"top agreement {np.mean(np.equal(a, b)):.1%}"


def spans(source, winner, items):
    a, b = (
        {(n, s["label"], s["start"], s["end"]) for n, own in enumerate(found) for s in own}
        for found in (source.predict(items), winner.predict(items))
    )
    return f"span F1 {2 * len(a & b) / (len(a) + len(b)):.1%} of {len(a)}"


def boxes(source, winner, items):
    def same(one, other):
        a, b = np.array(one["box"]), np.array(other["box"])
        shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
        union = (a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared
        return one["label"] == other["label"] and shared >= 0.75 * union

    found = zip(*(model.predict(items[:30], 0.45) for model in (source, winner)), strict=True)
    matched = [
        any(same(box, other) for other in others)
        for pair in found
        for own, others in (pair, pair[::-1])
        for box in own
        if box["score"] > 0.55
    ]
    return f"detection F1 {np.mean(matched):.1%} of {len(matched) // 2}"


CASES = {
    "minilm": ("sentence-transformers/all-MiniLM-L6-v2", "mixed", neighbours),
    "e5": ("intfloat/e5-small-v2", "mixed", neighbours),
    "reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", "queries", best_passage),
    "squad": ("distilbert/distilbert-base-cased-distilled-squad", "questions", spans),
    "entities": ("dslim/bert-base-NER", "facts", spans),
    "distilbert": (
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "reviews",
        agreement,
    ),
    "resnet": ("microsoft/resnet-50", "photos", agreement),
    "detr": ("facebook/detr-resnet-50", "photos", boxes),
}


def read_data(arguments):
    rows = [json.loads(line) for line in arguments.queries.read_text("utf-8").splitlines()]
    reviews = [line.split("\t")[0] for line in arguments.text.read_text("utf-8").splitlines()[1:]]
    passages, queries = sorted({row["passage"] for row in rows}), {}
    for row in rows:
        own = queries.setdefault(
            row["query"], {"query": row["query"], "passages": [], "labels": []}
        )
        own["passages"].append(row["passage"])
        own["labels"].append(row["label"])
    return {
        "reviews": reviews,
        "mixed": reviews[:600] + passages,
        "facts": sorted({own for text in passages for own in re.split(r"(?<=\.) ", text)})[:900],
        "queries": list(queries.values()),
        "questions": [
            {"question": r["query"], "context": r["passage"]} for r in rows if r["label"]
        ],
        "photos": sorted(arguments.images.glob("*/*")),
    }


def write_samples(folder, items):
    folder.mkdir()
    if isinstance(items[0], Path):
        for photo in items:
            (folder / photo.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(photo, folder / photo.parent.name / photo.name)
    else:
        (folder / "samples.jsonl").write_text("\n".join(map(json.dumps, items)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--text", type=Path, required=True, help="a .tsv with the text first")
    parser.add_argument("--queries", type=Path, required=True, help="query, passage and label")
    parser.add_argument("--images", type=Path, required=True, help="photos in class folders")
    parser.add_argument("--site", type=Path, help="a folder to leave the versions in")
    arguments = parser.parse_args()
    data = read_data(arguments)
    for name in arguments.cases or CASES:
        model, kind, score = CASES[name]
        items = random.Random(0).sample(data[kind], len(data[kind]))
        held_out, dropped = items[: len(items) // 3], items[len(items) // 3 :]
        with tempfile.TemporaryDirectory() as scratch:
            site = Site(arguments.site or Path(scratch), "[providers.cpu]")
            write_samples(
                samples := Path(scratch, "samples"), dropped[: 130 if name == "detr" else None]
            )
            words = ["submit", f"hf://{model}", "--samples", samples, "--name", name, "--wait"]
            subprocess.run([sys.executable, "-m", "onnxd", *words], cwd=site.root, check=False)
            if (job := site.job(name))["state"] != "succeeded":
                continue
            own = (
                "SELECT * FROM metrics WHERE job_id = ? AND status = 'published' AND value NOT NULL"
            )
            judged = ", ".join(f"{r['metric']} {r['value']:.4f}" for r in site.rows(own, job["id"]))
            models = (onnxd.load(job["path"], provider) for provider in ("portable", "cpu"))
            print(f"{name}: {job['task']} in {job['seconds']:.0f} s; {judged}")
            print(f"{name}: on {len(held_out)} held out, {score(*models, held_out)}\n", flush=True)


main()
