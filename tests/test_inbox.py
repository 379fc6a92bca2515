"""Every way of writing a drop makes exactly one job, once all of it is there."""

import os
import shutil
import subprocess
import time

import numpy as np
import onnx
import pytest
import torch

from models import perceptron, run, save_with_data
from onnxd.inbox.group import find_drops
from onnxd.inbox.listing import list_inbox
from sites import assert_close, normal, wait_for
from torch_models import bert, build, definition

BYTES = perceptron().SerializeToString()


def test_each_writer_makes_one_job(site):
    site.configure(code="refuse", settle=1)
    outside = site.root / "outside.onnx"
    outside.write_bytes(BYTES)
    (site.inbox / "before.onnx").write_bytes(BYTES)
    for ignored in (".hidden.onnx", "old_net.onnx", "net.onnx.part", "notes.txt"):
        (site.inbox / ignored).write_bytes(BYTES)
    os.mkfifo(site.inbox / "pipe.onnx")
    with site.daemon():
        subprocess.run(["cp", outside, site.inbox / "modèle à moi.onnx"], check=True)
        subprocess.run(
            ["rsync", "-a", "--bwlimit=4", outside, site.inbox / "synced.onnx"], check=True
        )
        subprocess.run(["mv", outside, site.inbox / "moved.onnx"], check=True)
        with (site.inbox / "paused.onnx").open("wb", buffering=0) as writer:
            writer.write(BYTES[:100])
            wait_for(lambda: any("open for writing" in e["reason"] for e in site.logged("waiting")))
            writer.write(BYTES[100:])
        torch.save(build(definition()).state_dict(), site.inbox / "saved.pt")
        wait_for(lambda: any("a definition" in e["reason"] for e in site.logged("waiting")))
        (site.inbox / "saved.py").write_text(definition())
        site.wait_until_done(6)
        time.sleep(2)
    published = ["before", "modèle à moi", "moved", "paused", "synced"]
    assert sorted(site.jobs()) == sorted(
        [(n, "succeeded") for n in published] + [("saved", "failed")]
    )
    assert "security.code" in site.failure("saved")
    assert site.answer("modèle à moi", features=normal(1, 32))["logits"].shape == (1, 4)


def test_save_pretrained_makes_one_job_and_the_source_is_not_changed(site):
    site.configure(settle=1)
    with site.daemon():
        model = bert(site.inbox / "bert", max_shard_size="20KB")
        before = {path: path.stat().st_ctime_ns for path in site.inbox.rglob("*")}
        site.wait_until_done(1)
    assert site.jobs() == [("bert", "succeeded")]
    assert before == {path: path.stat().st_ctime_ns for path in site.inbox.rglob("*")}
    assert (site.version("bert") / "tokenizer.json").exists()
    ids = torch.randint(0, 11, (5, 9))
    feeds = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids % 2}
    answer = site.answer("bert", **{name: tensor.numpy() for name, tensor in feeds.items()})
    assert_close(answer["logits"], model(**feeds).logits.detach())


def test_a_folder_waits_for_a_slow_file_that_is_no_part_of_it(site):
    (folder := site.inbox / "net").mkdir()
    (folder / "model.onnx").write_bytes(BYTES)
    with (folder / "rust_model.ot").open("wb") as writer, site.daemon():
        wait_for(lambda: site.logged("waiting"))
        (folder / "tokenizer.json").write_text("{}")
        writer.close()
        site.wait_until_done(1)
    assert site.jobs() == [("net", "succeeded")]
    assert (site.version("net") / "tokenizer.json").exists()


def test_a_late_part_is_waited_for_and_a_missing_one_fails_until_it_arrives(site):
    site.configure(grace=4)
    data = save_with_data(perceptron(), site.root / "net.onnx", "net.data")
    with site.daemon():
        shutil.copy(site.root / "net.onnx", site.inbox)
        wait_for(lambda: site.logged("waiting"))
        assert not site.jobs()
        site.wait_until_done(1)
        assert "net.data" in site.failure("net")
        shutil.copy(data, site.inbox)
        site.wait_until_done(2)
    assert site.jobs() == [("net", "failed"), ("net", "succeeded")]


def test_only_new_bytes_make_a_new_version(site):
    path, features = site.inbox / "net.onnx", normal(2, 32)
    for seed, versions in ((0, 1), (0, 1), (5, 2), (0, 3)):
        onnx.save(perceptron(seed), path)
        assert site.run_once().returncode == 0
        assert (len(site.jobs()), site.version("net").readlink().name) == (versions, str(versions))
        assert_close(
            site.answer("net", features=features)["logits"],
            run(perceptron(seed), features=features)[0],
        )
    assert [row["version"] for row in site.rows("SELECT version FROM best")] == [3]
    # Hashing copies through this folder, so a file in its place would be reported.
    (site.state / "incoming").touch()
    assert "snapshot" not in site.run_once().stderr
    path.touch()
    assert "cannot take a snapshot" in site.run_once().stderr


def test_a_job_works_on_its_snapshot(site):
    (site.inbox / "net.onnx").write_bytes(BYTES)
    with site.daemon():
        wait_for(site.jobs)
        (site.inbox / "net.onnx").unlink()
        site.wait_until_done(1)
        shutil.rmtree(site.inbox)
        wait_for(site.inbox.exists)
        (site.inbox / "again.onnx").write_bytes(BYTES)
        site.wait_until_done(2)
    assert site.jobs() == [("net", "succeeded"), ("again", "succeeded")]


def test_a_training_run_gives_versions_while_it_goes_on_writing(site):
    site.configure(code="refuse", settle=0.5)
    folder = site.inbox / "run"
    folder.mkdir()
    with site.daemon(), (folder / "metrics.csv").open("w", buffering=1) as metrics:
        for epoch in (9, 10, 11):
            onnx.save(perceptron(epoch), folder / f"epoch-{epoch}.onnx")
        wait_for(lambda: metrics.write("0.5\n") and site.jobs() == [("run", "succeeded")] * 3)
    versions = [(row["version"], row["source"]) for row in site.rows("SELECT * FROM jobs")]
    assert versions == [(n, f"run/epoch-{n + 8}.onnx") for n in (1, 2, 3)]


CONFIG = '{"model_type": "bert"}'
INDEX = (
    '{"weight_map": {"a": "model-00001-of-00002.safetensors", "b": '
    '"model-00002-of-00002.safetensors"}}'
)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("a.pt a.py a.toml a.npz b.txt", {"a.pt": ("a", 4)}),
        ("a.v1.2.ONNX a.v1.2.samples/x/1.jpg", {"a.v1.2.ONNX": ("a.v1.2", 2)}),
        (
            "m/model.onnx m/small.onnx m/onnxd.toml",
            {"m/model.onnx": ("m", 2), "m/small.onnx": ("m-small", 2)},
        ),
        (
            "m/model.py m/last.ckpt m/epoch-10.ckpt m/epoch-2.ckpt m/events.log",
            {f"m/{name}.ckpt": ("m", 2) for name in ("epoch-2", "epoch-10", "last")},
        ),
        (
            "m/config.json m/model.safetensors m/optimizer.pt m/training_args.bin "
            "m/onnx/model.onnx",
            {"m": ("m", 2)},
        ),
        (
            "m/tokenizer.json m/checkpoint-20/config.json m/checkpoint-20/model.safetensors "
            "m/checkpoint-20/optimizer.pt m/checkpoint-3/config.json "
            "m/checkpoint-3/model.safetensors",
            {"m/checkpoint-3": ("m", 3), "m/checkpoint-20": ("m", 3)},
        ),
        ("m/config.json m/tokenizer.json m/onnx/model.onnx", {"m/onnx/model.onnx": ("m", 3)}),
        (
            "m/encoder_epoch5.onnx m/decoder_epoch5.onnx m/checkpoints/epoch=1-loss=0.3.ckpt",
            {
                "m/checkpoints/epoch=1-loss=0.3.ckpt": ("m", 1),
                "m/decoder_epoch5.onnx": ("m-decoder", 1),
                "m/encoder_epoch5.onnx": ("m-encoder", 1),
            },
        ),
        ("m/train.py m/data/rows.csv m/start.pt", {"m/train.py": ("m", 3)}),
        ("train.py helper.py", {"train.py": ("train", 1)}),
    ],
)
def test_grouping(tmp_path, files, expected):
    for name in files.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        known = {"config.json": CONFIG, "train.py": "def train_and_export(a, b): ..."}
        (tmp_path / name).write_text(known.get(name.rpartition("/")[2], ""))
    groups = find_drops(list_inbox(tmp_path, (), (), 100))
    assert [(g.drop.source, (g.drop.model, len(g.files))) for g in groups] == list(expected.items())


def test_a_file_that_another_refers_to_belongs_to_it(tmp_path):
    save_with_data(perceptron(), tmp_path / "net.onnx", "weights/tensors.bin")
    np.savez(tmp_path / "net.npz", features=normal(1, 32))
    (tmp_path / "m").mkdir()
    (tmp_path / "m/config.json").write_text(CONFIG)
    (tmp_path / "m/model-00001-of-00002.safetensors").touch()

    def missing():
        return {g.drop.source: g.missing for g in find_drops(list_inbox(tmp_path, (), (), 100))}

    assert missing() == {"m": ("m/model.safetensors.index.json",), "net.onnx": ()}
    (tmp_path / "m/model.safetensors.index.json").write_text(INDEX)
    assert missing()["m"] == ("m/model-00002-of-00002.safetensors",)
