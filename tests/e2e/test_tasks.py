"""Each task's method, against the library that the model came from."""

import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from PIL import Image

from models import parse, perceptron, run
from sites import assert_close, assert_settings_round_trip, normal
from torch_models import bert

TEXTS = ["good film", "not very good plot , bad film", "  Film ", "very " * 80, "plot"]
TAGS = {0: "O", 1: "B-PER", 2: "I-PER"}


def write_text_models(root, inbox):
    from sentence_transformers import SentenceTransformer, models

    bert(root / "encoder", "BertModel")
    modules = [
        models.Transformer(str(root / "encoder"), max_seq_length=20),
        models.Pooling(32, "cls"),
    ]
    modules += [models.Dense(32, 8), models.Normalize()]
    prompts = {"query": "plot ", "passage": "film "}
    embedder = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="passage")
    embedder.save(str(inbox / "embedder"), create_model_card=False)
    (inbox / "embedder/tokenizer.py").write_text("raise SystemExit")
    shutil.copytree(inbox / "embedder", inbox / "flattened", ignore=shutil.ignore_patterns("?_*"))
    shutil.copytree(inbox / "embedder", inbox / "headed")
    bert(inbox / "headed", "BertForMaskedLM")
    bert(inbox / "reranker", labels={0: "LABEL_0"})
    bert(inbox / "entities", "BertForTokenClassification", TAGS)


def write_image_models(inbox):
    # The boxes are fixed, as [middle, size] in the pixels of a 64×64 input.
    rows = np.float32([[32, 32, 16, 8, 0.1, 0.9], [33, 32, 16, 8, 0.1, 0.8], [8, 24, 8, 8, 0.6, 0]])
    yolo = parse(
        """(float[1, 3, 64, 64] images) => (float[1, 6, 8] output0) <float tiny = {1e-6}> {
        mean = ReduceMean(images)  flat = ReduceMax<keepdims = 0>(mean)  shift = Mul(flat, tiny)
        output0 = Add(rows, shift) }""",
        rows=np.pad(rows, [(0, 5), (0, 0)]).T[None],
    )
    metadata = {"task": "detect", "imgsz": "[64, 64]", "names": "{0: 'cat', 1: 'dog'}"}
    onnx.helper.set_model_props(yolo, metadata)
    onnx.save(yolo, inbox / "yolo.onnx")
    colours = parse(
        """(float[n, 3, 16, 16] image) => (float[n, 3, 8, 8] mask) {
        mask = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(image) }"""
    )
    onnx.save(colours, inbox / "colours.onnx")
    (inbox / "colours.toml").write_text("[preprocess]\nresize = [16, 16]")


@pytest.fixture(scope="module")
def done(shared_site):
    site = shared_site
    write_text_models(site.root, site.inbox)
    write_image_models(site.inbox)
    onnx.save(perceptron(), site.root / "prices.onnx")
    header = ",".join([*(f"f{n}" for n in range(32)), *(f"target_{n}" for n in range(4))])
    table = np.c_[x := normal(40, 32), run(perceptron(), features=x)[0] + normal(40, 4) / 9]
    np.savetxt(site.root / "table.csv", table, delimiter=",", header=header, comments="")
    assert site.command("submit", "prices.onnx", "--samples", "table.csv").returncode == 0
    assert site.command("submit", "prices.onnx", "--task", "tag", "--name", "tags").returncode == 0
    assert site.run_once().returncode == 0, site.rows("SELECT * FROM failures")
    return site


def test_each_task_is_recognized(done):
    assert {row["model"]: row["task"] for row in done.rows("SELECT * FROM jobs")} == {
        "embedder": "embed",
        "flattened": "embed",
        "headed": "embed",
        "reranker": "rank",
        "entities": "tokens",
        "yolo": "detect",
        "colours": "segment",
        "prices": "regress",
        "tags": "tag",
    }


def test_the_manifest_the_report_and_show_name_the_library_that_was_compared_with(done):
    calls = {
        "embedder": "SentenceTransformer.encode",
        "reranker": "CrossEncoder.predict",
        "entities": "token-classification",
    }
    for name, call in calls.items():
        task = json.loads((done.version(name) / "manifest.json").read_bytes())["task"]
        assert call in task["compared_with"] and "source's graph" not in task["compared_with"]
        assert call in (done.version(name) / "report.html").read_text()
    assert "CrossEncoder.predict" in done.command("show", "reranker").stdout
    assert "compared with no library" in " ".join(done.command("show", "prices").stdout.split())


def test_embed_gives_what_sentence_transformers_gives(done):
    from sentence_transformers import SentenceTransformer

    ours, theirs = done.load("embedder"), SentenceTransformer(str(done.inbox / "embedder"))
    assert_close(ours.embed(TEXTS), theirs.encode(TEXTS))
    assert_close(ours.embed(TEXTS[0], "query"), theirs.encode(TEXTS[0], prompt_name="query"))
    assert ours.outputs == ["last_hidden_state", "pooler_output", "sentence_embedding"]


def test_an_embedder_pools_its_hidden_states_whatever_head_it_names(done):
    from sentence_transformers import SentenceTransformer

    theirs = SentenceTransformer(str(done.inbox / "headed")).encode(TEXTS)
    assert_close(done.load("headed").embed(TEXTS), theirs)


def test_an_embedder_without_its_pooling_folder_has_no_embed(done):
    assert "1_Pooling/config.json is not in the drop" in done.notes("flattened")
    assert not hasattr(done.load("flattened"), "embed")


def test_a_version_has_its_winner_where_other_tools_look_and_none_of_the_drops_code(done):
    version, ids = done.version("embedder"), np.array([[2, 5, 7, 3]])
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
    session = ort.InferenceSession(version / "onnx/model.onnx", providers=["CPUExecutionProvider"])
    assert_close(
        session.run(None, feeds)[-1], done.answer("embedder", **feeds)["sentence_embedding"]
    )
    assert next(version.glob("**/*.onnx")).samefile(version / "onnx/model.onnx")
    assert (version / "2_Dense/model.safetensors").exists() and (version / "modules.json").exists()
    modules = {path.relative_to(version).parts[0] for path in version.rglob("*.py")}
    assert modules == {"run.py", "onnxd_runtime"}


def test_rank_gives_what_a_cross_encoder_gives(done):
    from sentence_transformers import CrossEncoder

    theirs = CrossEncoder(str(done.inbox / "reranker")).rank("good plot", TEXTS)
    command = [sys.executable, "-B", done.version("reranker") / "run.py", "good plot", *TEXTS]
    ours = json.loads(subprocess.check_output(command))
    assert [hit["index"] for hit in ours] == [hit["corpus_id"] for hit in theirs]
    assert_close(np.array([hit["score"] for hit in ours]), [hit["score"] for hit in theirs])


def test_entities_are_the_pipelines(done):
    from transformers import pipeline

    find = pipeline("ner", str(done.inbox / "entities"), aggregation_strategy="simple")
    ours, theirs = (
        [
            (s.get("label") or s["entity_group"], s["start"], s["end"], round(float(s["score"]), 3))
            for spans in found
            for s in spans
        ]
        for found in (done.load("entities").predict(TEXTS[:3]), find(TEXTS[:3]))
    )
    assert ours and ours == theirs


def test_boxes_are_named_suppressed_and_in_the_images_own_pixels(done):
    dog, cat = done.load("yolo").predict(Image.new("RGB", (256, 128)))
    assert (dog["label"], cat["label"]) == ("dog", "cat")
    assert_close(np.array([dog["box"], cat["box"]]), [[96, 48, 160, 80], [16, 16, 48, 48]])


def test_a_mask_has_the_images_own_size(done):
    classes = np.array([[0, 1], [2, 0]]).repeat(40, 0).repeat(64, 1)
    (mask,) = done.load("colours").predict([np.eye(3, dtype=np.uint8)[classes] * 255])
    assert mask.shape == classes.shape and (mask == classes).mean() > 0.98


def test_rows_give_values_or_tags_and_show_leads_with_the_verdict(done):
    (expected,) = run(perceptron(), features=(x := normal(70, 32)))
    assert_close(np.array(done.load("prices").predict(x.tolist())), expected)
    tags = [sorted(int(tag["label"]) for tag in row) for row in done.load("tags").predict(x)]
    assert tags == [np.flatnonzero(row > 0).tolist() for row in expected]
    (mae,) = done.rows("SELECT * FROM metrics WHERE model = 'prices' AND metric = 'mae'")
    assert mae["value"] == pytest.approx(0.09, rel=0.3)
    shown = " ".join(done.command("show", "prices").stdout.split())
    assert shown.index("of its values' spread on 32 real samples") < shown.index("export")


def test_every_methods_settings_are_stored_again_as_they_were_read(done):
    assert_settings_round_trip(done)
