"""Samples as people save them."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image

from onnxd.messages import SNAPSHOT, Port, Preprocess, StageError
from onnxd.worker.samples import arrays, images, split
from onnxd.worker.samples.batches import Samples, read_batches
from onnxd.worker.samples.context import ASSETS, Context
from onnxd.worker.samples.labels import read_labels
from onnxd.worker.samples.readers import read_samples
from onnxd.worker.samples.text_files import Row, read_rows
from sites import normal

pytestmark = pytest.mark.usefixtures("job_folder")
CLEAN = [Row(('"Fine", I said',), "1"), Row(("café; bad",), "0")]


def rows(name, content):
    (path := Path(SNAPSHOT, name)).write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    return list(read_rows(path))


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
        ("a.csv", 'text,label\n"open,1\nbad,0', "line 2, has a stray quote"),
        ("a.csv", "text\ncafé".encode("cp1252"), "line 2, is not UTF-8"),
        ("a.txt", "good".encode("utf-16"), "not UTF-8"),
        ("a.jsonl", '["a", "b"]', "line 1, has a list"),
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
    assert read_labels(["negative", "01", "1.0", "Tench"], context).tolist() == [0, 1, 1, 1]
    assert read_labels(["0", "2"], context) is None and "no class ⟦'2'⟧" in context.notes[0]
    assert read_labels(["0", "0;1"], context).tolist() == [[True, False], [True, True]]
    (ASSETS / "config.json").write_text('{"problem_type": "single_label_classification"}')
    assert read_labels(["0", "0;1"], context) is None and "single_label" in context.notes[1]
    assert read_labels(["0"], Context("samples", [], classes=None)) is None


def test_the_split_is_seeded_and_no_sample_both_tunes_and_judges():
    x = normal(150, 2)
    np.savez(path := Path(SNAPSHOT, "s.npz"), np.r_[x, x].astype(np.float64))
    context = Context("s.npz", [Port("x", "float32", ("n", 2))], None)

    def shares():
        samples = arrays.read_arrays(path, context)
        splits = split.write_splits(samples, context, split.Batching(), 100)
        assert (splits.tune_samples, splits.judge_samples) == (30, 120)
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


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        (
            'text\tlabel\n"Jaws is long\t0\nbut good"\t1\n"Great"\t1\n',
            ['"Jaws is long', 'but good"', '"Great"'],
        ),
        ('label\ttext\n0\t"so it begins\n1\tand "ends\n', ['"so it begins', 'and "ends']),
        ('label\ttext\n0\t"two\nlines"\n1\tone\n', ["two\nlines", "one"]),
        ('text\tlabel\n"a\n\nb ""c"""\t0\n"d\te"\t1', ['a\n\nb "c"', "d\te"]),
        ('label\ttext\n1\t"never closed\n0\n1\tthird', ['"never closed', "third"]),
        ('"text"\t"label"\n"plain"\t"0"\n', ["plain"]),
    ],
)
def test_a_quote_in_a_tsv_is_text_unless_it_quotes(content, texts):
    assert [row.texts[0] for row in rows("a.tsv", content)] == texts


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "query,passage,label\nq,yes,1\nq,no,0"),
        ("a.jsonl", '{"query": "q", "passages": ["yes", "no"], "labels": [1, 0]}'),
        ("a.jsonl", '{"query": "q", "passage": ["yes", "no"], "labels": [1, 0]}'),
        ("a.jsonl", '{"question": "q", "positive": "yes", "negative": ["no"]}'),
    ],
)
def test_queries_with_their_passages(name, content):
    assert rows(name, content) == [Row(("q", "yes"), "1"), Row(("q", "no"), "0")]


@pytest.mark.parametrize(
    ("given", "width", "expected"),
    [
        (["0;2", "", "1"], 3, [[True, False, True], [False] * 3, [False, True, False]]),
        ([[0, 2], [1]], 3, [[True, False, True], [False, True, False]]),
        (np.eye(3)[[2, 0]], 3, [2, 0]),
        (np.array([[1, 1], [0, 0]]), 2, [[True, True], [False, False]]),
        (["1", "-1"], 1, [1, 0]),
        (["1", "2"], 1, [0, 1]),
        (["1", "4", "2"], 1, [[1.0], [4.0], [2.0]]),
    ],
)
def test_labels_are_classes_tags_or_targets(given, width, expected):
    found = read_labels(given, Context("s", [], max(width, 2), width=width))
    assert found.tolist() == expected and found.dtype == np.array(expected).dtype


def written(samples, batching, **more):
    context = Context("s", [Port("x", "float32", ("n", 1))], 2)
    split.write_splits(samples, context, batching, 100, **more)
    splits = ("tune", "judge", "wide")
    return [[b.feeds["x"][:, 0].astype(int).tolist() for b in read_batches(s)] for s in splits]


def counted(count, **more):
    return Samples(range(count), lambda picked: {"x": np.c_[picked]}, **more)


def test_rare_answers_that_the_draw_misses_form_their_own_split():
    rare = split.rare_rows([row % 500 == 3 for row in range(5000)])
    tune, judge, _ = written(counted(5000), split.Batching(largest=32), rare=rare)
    drawn = {row for batch in tune + judge for row in batch}
    apart = {int(row) for batch in read_batches("rare") for row in batch.feeds["x"][:, 0]}
    assert len(rare) == 10 and apart and apart == rare - drawn
    assert sum(map(len, tune + judge)) == 2000 and 28 < max(map(len, judge)) <= 32


def test_a_querys_passages_stay_together_in_small_batches_and_in_wide_ones():
    samples = counted(300, groups=[row // 5 for row in range(300)])
    tune, judge, wide = written(samples, split.Batching(largest=64, wide=True))
    assert {len({row // 5 for row in batch}) for batch in tune + judge} == {1}
    assert sorted(np.concatenate(wide)) == sorted(np.concatenate(judge)) and len(wide) == 4


@pytest.mark.parametrize("suffix", [".JPG", ".jfif", ".webp", ".avif", ".tif", ".pgm"])
def test_a_photo_is_a_sample_in_each_usual_format(suffix):
    (folder := Path(SNAPSHOT, "samples")).mkdir()
    Image.new("L", (8, 8), 51).save(folder / f"a{suffix}")
    context = Context("samples", [Port("x", "float32", ("n", 3, 8, 8))], None)
    samples = read_samples(context, Preprocess(resize=(8, 8)))
    assert np.allclose(samples.feeds([0])["x"], 0.2, atol=0.01)


@pytest.mark.parametrize(
    ("suffix", "format", "codec"),
    [
        ("opus", "OGG", "OPUS"),
        ("oga", "OGG", "VORBIS"),
        ("aif", "AIFF", None),
        ("mp3", "MP3", None),
    ],
)
def test_a_recording_is_a_sample_in_each_usual_format(suffix, format, codec):
    import transformers

    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(ASSETS)
    (folder := Path(SNAPSHOT, "samples")).mkdir()
    tone = np.sin(np.arange(8000) / 9) / 4
    soundfile.write(folder / f"a.{suffix}", tone, 16_000, codec, format=format)
    context = Context("samples", [Port("input_values", "float32", ("n", "time"))], None)
    (heard,) = read_samples(context, Preprocess()).feeds([0])["input_values"]
    assert np.abs(heard - tone).mean() < 0.02


def test_an_image_of_16_bits_runs_from_0_to_1_and_keeps_its_depth():
    pixels = np.arange(16, dtype=np.uint16).reshape(4, 4) * 11 + 3000
    Image.fromarray(pixels).save(path := Path(SNAPSHOT, "a.png"))
    context = Context("samples", [Port("x", "float32", ("n", 1, 4, 4))], 2)
    samples = images.read_images(Path(SNAPSHOT), [path], context, Preprocess(resize=(4, 4)))
    assert np.allclose(samples.feeds([0])["x"], pixels / 65535, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "is_document"),
    [
        *((name, True) for name in ("README.txt", "readme", "00_Read-Me.TXT", "README.en.txt")),
        *((name, True) for name in ("LICENSE.txt", "LICENSE-MIT", "NOTICE")),
        *((name, False) for name in ("notice-1.txt", "license_plates.txt", "license/a.txt")),
    ],
)
def test_a_document_among_the_samples_is_no_sample(name, is_document):
    (path := Path(SNAPSHOT, "samples", name)).parent.mkdir(parents=True)
    path.write_text("Reviews from March.")
    Path(SNAPSHOT, "samples/reviews.txt").write_text("good\nbad")
    context = Context("samples", [Port("text", "string", ("n",))], None)
    texts = {text for (text,) in read_samples(context, Preprocess()).identities}
    assert texts == ({"good", "bad"} if is_document else {"good", "bad", "Reviews from March."})
    assert context.notes == []


def test_an_old_workbook_beside_a_readme_fails_and_beside_real_samples_is_noted():
    (folder := Path(SNAPSHOT, "samples")).mkdir()
    (folder / "README.txt").write_text("Reviews from March.")
    (folder / "Jane.xls").write_bytes(b"\xd0\xcf")
    context = Context("samples", [Port("text", "string", ("n",))], None)
    with pytest.raises(StageError, match=r"no samples that onnxd can read, only 1 file \(.xls\)"):
        read_samples(context, Preprocess())
    (folder / "reviews.txt").write_text("good")
    read_samples(context, Preprocess())
    assert context.notes == ["In samples, 1 file (.xls) went unread: ⟦Jane.xls⟧."]


def test_checkpoints_of_a_regression_are_judged_on_the_same_samples():
    context = Context("s.npz", [Port("x", "float32", ("n", 2))], 2, width=1)
    samples = arrays.from_arrays({"x": normal(150, 2)}, context, normal(150), None)
    first, second = (
        split.write_splits(samples, context, split.Batching(), 100, rare) for rare in ({3}, {4, 9})
    )
    assert first == second
