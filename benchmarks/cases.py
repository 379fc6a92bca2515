"""The real models of the CPU benchmarks, their samples, and how a job on one is reported."""

import csv
import json
import random
import re
import shutil
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import transformers
from PIL import Image

from harness import fetch


class Case(NamedTuple):
    model: str
    task: str
    # Whether the texts are joined into rows of 128 tokens, both those dropped and those held out.
    is_long: bool = False


_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_MINILM = "sentence-transformers/all-MiniLM-L6-v2"
CASES = {
    "distilbert": Case(_DISTILBERT, "text-classification"),
    "distilbert-long": Case(_DISTILBERT, "text-classification", is_long=True),
    "minilm": Case(_MINILM, "feature-extraction"),
    "minilm-long": Case(_MINILM, "feature-extraction", is_long=True),
    "resnet": Case("microsoft/resnet-50", "image-classification"),
    "resnet18": Case("timm/resnet18.a1_in1k", "image-classification"),
    "mobilenet": Case("timm/mobilenetv3_large_100.ra_in1k", "image-classification"),
    "efficientnet": Case("timm/efficientnet_b0.ra_in1k", "image-classification"),
    "ner": Case("dslim/bert-base-NER", "token-classification"),
    "vit": Case("google/vit-base-patch16-224", "image-classification"),
    "l12": Case("sentence-transformers/all-MiniLM-L12-v2", "feature-extraction"),
    "e5": Case("intfloat/e5-small-v2", "feature-extraction"),
}
_LONG_TOKENS, _JOINED_TEXTS = 128, 20


def add_arguments(parser):
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}")
    parser.add_argument("--text", type=Path, required=True, help="a .tsv with a text column")
    parser.add_argument("--queries", type=Path, required=True, help="a .jsonl with passages")
    parser.add_argument("--images", type=Path, required=True, help="photos in class folders")
    transformers.logging.disable_progress_bar()


def _all_items(task, arguments):
    """Photos, or the rows of a table of texts."""
    if task == "image-classification":
        return sorted(arguments.images.glob("*/*"))
    if task == "token-classification":  # The sentences of the .tsv name few entities.
        lines = arguments.queries.read_text(encoding="utf-8").splitlines()
        passages = {json.loads(line)["passage"] for line in lines}
        sentences = {s for passage in passages for s in re.split(r"(?<=[a-z]\.) ", passage)}
        return [{"text": sentence} for sentence in sorted(sentences)]
    with arguments.text.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def _joined(rows, folder):
    """As many long rows as `rows`, each from a seeded draw of their texts."""
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(folder), random.Random(0)
    joined = []
    for _ in rows:
        text = " ".join(row["text"] for row in rng.sample(rows, _JOINED_TEXTS))
        kept = tokenizer(
            text, truncation=True, max_length=_LONG_TOKENS, return_offsets_mapping=True
        )
        joined.append({"text": text[: max(end for _, end in kept["offset_mapping"])]})
    return joined


def divide(case, folder, arguments):
    """In a seeded order: two thirds of the items to drop, and a third held out."""
    items = _all_items(case.task, arguments)
    random.Random(0).shuffle(items)
    third = len(items) // 3
    parts = items[third:], items[:third]
    return [_joined(part, folder) for part in parts] if case.is_long else parts


def drop(site, case, arguments):
    fetch(case.model, site.inbox / "model")
    dropped, _ = divide(case, site.inbox / "model", arguments)
    samples = site.inbox / "model/samples"
    samples.mkdir()
    if case.task == "image-classification":
        for photo in dropped:
            (samples / photo.parent.name).mkdir(exist_ok=True)
            shutil.copyfile(photo, samples / photo.parent.name / photo.name)
        return
    with (samples / "text.csv").open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, list(dropped[0]))
        table.writeheader()
        table.writerows(dropped)


def _in_sixteens(rows):
    batches = (rows[start : start + 16] for start in range(0, len(rows) - 15, 16))
    return [{key: np.concatenate([row[key] for row in b]) for key in rows[0]} for b in batches]


def workloads(folder, case, items, inputs):
    """The items as lists of feeds, by label. The first list has each item alone."""
    if case.task == "image-classification":
        prepare = transformers.AutoImageProcessor.from_pretrained(folder)
        photos = (Image.open(path).convert("RGB") for path in items)
        pixels = (prepare(photo, return_tensors="pt")["pixel_values"] for photo in photos)
        rows = [{inputs[0]: row.numpy()} for row in pixels]
        return {"batch 1": rows, "batch 16": _in_sixteens(rows)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def tokenize(text):
        encoded = tokenizer(text, return_tensors="np", truncation=True, max_length=_LONG_TOKENS)
        return {key: encoded[key] for key in inputs}

    rows = [tokenize(row["text"]) for row in items]
    if case.is_long:
        return {"128": rows, "16×128": _in_sixteens(rows)}
    long = [tokenize(row["text"]) for row in _joined(items, folder)]
    return {"sentences": rows, "128, unlike the samples": long}


def answers(task, run, samples):
    outputs = (next(iter(run(feeds).values()))[0] for feeds in samples)
    if task == "feature-extraction":
        return np.array(
            [output.mean(0) if output.ndim > 1 else output.copy() for output in outputs]
        )
    return [output.argmax(-1) for output in outputs]


def quality(task, expected, actual):
    """A sentence agrees only if each of its tokens has the same tag."""
    if task != "feature-extraction":
        return f"{np.mean([*map(np.array_equal, expected, actual)]):.1%} agree"
    norms = np.linalg.norm(expected, axis=1) * np.linalg.norm(actual, axis=1)
    return f"cosine {((expected * actual).sum(1) / norms).mean():.4f}"


def describe_job(site, label):
    peak = site.run_once()
    if (job := site.job("model"))["state"] != "succeeded":
        sys.exit(site.failure("model"))
    print(f"  {label}: {job['seconds']:.0f} s, {peak / 1e9:.2f} GB")
    stages = site.rows(
        "SELECT stage, sum(seconds) AS seconds FROM stage WHERE job_id = ? "
        "GROUP BY 1 ORDER BY 2 DESC",
        job["id"],
    )
    print("      " + ", ".join(f"{row['stage']} {row['seconds']:.0f} s" for row in stages))
    for row in site.rows("SELECT * FROM results WHERE is_opt AND job_id = ?", job["id"]):
        speed = f"{row['speedup']:.2f}×" if row["speedup"] else ""
        size = f"{row['size_bytes'] / 1e6:.0f} MB" if row["size_bytes"] else ""
        print(
            f"      {row['provider']:9}{row['variant'] or '':46}{row['status']:10}{speed:7}{size:8}"
            f"{row['reason']}",
            flush=True,
        )
