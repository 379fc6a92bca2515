"""Time a version's embed() against sentence-transformers, on texts of mixed length."""

import argparse
import json
import random
from pathlib import Path

from sentence_transformers import SentenceTransformer

import onnxd
from onnxd.worker.benchmark import timing

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="its name on the hub, or its folder")
parser.add_argument("version", type=Path, help="the version that onnxd made of it")
parser.add_argument("--text", type=Path, required=True, help="a .tsv with the text first")
parser.add_argument("--queries", type=Path, required=True, help="a .jsonl with passages")
arguments = parser.parse_args()
sentences = [line.split("\t")[0] for line in arguments.text.read_text("utf-8").splitlines()[1:201]]
rows = map(json.loads, arguments.queries.read_text("utf-8").splitlines())
texts = sentences + sorted({row["passage"] for row in rows})[:100]
random.Random(0).shuffle(texts)
source = SentenceTransformer(arguments.model, device="cpu")
published = onnxd.load(arguments.version, "cpu")
cosines = source.similarity_pairwise(source.encode(texts), published.embed(texts))
print(f"Mean cosine {cosines.mean():.4f}")
(found,) = timing.measure(
    lambda _: source.encode(texts, batch_size=32), [lambda _: published.embed(texts)], {}, 30
)
print(
    f"{len(texts)} texts in {found.p50_ms:.0f} ms: {found.speedup:.2f}× PyTorch "
    f"({found.speedup_low:.2f}–{found.speedup_high:.2f})"
)
