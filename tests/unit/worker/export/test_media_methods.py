"""Methods on images and sound agree with their libraries, and a job notices when one does not."""

import contextlib
import io
import json
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import pytest
import soundfile
from PIL import Image

from models import parse
from onnxd import messages
from onnxd.runtime import classify, ctc, detect, images, resampling, segment, sound
from onnxd.worker import sessions
from onnxd.worker.evaluate.score import Score
from onnxd.worker.export import forward, portable, serving
from onnxd.worker.export.libraries.sounds import made_up_sound
from onnxd.worker.reference.probes import Reference
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.samples.images import made_up_picture
from sites import assert_close, normal
from torch_models import WORDS, torch

RATE = 16_000
TINY = {"hidden_size": 16, "intermediate_size": 16, "initializer_range": 0.3}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2}


class Exported:
    """A folder's export, in this process. Its method can be set up again without a new export."""

    def __init__(self, root, write, task="auto"):
        self.root, self.folder = root, root / "snapshot/net"
        self.folder.mkdir(parents=True)
        torch.manual_seed(0)
        write(self.folder)
        names = {path.name for path in self.folder.iterdir()}
        source, kind = (
            ("net/model.onnx", "file") if "model.onnx" in names else ("net", "pretrained")
        )
        assets = tuple(f"net/{name}" for name in names & messages.ASSET_NAMES)
        samples = "net/samples" if "samples" in names else None
        drop = messages.Drop("net", source, kind, samples=samples, assets=assets)
        unset = dict.fromkeys(["trained", "architecture", "weights", "opset", "custom_ops"])
        request = messages.Export(
            drop,
            "refuse",
            **unset,
            shapes={},
            preprocess=messages.Preprocess(),
            accuracy=messages.Gate(),
            tolerance=1e-4,
            half_tolerance=1e-2,
            seconds=0,
            task=task,
        )
        with (
            contextlib.chdir(root),
            mock.patch.object(forward, "serve", wraps=serving.serve) as serve,
        ):
            self.outcome = portable.export(request)
        self._arguments = serve.call_args.args

    def serve_again(self):
        """The method or None, and the notes."""
        with contextlib.chdir(self.root):
            notes = self._arguments[0].context.notes
            notes.clear()
            return serving.serve(*self._arguments), " ".join(notes)

    def load(self):
        from onnxd.runtime.loading import task_classes

        task = self.outcome.task
        assert task.serving, self.outcome.notes
        settings = task_classes(task.name)[1].from_dict(task.serving)
        graph = self.root / messages.PORTABLE / messages.MAIN
        return sessions.open_method(task.name, graph, messages.Session(threads=1), settings)


def write_timm(folder):
    import safetensors.torch
    import timm

    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_pct": 0.8})
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    config = {"architecture": "test_resnet", "pretrained_cfg": model.pretrained_cfg}
    (folder / "config.json").write_text(json.dumps(config))


def write_detector(folder):
    import transformers

    sizes = {"image_size": [32, 32], "num_detection_tokens": 12, "num_labels": 3}
    config = transformers.YolosConfig(**sizes, **TINY)
    transformers.YolosForObjectDetection(config).save_pretrained(folder)
    transformers.YolosImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)


def write_segmenter(folder):
    """Its classes are the channels, and its preprocessor puts blue first."""
    import transformers

    text = """(float[n, 3, 16, 16] pixel_values) => (float[n, 3, 8, 8] mask) {
        mask = AveragePool<kernel_shape = [2, 2], strides = [2, 2]>(pixel_values) }"""
    onnx.save(parse(text), folder / "model.onnx")
    sizes = {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}
    transformers.MobileViTImageProcessor(**sizes).save_pretrained(folder)


def write_speech_model(folder):
    import transformers

    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAO'"]
    (folder / "vocab.json").write_text(json.dumps({letter: i for i, letter in enumerate(letters)}))
    sizes = {"conv_dim": (8, 8), "conv_stride": (20, 16), "conv_kernel": (25, 16)}
    sizes |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
    config = transformers.Wav2Vec2Config(vocab_size=len(letters), **sizes, **TINY)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(folder)
    tokenizer = transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"))
    transformers.Wav2Vec2Processor(
        transformers.Wav2Vec2FeatureExtractor(), tokenizer
    ).save_pretrained(folder)
    (folder / "samples").mkdir()
    for index in range(5):
        soundfile.write(
            folder / f"samples/{index}.wav", made_up_sound(1 + index / 9, 0.3, 8000), 8000
        )


def write_sound_classifier(folder):
    import transformers

    text = """(float[n, 20, 8] input_values) => (float[n, 3] logits) {
        flat = Flatten(input_values)  logits = MatMul(flat, weights) }"""
    onnx.save(parse(text, weights=normal(160, 3) / 9), folder / "model.onnx")
    transformers.ASTFeatureExtractor(num_mel_bins=8, max_length=20).save_pretrained(folder)
    for index in range(6):
        (folder / f"samples/{index % 3}").mkdir(parents=True, exist_ok=True)
        soundfile.write(
            folder / f"samples/{index % 3}/{index}.flac", normal(4000 + index) / 9, RATE
        )


WRITERS = {
    "timm": (write_timm, "auto"),
    "detector": (write_detector, "auto"),
    "segmenter": (write_segmenter, "auto"),
    "speech": (write_speech_model, "transcribe"),
    "sound": (write_sound_classifier, "auto"),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    done = {}

    def export(name):
        if name not in done:
            done[name] = Exported(tmp_path_factory.mktemp(name), *WRITERS[name])
        return done[name]

    return export


@pytest.mark.parametrize(
    ("name", "task", "library"),
    [
        ("timm", "classify", "timm"),
        ("detector", "detect", "object-detection pipeline"),
        ("segmenter", "segment", "MobileViTImageProcessor"),
        ("speech", "ctc", "automatic-speech-recognition pipeline"),
        ("sound", "classify", "ASTFeatureExtractor"),
    ],
)
def test_the_method_is_kept_and_names_its_library(exported, name, task, library):
    outcome = exported(name).outcome
    assert outcome.task.serving, outcome.notes
    assert outcome.task.name == task and library in outcome.task.compared_with


def test_a_timm_classifier_that_embeds_gives_its_features(tmp_path):
    import timm

    export = Exported(tmp_path, write_timm, "embed")
    library = timm.create_model(f"local-dir:{export.folder}", pretrained=True).eval()
    image = Image.fromarray(made_up_picture(90, 120))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(library))
    features = library.forward_features(transform(image)[None])
    wanted = library.forward_head(features, pre_logits=True)
    assert_close(export.load().embed([image]), wanted.detach().numpy())


@pytest.mark.parametrize("name", ["kind {}", "LABEL_{}"])
def test_a_transformers_classifier_embeds_with_its_features_if_its_classes_have_names(
    tmp_path, name
):
    import transformers

    labels = {index: name.format(index) for index in range(3)}
    config = transformers.ViTConfig(image_size=224, patch_size=56, id2label=labels, **TINY)
    library = transformers.ViTForImageClassification(config).eval()
    processor, image = transformers.ViTImageProcessor(), Image.fromarray(made_up_picture(90, 120))

    def write(folder):
        library.save_pretrained(folder)
        processor.save_pretrained(folder)

    wanted = library.vit(**processor(image, return_tensors="pt")).last_hidden_state[:, 0]
    if name.startswith("LABEL"):  # Its last layer may have been trained to make the vectors.
        wanted = library.classifier(wanted)
    assert_close(Exported(tmp_path, write, "embed").load().embed([image]), wanted.detach().numpy())


def test_a_classifier_that_ends_in_two_layers_does_not_embed(tmp_path):
    import transformers

    config = transformers.DeiTConfig(image_size=16, id2label={0: "cat", 1: "dog"}, **TINY)
    write = transformers.DeiTForImageClassificationWithTeacher(config).save_pretrained
    with pytest.raises(messages.StageError, match="last linear layer"):
        Exported(tmp_path, write, "embed")


def test_clip_embeds_a_text_as_its_end_token(tmp_path):
    import transformers

    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)})
    sizes = {"vocab_size": len(WORDS), "bos_token_id": None, "eos_token_id": tokenizer.sep_token_id}
    library = transformers.CLIPTextModel(transformers.CLIPTextConfig(**sizes, **TINY)).eval()

    def write(folder):
        library.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    export, texts = Exported(tmp_path, write), ["good film", "not very good plot"]
    wanted = library(**tokenizer(texts, padding=True, return_tensors="pt")).pooler_output
    with contextlib.chdir(tmp_path):
        assert_close(export.load().embed(texts), wanted.detach().numpy())


@pytest.mark.parametrize(("processor", "classes"), [("CLIP", 3), ("ViT", 1)])
def test_a_transparent_colour_is_read_as_the_pipeline_reads_it(tmp_path, processor, classes):
    import transformers

    def write(folder):
        config = transformers.ViTConfig(image_size=224, patch_size=56, num_labels=classes, **TINY)
        transformers.ViTForImageClassification(config).save_pretrained(folder)
        getattr(transformers, f"{processor}ImageProcessor")().save_pretrained(folder)

    export = Exported(tmp_path, write)
    model, pipeline = export.load(), transformers.pipeline("image-classification", export.folder)
    pixels = made_up_picture(90, 120)
    pixels[:, :70] = 0
    for mode, name, colour in (("P", "a.gif", 0), ("L", "b.png", 0), ("RGB", "c.png", (0, 0, 0))):
        Image.fromarray(pixels).convert(mode).save(path := tmp_path / name, transparency=colour)
        wanted = [entry["score"] for entry in pipeline(str(path))]
        assert [entry["score"] for entry in model.predict(path)] == pytest.approx(wanted, abs=1e-4)


def with_steps(module, function, **changes):
    """Have a function of the runtime see other steps, which are its last argument."""
    original = getattr(module, function)

    def sabotaged(*arguments):
        return original(*arguments[:-1], replace(arguments[-1], **changes))

    return mock.patch.object(module, function, sabotaged)


SABOTAGE = {
    "a crop off by half a pixel": (
        "timm",
        with_steps(images, "_crop_along", rounds_crop=False),
        "pixels",
    ),
    "no normalization": ("timm", with_steps(images, "_normalized", mean=0.45), "pixels"),
    "another filter": ("timm", with_steps(images, "resized_part", resample=5), "pixels"),
    "no turning upright": (
        "timm",
        mock.patch("onnxd.runtime.image_files._EXIF_ORIENTATION", 1),
        "EXIF",
    ),
    "a sigmoid for a softmax": (
        "timm",
        mock.patch.object(classify, "softmax", classify.sigmoid),
        "scores",
    ),
    "boxes that are 1% too large": (
        "detector",
        mock.patch.object(detect, "_corners", lambda box, exact=detect._corners: exact(box) * 1.01),
        "boxes differ",
    ),
    "centres for corners": (
        "detector",
        mock.patch.object(detect, "_corners", np.asarray),
        "boxes differ",
    ),
    "red first": ("segmenter", with_steps(images, "prepare_image", bgr=False), "pixels"),
    "a shifted mask": (
        "segmenter",
        mock.patch.object(
            segment,
            "interpolate",
            lambda plane, at, axis: resampling.interpolate(plane, at + 0.5, axis),
        ),
        "another class",
    ),
    "unscaled sound": ("speech", with_steps(sound, "prepare_sound", normalize=False), "quiet"),
    "spaces between letters": ("speech", with_steps(ctc, "spell", separator=" "), "transcript"),
    "chunks without context": ("speech", mock.patch.object(ctc, "_CONTEXT_SHARE", 0), "in chunks"),
    "another spectrogram": ("sound", mock.patch.object(sound, "_PREEMPHASIS", 0.9), "input_values"),
}


@pytest.mark.parametrize(("name", "sabotage", "words"), SABOTAGE.values(), ids=SABOTAGE)
def test_a_sabotaged_method_is_withheld(exported, name, sabotage, words):
    export = exported(name)
    with sabotage:
        method, notes = export.serve_again()
    assert method is None and "Its run.py has no" in notes and words in notes, notes


def test_other_rounding_excuses_only_the_image_that_has_it(exported):
    export, resize = exported("detector"), images.resized_part

    def rounding_one_photo_otherwise(image, *arguments):
        pixels = np.array(resize(image, *arguments))
        pixels[0, 0] += sorted(image.size) == [251, 333]
        return pixels

    _, larger_boxes, _ = SABOTAGE["boxes that are 1% too large"]
    with mock.patch.object(images, "resized_part", rounding_one_photo_otherwise), larger_boxes:
        method, notes = export.serve_again()
    assert method is None and "boxes differ" in notes, notes


def test_an_imagenet_model_names_its_classes_for_any_form_of_image(exported, tmp_path):
    model, pixels = exported("timm").load(), made_up_picture(40, 50)
    Image.fromarray(pixels).save(path := tmp_path / "photo.png")
    wanted = model.predict(pixels, top_k=None)
    assert "tench, Tinca tinca" in {entry["label"] for entry in wanted}
    with path.open("rb") as file:
        for item in (path, str(path), path.read_bytes(), file, pixels / 255):
            assert model.predict(item, top_k=None) == wanted
    with pytest.raises(ValueError, match="channels come first"):
        model.predict(pixels.transpose(2, 0, 1))


def test_transcribe_takes_files_rates_and_stereo(exported):
    model, audio = exported("speech").load(), made_up_sound(1, 0.3, RATE)
    wanted, file = model.transcribe(audio), io.BytesIO()
    soundfile.write(file, np.c_[audio, audio], RATE, "FLOAT", format="WAV")
    assert len(wanted) > 10
    assert model.transcribe([file.getvalue(), np.zeros(0, "f")]) == [wanted, ""]
    assert model.transcribe(np.stack([audio, audio])) == wanted
    assert model.transcribe(torch.from_numpy(np.stack([audio, audio]))) == wanted
    doubled = np.fft.irfft(np.fft.rfft(audio), 2 * len(audio)) * 2
    assert model.transcribe(doubled, sampling_rate=2 * RATE) == wanted != model.transcribe(doubled)


def test_a_long_recording_is_heard_in_chunks(exported):
    model = exported("speech").load()
    with mock.patch.object(model, "run", wraps=model.run) as run:
        assert model.transcribe(normal(70 * RATE))
    assert max(call.args[0]["input_values"].size for call in run.call_args_list) == 30 * RATE


def test_the_gate_judges_a_ctc_model_by_its_words(exported):
    with contextlib.chdir(exported("speech").root):
        rules, batches = Reference.load().rules, list(read_batches("judge"))
    outputs = [exported("speech").load().run(batch.feeds) for batch in batches]

    def word_error(change):
        changed = [{"logits": change(output["logits"])} for output in outputs]
        evaluation = Score(rules, {}).over(zip(batches, outputs, changed, strict=True))
        return next(found.value for found in evaluation.metrics if found.metric == "word_error")

    assert word_error(lambda logits: logits * 1.1) == 0
    assert word_error(lambda logits: logits[..., ::-1]) > 0.5


def test_sound_files_in_class_folders_are_labelled_samples(exported):
    with contextlib.chdir(exported("sound").root):
        batches = list(read_batches("judge"))
    assert {label for batch in batches for label in batch.labels} == {0, 1, 2}
    assert len(exported("sound").load().predict(normal(3, RATE) / 9)) == 3


def write_yolov5(folder):
    """One class. Its rows are a middle, a size, an objectness and that class's score."""
    rows = np.float32(
        [[32, 32, 10, 10, 0.9, 0.9], [33, 32, 10, 10, 0.8, 0.9], *[[1] * 4 + [0.01, 0.9]] * 8]
    )
    text = """(float[1, 3, 64, 64] images) => (float[1, 10, 6] output0) <float tiny = {1e-7}> {
        mean = ReduceMean<keepdims = 0>(images)  shift = Mul(mean, tiny)
        output0 = Add(rows, shift) }"""
    model = parse(text, rows=rows[None])
    onnx.helper.set_model_props(model, {"stride": "32", "names": "{0: 'cat'}"})
    onnx.save(model, folder / "model.onnx")


def test_a_yolov5_with_one_class_gives_suppressed_corners_and_names_no_library(tmp_path):
    export = Exported(tmp_path, write_yolov5)
    (found,) = export.load().predict(Image.new("RGB", (128, 128)))
    assert found["box"] == pytest.approx([54, 54, 74, 74], abs=1e-3)
    assert (found["label"], found["score"]) == ("cat", pytest.approx(0.81))
    assert export.outcome.task.compared_with is None
