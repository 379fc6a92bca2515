"""run.py, as it is joined for each provider."""

import ast
import runpy
from collections import Counter

import pytest

from models import perceptron, publish, run
from onnxd.catalog.providers import PROVIDERS
from onnxd.catalog.tasks import TASKS
from onnxd.messages import ChosenTask, Session
from onnxd.outbox.run_py import write_run_py
from sites import assert_close, normal


def joined(folder, task, *providers, takes="rows"):
    write_run_py(
        folder,
        ChosenTask(task, "", {"input": takes}),
        [Session(PROVIDERS[name].name) for name in providers],
    )
    return (folder / "run.py").read_text()


@pytest.mark.parametrize("provider", PROVIDERS)
def test_it_stands_alone_and_has_only_its_providers_code(tmp_path, provider):
    text = joined(tmp_path, "tensors", "cpu", provider)
    assert "from onnxd" not in text and text.index("TELEMETRY") < text.index("import onnxruntime")
    assert ("cuda" in text.lower()) == (provider in ("cuda", "tensorrt"))
    assert ("libnv" in text) == (provider == "tensorrt")
    publish(tmp_path, cpu=Session())
    names, x = runpy.run_path(str(tmp_path / "run.py")), normal(2, 32)
    assert_close(names["load"]().run({"features": x})["logits"], run(perceptron(), features=x)[0])
    assert (PROVIDERS[provider].name in names["DEVICES"]) == PROVIDERS[provider].on_gpu


def test_it_has_only_its_tasks_code(tmp_path):
    text = joined(tmp_path, "embed", "cpu", takes="text")
    assert "def embed" in text and not any(word in text for word in ("def predict", "PIL"))
    assert (tmp_path / "requirements.txt").read_text().split() == [
        "numpy",
        "onnxruntime",
        "tokenizers<1",
    ]
    assert "TaskModel" not in joined(tmp_path, "tensors", "cpu")


@pytest.mark.parametrize("takes", ["text", "image"])
@pytest.mark.parametrize("task", [row.name for row in TASKS.values() if row.method])
def test_no_module_replaces_a_name_of_another(tmp_path, task, takes):
    names = Counter(
        getattr(target, "name", None) or getattr(target, "id", None)
        for node in ast.parse(joined(tmp_path, task, *PROVIDERS, takes=takes)).body
        for target in getattr(node, "targets", [getattr(node, "target", node)])
    )
    assert names["Gpu"] == 1 and [name for name, n in names.items() if name and n > 1] == []
