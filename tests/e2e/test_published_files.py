"""What reaches the outbox and the hook under the default settings, and what stays out."""

import io
import json

import numpy as np
import pytest
from PIL import Image

from models import parse, perceptron, word_counter, word_tokenizer
from onnxd.messages import WITHHELD
from sites import assert_close, normal, script

# Every private name, cell and setting below holds this word.
SECRET = "jane_doe"
SMALL = perceptron(width=4)
ROWS = "\n".join(",".join(map(str, row)) for row in normal(30, 4))
FAILING = ("cell", "heading", "array", "picture", "texts", "raises", "link", "given-cell")


def picture(shade):
    Image.new("RGB", (8, 8), (shade, 0, 255 - shade)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def put_private_samples(site):
    colours = parse(
        """(float[n, 3, 8, 8] x) => (float[n, 3] y) {
            mean = GlobalAveragePool(x)  flat = Flatten(mean)  y = Softmax(flat) }"""
    )
    for name in ("scans", "picture"):
        site.put(f"{name}/model.onnx", colours)
        site.put(f"{name}/onnxd.toml", "[preprocess]\nresize = 8")
    for shade in (0, 100, 250):
        site.put(f"scans/Samples/{SECRET}_{shade}/{SECRET}.png", picture(shade))
    for name in (f"Samples/{SECRET}.xlsx", f"samples.{SECRET}.csv", f"{SECRET}_samples.txt"):
        site.put(f"scans/{name}", "unread")
    site.put(f"picture/samples/{SECRET}.png", "no image")

    labelled = "\n".join(f"{row},{SECRET}" for row in ROWS.splitlines())
    for name, content in {
        "table.csv": f"{SECRET},b,c,d,label\n{labelled}",
        "cell.csv": f"a,b,c,d\n{SECRET},1,1,1",
        "heading.csv": f"a,b,c,d,{SECRET}\n1,1,1,1,1",
        "array.npz": {SECRET: normal(3, 4), "other": normal(3, 4)},
    }.items():
        site.put(name, content)
        site.put(f"{name.partition('.')[0]}.onnx", SMALL)
    site.put("texts/model.onnx", word_counter())
    site.put("texts/tokenizer.json", word_tokenizer())
    site.put(f"texts/samples/{SECRET}.csv", f"{SECRET},1\nbad,0")

    (away := site.root / "away").mkdir()
    (away / "net.onnx").write_bytes(SMALL.SerializeToString())
    for name, content in {"given": ROWS, "given-cell": f"a,b,c,d\n{SECRET},1,1,1"}.items():
        (samples := away / f"{SECRET}-{name}.csv").write_text(content)
        site.command("submit", "away/net.onnx", "--name", name, "--samples", samples)


def put_scripts(site):
    for name, body in {
        "trains": 'import shutil\nreturn shutil.copy("net.bin", output_dir)',
        "raises": 'import glob\nfloat(open(*glob.glob("data/*")).read())',
        "link": "pass",
    }.items():
        site.put(f"{name}/train.py", script(body))
        site.put(f"{name}/data/{SECRET}.txt", SECRET)
    site.put("trains/net.bin", SMALL)
    (site.inbox / f"link/data/{SECRET}.png").symlink_to("nowhere")


@pytest.fixture(scope="module")
def done(shared_site):
    site = shared_site
    site.configure(more='[hook]\ncommand = ["sh", "-c", "cat >> events"]')
    put_private_samples(site)
    put_scripts(site)

    site.put("settings/model.onnx", word_counter())
    site.put("settings/tokenizer.json", word_tokenizer())
    site.put("settings/onnxd.toml", 'task = "classify"')
    for name in ("config.json", "db_config.json", "token.txt", "tokenizer_secrets.json"):
        site.put(f"settings/{name}", json.dumps({"api_key": SECRET}))

    site.put("heavy/model.onnx", perceptron(hidden=30_000))
    site.put("heavy/config.json", '{"model_type": "custom"}')
    site.put("heavy/onnxd.toml", "int8 = false")

    strings = """(string[n] text) => (float[n] score) { score = ai.onnx.ml.LabelEncoder<
        keys_strings = ["good", "bad"], values_floats = [1.0, -1.0], default_float = 0.0>(text) }"""
    site.put("strings.onnx", parse(strings, ml=2))
    site.put("strings.samples/texts.txt", "good\nbad\nplot")
    site.run_once()
    return site


def test_each_drop_ends_as_it_should(done):
    assert {model for model, state in done.jobs() if state != "succeeded"} == set(FAILING)
    assert len(done.jobs()) == len(done.events()) == len(FAILING) + 7


def test_nothing_private_reaches_the_outbox_or_the_hook(done):
    files = [path for path in done.outbox.rglob("*") if path.is_file()]
    assert {"index.html", "report.html", "manifest.json"} < {path.name for path in files}
    for path in [*files, done.root / "events"]:
        assert SECRET.encode() not in bytes(path).lower() + path.read_bytes().lower(), path


@pytest.mark.parametrize("model", FAILING)
def test_the_database_has_what_the_failure_note_withholds(done, model):
    assert SECRET in done.failure(model)
    (note,) = (done.outbox / model).iterdir()
    assert f"{WITHHELD} stands for text from the samples; see `onnxd show" in note.read_text()


def test_samples_under_each_name_are_used_and_the_rest_are_noted(done):
    for model in ("scans", "table", "given"):
        assert done.manifest(model)["evidence"] == "real"
    notes = done.notes("scans")
    assert notes.count("was not used") == 2 and "1 file (.xlsx) went unread" in notes
    assert "The labels were ignored" in notes and "The labels were ignored" in done.notes("table")
    assert f"{SECRET}_samples.txt" in done.command("show", "scans").stdout


def test_a_loaders_files_are_published_with_the_packages_that_it_needs(done):
    folder = done.version("settings")
    assert (folder / "tokenizer.json").exists() and not (folder / "config.json").exists()
    assert done.load("settings").predict("good film")
    assert (done.version("heavy") / "config.json").exists()
    major, minor, _ = done.manifest("settings")["versions"]["onnxruntime"].split(".")
    runtime = ["numpy", f"onnxruntime>={major}.{minor}"]
    for model, more in {"settings": ["tokenizers<1"], "scans": ["pillow"], "heavy": []}.items():
        assert (done.version(model) / "requirements.txt").read_text().split() == runtime + more


def test_a_version_holds_at_most_two_copies_of_its_weights(done):
    files = (path.stat() for path in done.version("heavy").resolve().rglob("*") if path.is_file())
    stored = sum({status.st_ino: status.st_size for status in files}.values())
    assert 1 < stored / (done.inbox / "heavy/model.onnx").stat().st_size < 2.1


def test_a_vector_of_strings_takes_one_text_for_each_row(done):
    assert done.manifest("strings")["evidence"] == "real"
    answer = done.answer("strings", text=np.array(["bad", "good", "other"], object))
    assert_close(answer["score"], [-1, 1, 0])
