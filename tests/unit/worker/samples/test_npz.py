"""A large .npz is drawn from, and never loaded whole."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from onnxd.messages import SNAPSHOT, WORK, Port, StageError
from onnxd.worker.samples import arrays, npz
from onnxd.worker.samples.context import Context

pytestmark = pytest.mark.usefixtures("job_folder")
PATH = Path(SNAPSHOT, "s.npz")
MEASURE = """
import json, re, sys
from pathlib import Path
from onnxd.messages import Port
from onnxd.worker.samples import arrays
from onnxd.worker.samples.context import Context

def peak_mb():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1000

before = peak_mb()
port = Port("x", "float32", ("n", int(sys.argv[1])))
samples = arrays.read_arrays(Path("snapshot/s.npz"), Context("s.npz", [port], 2, max_rows=5000))
firsts = [samples.feeds([row])["x"][0, 0].item() for row in range(len(samples.identities))]
print(json.dumps([peak_mb() - before, firsts, samples.labels.tolist()]))
"""


@pytest.fixture(autouse=True)
def work_folder(job_folder):
    Path(WORK).mkdir()


@pytest.mark.parametrize(
    ("save", "count", "width"),
    [(np.savez, 200_000, 250), (np.savez_compressed, 200_000, 250), (np.savez, 500, 100_000)],
)
def test_200_mb_take_little_memory_and_keep_their_rare_label(save, count, width):
    features, labels = np.zeros((count, width), np.float32), np.zeros(count, int)
    features[:, 0], labels[-7:] = np.arange(count), 1
    save(PATH, x=features, labels=labels)
    printed = subprocess.check_output([sys.executable, "-c", MEASURE, str(width)])
    PATH.unlink()
    grown_mb, rows, read_labels = json.loads(printed)
    assert grown_mb < 80
    assert min(count, 5000) <= len(set(rows)) == len(rows) <= 5007
    assert read_labels == labels[np.array(rows, int)].tolist() and sum(read_labels) == 7
    assert np.mean(rows) == pytest.approx(count / 2, rel=0.05)


def drawn(monkeypatch, classes=None, **saved):
    """The numbers of the rows that are read, and the samples."""
    monkeypatch.setattr(npz, "MAX_LOADED_BYTES", 1000)
    np.savez(PATH, **saved)
    context = Context("s.npz", [Port("x", "float32", ("n", 2))], classes, max_rows=2000)
    samples = arrays.read_arrays(PATH, context)
    return samples.feeds(list(range(len(samples.identities))))["x"][:, 0].astype(int), samples


NUMBERED = np.arange(50_000, dtype=np.float32).repeat(2).reshape(-1, 2)


def test_many_sorted_classes_are_drawn_evenly(monkeypatch):
    labels = np.arange(50_000) // 100
    rows, samples = drawn(monkeypatch, 500, x=np.asfortranarray(NUMBERED), labels=labels)
    assert np.array_equal(samples.labels, labels[rows]) and len(set(labels[rows])) > 450


@pytest.mark.parametrize("form", [np.float32, lambda y: np.eye(2)[y], lambda y: y[:, None]])
def test_a_rare_label_is_kept_in_each_form(monkeypatch, form):
    labels = (np.arange(50_000) % 10_000 == 7).astype(int)
    rows, _ = drawn(monkeypatch, x=NUMBERED, y=form(labels))
    assert len(rows) < 2010 and labels[rows].sum() == 5


def test_a_query_keeps_its_passages(monkeypatch):
    rows, samples = drawn(monkeypatch, x=NUMBERED, groups=np.arange(50_000) // 10)
    assert 500 < len(rows) <= 4000 and samples.groups == [str(row // 10) for row in rows]
    assert set(np.unique(rows // 10, return_counts=True)[1]) == {10}


def test_a_large_array_of_objects_is_refused(monkeypatch):
    with pytest.raises(StageError, match="plain arrays"):
        drawn(monkeypatch, x=NUMBERED.astype(object))
