"""A version under a long-lived server: beside others, rolled back, forked and pruned."""

import gc
import os
import runpy
import shutil
import subprocess
import sys
import tarfile
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import tokenizers

import onnxd
from models import parse, perceptron, publish, run, save_with_data
from onnxd.messages import Session
from sites import ROOT, assert_close, normal, run_python

STREAMS = Session(threads=2, piece=32)
X = normal(8, 32)


def point(link, target):
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def assert_is_seed(model, seed):
    assert_close(model.run({"features": X})["logits"], run(perceptron(seed), features=X)[0])


def test_versions_share_no_code_and_leave_none_behind(tmp_path):
    folders = [publish(tmp_path / str(seed), perceptron(seed), cpu=Session()) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        models = list(pool.map(onnxd.load, folders))
    for seed in range(6):
        assert_is_seed(models[seed], seed)
        assert models[seed].run.__code__.co_filename.startswith(str(folders[seed]))
    assert len({type(model).__module__ for model in models}) == 6
    assert not [name for name in sys.modules if name.startswith("onnxd_")]
    model_class = weakref.ref(type(models[0]))
    del models
    gc.collect()
    assert model_class() is None


def test_a_dropped_model_frees_its_session_at_once(tmp_path):
    model = onnxd.load(publish(tmp_path, cpu=STREAMS))
    model.run({"features": X})
    session = weakref.ref(model.engine.whole.session)
    del model
    assert session() is None


def test_no_way_of_loading_adds_a_file(tmp_path):
    publish(tmp_path, cpu=Session())
    before = sorted(tmp_path.rglob("*"))
    printed = run_python(f"""
        import runpy, sys, onnxd
        onnxd.load({str(tmp_path)!r})
        runpy.run_path({str(tmp_path / "run.py")!r})["load"]()
        sys.path.insert(0, {str(tmp_path)!r})
        import run
        print(isinstance(run.load(), run.Model))""")
    assert printed == ["True"] and sorted(tmp_path.rglob("*")) == before


def test_load_follows_latest_and_runs_that_versions_code(tmp_path):
    for seed in (1, 2):
        publish(tmp_path / str(seed), perceptron(seed), cpu=Session())
    point(tmp_path / "latest", "2")
    names = runpy.run_path(str(tmp_path / "latest/run.py"))
    pinned = runpy.run_path(str(tmp_path / "2/run.py"))
    earlier = names["load"]()
    point(tmp_path / "latest", "1")
    model = names["load"]()
    assert_is_seed(model, 1)
    assert model.run.__code__.co_filename.startswith(str(tmp_path / "1"))
    assert_is_seed(earlier, 2)
    assert_is_seed(pinned["load"](), 2)
    with pytest.raises(names["UnavailableError"], match='No "cuda" artifact'):
        names["load"]("cuda")


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_load_follows_a_rollback_to_an_older_releases_version(tmp_path, release):
    with tarfile.open(ROOT / f"tests/releases/{release}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "outbox/net"
    point(folder / "latest", publish(folder / "3", perceptron(3), cpu=Session()))
    load = runpy.run_path(str(folder / "latest/run.py"))["load"]
    point(folder / "latest", "1")
    for model in (load("portable"), onnxd.load(folder / "latest", "portable")):
        assert_is_seed(model, 0)
        assert model.run.__code__.co_filename == str(folder / "1/run.py")


def test_load_notices_a_copy_that_was_replaced_in_its_place(tmp_path):
    load = runpy.run_path(str(publish(tmp_path, cpu=Session()) / "run.py"))["load"]
    publish(tmp_path, perceptron(1), portable=Session())
    assert_is_seed(load(), 1)


@pytest.mark.parametrize("session", [STREAMS, Session(threads=2)])
@pytest.mark.parametrize("calls", [0, 20])
def test_forked_workers_answer_and_exit(tmp_path, session, calls):
    """A worker that never calls the model must not wait for its parent's threads at exit either."""
    publish(tmp_path, perceptron(hidden=2048), cpu=session)
    printed = run_python(f"""
        import os, shutil, signal, sys, numpy, onnxd
        model, feeds = onnxd.load({str(tmp_path)!r}), {{"features": numpy.ones((64, 32), "f")}}
        expected = model.run(feeds)["logits"]
        shutil.rmtree({str(tmp_path)!r})
        for worker in range(3):
            if not os.fork():
                signal.alarm(60)
                for _ in range({calls}):
                    assert numpy.array_equal(model.run(feeds)["logits"], expected)
                del model
                sys.exit()
            print(os.wait()[1], flush=True)
            model.run(feeds)""")
    assert printed == ["0", "0", "0"]


@pytest.mark.parametrize("has_weights_file", [False, True])
def test_a_first_large_batch_runs_after_the_version_is_deleted(tmp_path, has_weights_file):
    folder = publish(tmp_path / "1", cpu=STREAMS)
    if has_weights_file:
        save_with_data(perceptron(), folder / "model.onnx", "model.onnx.data")
    model = onnxd.load(folder)
    shutil.rmtree(folder)
    assert_is_seed(model, 0)


def test_a_later_session_never_runs_a_graph_that_was_copied_over_the_loaded_one(tmp_path):
    publish(tmp_path, cpu=STREAMS)
    os.utime(tmp_path / "model.onnx", (1, 1))
    model = onnxd.load(tmp_path)
    publish(tmp_path, perceptron(1), cpu=STREAMS)
    with pytest.raises(RuntimeError, match="overwritten"):
        model.run({"features": X})


def test_an_operator_library_serves_a_first_large_batch_of_a_deleted_version(tmp_path):
    graph = parse("(float[n, 3] x) => (float[n, 3] y) { y = org.example.Twice(x) }")
    folder = publish(tmp_path / "1", graph, cpu=Session(threads=2, piece=3, libraries=("ops.so",)))
    source = ROOT / "tests/e2e/twice.c"
    subprocess.run(
        ["cc", "-std=gnu11", "-shared", "-fPIC", "-o", folder / "ops.so", source], check=True
    )
    model = onnxd.load(folder)
    shutil.rmtree(folder)
    assert_close(model.run({"x": normal(2, 3)})["y"], 2 * normal(2, 3))


def test_a_subgraphs_weights_never_come_from_another_models_file(tmp_path, monkeypatch):
    def publish_scaling(folder, factor):
        graph = parse("""(float[n, 32] x) => (float[n, 32] y) <bool yes = {1}> { y = If(yes) <
            then_branch = t () => (float[n, 32] a) { a = MatMul(x, w) },
            else_branch = e () => (float[n, 32] b) { b = Neg(x) }> }""")
        weights = onnx.numpy_helper.from_array(factor * np.eye(32, dtype="f"), "w")
        graph.graph.node[0].attribute[0].g.initializer.append(weights)
        publish(folder, graph, cpu=STREAMS)
        onnx.save(
            graph, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data"
        )
        return folder

    first, second = (onnxd.load(publish_scaling(tmp_path / name, 2)) for name in "ab")
    shutil.rmtree(tmp_path / "b")
    monkeypatch.chdir(publish_scaling(tmp_path / "b", 3))
    assert_close(first.run({"x": X})["y"], 2 * X)
    with pytest.raises(Exception, match=r"model\.onnx\.data"):
        second.run({"x": X})


def test_first_texts_come_from_many_threads_after_the_version_is_deleted(tmp_path):
    table = normal(3, 4)
    graph = parse(
        """(int64[n, s] input_ids) => (float[n, 4] vector) {
        rows = Gather(table, input_ids)  vector = Einsum<equation = "nsw->nw">(rows) }""",
        table=table,
    )
    serving = {"input": "text", "outputs": ["vector"], "length": 8, "pad_id": 0}
    serving |= {"has_type_ids": False}
    folder = publish(tmp_path / "1", graph, {"name": "embed", "serving": serving}, cpu=Session())
    words = tokenizers.models.WordLevel({"?": 0, "good": 1, "bad": 2}, "?")
    (folder / "portable").mkdir()
    tokenizers.Tokenizer(words).save(str(folder / "portable/tokenizer.json"))
    model = onnxd.load(folder)
    shutil.rmtree(folder)
    with ThreadPoolExecutor(8) as pool:
        vectors = list(pool.map(model.embed, ["good", "bad"] * 8))
    assert_close(np.array(vectors), table[[1, 2] * 8])
