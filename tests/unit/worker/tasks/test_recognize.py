import pytest

from models import parse
from onnxd.worker import tasks
from onnxd.worker.graph.facts import GraphFacts
from onnxd.worker.tasks.base import Clues


@pytest.mark.parametrize(
    ("outputs", "known", "task", "kinds"),
    [
        ("float[n, 3] logits", {}, "classify", "classes"),
        ("float[n, 3] y", {"classifier": True}, "classify", "classes"),
        ("float[n, 3] y", {}, "tensors", "classes vectors"),
        ("float[n, s, 3] logits", {}, "tensors", "classes"),
        ("float[n, s, 8] last_hidden_state, float[n, 8] pooled", {}, "embed", "vectors"),
        ("float[n, 8] embedding", {"measure": "agreement"}, "classify", "classes"),
        ("float[n, 3] logits", {"measure": "cosine"}, "tensors", "vectors"),
        ("float[n, 9, 4] boxes, float[n, 9, 3] logits", {}, "tensors", "vectors"),
    ],
)
def test_the_task_follows_from_the_outputs(outputs, known, task, kinds):
    clues = Clues(graph=GraphFacts(parse(f"(float[n] x) => ({outputs}) {{}}")), **known)
    assert tasks.recognize(clues).name == task
    assert clues.kinds(clues.outputs[0]) == kinds.split()
