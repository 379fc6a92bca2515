"""Samples as people save them."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onnxd.messages import SNAPSHOT, Port, Preprocess, StageError
from onnxd.worker.samples import arrays, images, split
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.samples.context import ASSETS, Context
from onnxd.worker.samples.text_files import Row, read_rows
from sites import normal

pytestmark = pytest.mark.usefixtures("job_folder")
CLEAN = [Row(('"Fine", I said',), "1"), Row(("café; bad",), "0")]


def rows(name, content):
    (path := Path(SNAPSHOT, name)).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return read_rows(path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"""Fine"", I said",1\ncafé; bad,0\n'),
        (
            "a.CSV",
            '\ufeffsep=;\r\nID;Label ;TEXT;\r\n\r\n7;1;"""Fine"", I '
            'said";\r\n;;;\r\n8;0;"café; bad";',
        ),
        ("a.csv", 'Reviews, 2026\n\nsentence, class\n"""Fine"", I said", 1\ncafé; bad, 0'),
        ("a.tsv", 'text\tlabel\n"Fine", I said\t1\ncafé; bad\t0\n'),
        ("a.tsv", 'text\tlabel\r"""Fine"", I said"\t1\rcafé; bad\t0\r'),
        (
            "a.jsonl",
            '{"Text": "\\"Fine\\", I said", "label": 1}\n\n{"text": "café; bad", "label": 0}',
        ),
    ],
)
def test_a_table_gives_the_clean_files_rows(name, content):
    assert rows(name, content) == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "text,label\ngood, I think,1", "line 2, has 3 cells"),
        ("a.csv", "good,1\nbad,0", "no text column"),
        ("a.csv", 'text,label\n"open,1\nbad,0', "line 3"),
        ("a.csv", "text\ncafé".encode("cp1252"), "not UTF-8"),
        ("a.txt", "good".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2"),
    ],
)
def test_an_ambiguous_table_names_the_cause(name, content, words):
    with pytest.raises(StageError, match=words):
        rows(name, content)


def test_labels_are_indices_or_names_and_useless_ones_are_ignored():
    ASSETS.mkdir(parents=True)
    (ASSETS / "config.json").write_text(
        json.dumps({"id2label": {"0": "NEGATIVE", "1": "tench, Tinca"}})
    )
    context = Context("samples", [], classes=2)
    assert context.labels(["negative", "01", "1.0", "Tench"]).tolist() == [0, 1, 1, 1]
    assert context.labels(["0", "2"]) is None and "no class '2'" in context.notes[0]
    assert Context("samples", [], classes=None).labels(["0"]) is None


def test_the_split_is_seeded_and_no_sample_both_tunes_and_judges():
    x = normal(150, 2)
    np.savez("s.npz", np.r_[x, x].astype(np.float64))
    context = Context("s.npz", [Port("x", "float32", ("n", 2))], None)

    def shares():
        assert split.write_splits(
            arrays.read_arrays(Path("s.npz"), context), context, None, 100
        ) == (30, 120)
        return [
            [float(r[0]) for b in read_batches(s) for r in b.feeds["x"]] for s in ("tune", "judge")
        ]

    tune, judge = shares()
    assert sorted(tune + judge) == sorted(x[:, 0]) and shares() == [tune, judge]


@pytest.mark.parametrize("shape", [("n", 3, 4, 4), ("n", 4, 4, 3)])
def test_images_are_prepared_as_the_options_say(shape):
    (folder := Path(SNAPSHOT, "1")).mkdir()
    Image.new("RGBA", (12, 8), (255, 0, 51, 255)).save(folder / "a.png")
    context = Context("samples", [Port("x", "float32", shape)], 2)
    given = Preprocess(resize=(6,), crop=(4,), mean=(0.5, 0, 0), std=(0.25,))
    samples = images.read_images(Path(SNAPSHOT), [folder / "a.png"], context, given)
    pixels = np.moveaxis(samples.feeds([0])["x"], shape.index(3), -1)
    assert pixels.shape == (1, 4, 4, 3) and np.allclose(pixels, [2, 0, 0.8])
    assert samples.labels.tolist() == [1]
    with pytest.raises(StageError, match="nothing says how"):
        images.read_images(Path(SNAPSHOT), [folder / "a.png"], context, Preprocess())
