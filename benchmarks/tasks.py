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
    def top_labels(model):
        return [ranking[0]["label"] for ranking in model.predict(items)]

    return f"agreement {np.mean(np.equal(top_labels(source), top_labels(winner))):.1%}"


def neighbours(source, winner, items):
    def unit_vectors(model):
        vectors = model.embed(items)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def ten_nearest(vectors):
        return [set(row) for row in np.argsort(-vectors @ vectors.T)[:, 1:11].tolist()]

    expected, actual = unit_vectors(source), unit_vectors(winner)
    pairs = zip(ten_nearest(expected), ten_nearest(actual), strict=True)
    recall = np.mean([len(wanted & found) / 10 for wanted, found in pairs])
    return f"cosine {(expected * actual).sum(1).mean():.4f}, neighbour recall {recall:.1%}"


def best_passage(source, winner, items):
    def best(model):
        return [model.rank(item["query"], item["passages"])[0]["index"] for item in items]

    return f"top agreement {np.mean(np.equal(best(source), best(winner))):.1%}"


def spans(source, winner, items):
    def all_spans(model):
        return {
            (index, span["label"], span["start"], span["end"])
            for index, item_spans in enumerate(model.predict(items))
            for span in item_spans
        }

    expected, actual = all_spans(source), all_spans(winner)
    f1 = 2 * len(expected & actual) / (len(expected) + len(actual))
    return f"span F1 {f1:.1%} of {len(expected)}"


def boxes(source, winner, items):
    def same(first, second):
        a, b = np.array(first["box"]), np.array(second["box"])
        shared = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
        union = (a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - shared
        return first["label"] == second["label"] and shared >= 0.75 * union

    def has_match(detections, others):
        confident = [box for box in detections if box["score"] > 0.55]
        return [any(same(box, other) for other in others) for box in confident]

    photos, matched = items[:30], []
    by_photo = zip(source.predict(photos, 0.45), winner.predict(photos, 0.45), strict=True)
    for expected, actual in by_photo:
        matched += has_match(expected, actual) + has_match(actual, expected)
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
        empty = {"query": row["query"], "passages": [], "labels": []}
        query = queries.setdefault(row["query"], empty)
        query["passages"].append(row["passage"])
        query["labels"].append(row["label"])
    sentences = {sentence for text in passages for sentence in re.split(r"(?<=\.) ", text)}
    return {
        "reviews": reviews,
        "mixed": reviews[:600] + passages,
        "facts": sorted(sentences)[:900],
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
            samples = Path(scratch, "samples")
            write_samples(samples, dropped[:130] if name == "detr" else dropped)
            words = ["submit", f"hf://{model}", "--samples", samples, "--name", name, "--wait"]
            subprocess.run([sys.executable, "-m", "onnxd", *words], cwd=site.root, check=False)
            if (job := site.job(name))["state"] != "succeeded":
                continue
            metrics = site.rows(
                "SELECT * FROM metrics WHERE job_id = ? AND status = 'published' "
                "AND value NOT NULL",
                job["id"],
            )
            judged = ", ".join(f"{row['metric']} {row['value']:.4f}" for row in metrics)
            models = (onnxd.load(job["path"], provider) for provider in ("portable", "cpu"))
            print(f"{name}: {job['task']} in {job['seconds']:.0f} s; {judged}")
            print(f"{name}: on {len(held_out)} held out, {score(*models, held_out)}\n", flush=True)


main()
