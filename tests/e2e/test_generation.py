"""Tiny random generators of each family, against transformers."""

import csv
import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from generators import FAMILIES, LLAMA, WHISPER, WHISPER_SETTINGS, WORDS, tone, write
from onnxd.messages import Manifest, wire
from onnxd.outbox.genai import write_config
from onnxd.runtime.cuda_cache import ReplayingCaches
from onnxd.runtime.decoding import new_tokens
from onnxd.runtime.rules import Constraints
from sites import assert_close, assert_settings_round_trip, run_python
from torch_models import torch


@pytest.fixture(scope="module")
def done(shared_site):
    import soundfile
    import transformers

    site, inbox, site.models = shared_site, shared_site.inbox, {}
    for name, parts in FAMILIES.items():
        rules = {"no_repeat_ngram_size": 2, "repetition_penalty": 1.2, "forced_bos_token_id": 7}
        site.models[name], site.tokenizer = write(
            inbox / name, *parts, **rules if name == "bart" else {}
        )
    prompts = [" ".join(words) for words in itertools.permutations(WORDS[:5], 3)][:30]
    chats = [{"messages": [{"role": "user", "content": prompt}]} for prompt in prompts[:9]]
    (inbox / "llama/samples.jsonl").write_text("\n".join(map(json.dumps, chats + prompts[9:])))
    (inbox / "llama/onnxd.toml").write_text('effort = "standard"')

    site.models["whisper"], _ = write(
        inbox / "whisper", "WhisperForConditionalGeneration", WHISPER, **WHISPER_SETTINGS
    )
    site.extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    site.extractor.save_pretrained(inbox / "whisper")
    (inbox / "whisper/samples").mkdir()
    for n in range(12):
        soundfile.write(inbox / f"whisper/samples/{n}.wav", tone(0.8, 200 + 99 * n, 8000), 8000)

    write(inbox / "uncovered", "RoFormerForCausalLM", LLAMA | {"is_decoder": True})
    site.run_once()
    return site


def greedy(model, ids, count):
    inputs = torch.tensor([ids])
    made = model.generate(inputs, attention_mask=inputs * 0 + 1, max_new_tokens=count)[0].tolist()
    return made[1 if model.config.is_encoder_decoder else len(ids) :]


@pytest.mark.parametrize("name", FAMILIES)
def test_it_generates_as_transformers_does(done, name):
    assert done.manifest(name)["kv_cache"], done.notes(name)
    assert done.manifest(name)["task"]["compared_with"].startswith("transformers ")
    model = done.load(name, "portable")
    # The repeats make drafts, which are mostly wrong and must be taken back.
    for ids in ([5], [9, 8, 7, 6, 5] * 4, list(range(3, 30))):
        assert model.generate(ids, max_new_tokens=40) == greedy(done.models[name], ids, 40)


def test_right_drafts_save_runs(done):
    model, runs = done.load("gpt2"), []
    session = model.graph("decoder").engine.session
    real, session.run_with_iobinding = (
        session.run_with_iobinding,
        lambda *arguments: runs.append(real(*arguments)),
    )
    assert model.generate([5, 6], 60) == greedy(done.models["gpt2"], [5, 6], 60)
    assert len(runs) < 50


@pytest.mark.parametrize("name", ["llama", "t5"])
@pytest.mark.parametrize("format", ["onnx", "ort"])
def test_run_is_the_full_forward_pass(done, name, format):
    ids = torch.randint(1, 50, (3, 7))
    feeds = {
        "input_ids": ids,
        "attention_mask": (torch.arange(7) < 5 + torch.arange(3)[:, None]).long(),
    }
    feeds |= {"decoder_input_ids": ids[:, :4]} if name == "t5" else {}
    answer = done.load(name, "cpu", format=format).run({k: v.numpy() for k, v in feeds.items()})
    assert_close(answer["logits"], done.models[name](**feeds).logits.detach())


def test_the_graphs_share_their_weights(done):
    files = {path.name: path.stat().st_size for path in (done.version("t5") / "portable").iterdir()}
    assert files.keys() >= {"encoder.onnx", "decoder.onnx", "model.onnx"}
    assert files["model.onnx.data"] < 4 * done.models["t5"].num_parameters()


def test_texts_and_chats(done):
    model, source, tokenizer = done.load("llama", "portable"), done.models["llama"], done.tokenizer
    text = tokenizer.decode(greedy(source, tokenizer("the cat sat").input_ids, 30))
    assert model.generate("the cat sat", 30) == text
    assert len(pieces := list(model.stream("the cat sat", 30))) > 5 and "".join(pieces) == text
    assert model.generate("the cat sat", 30, stop=text[9:12]) == text[: text.index(text[9:12])]
    chat = [{"role": "user", "content": "a dog ran"}]
    assert model.generate(chat, 9) == tokenizer.decode(
        greedy(source, tokenizer.apply_chat_template(chat).input_ids, 9)
    )


def test_sampling_is_seeded_and_follows_the_sources_probabilities(done):
    model = done.load("llama", "portable")
    first, again, other = (model.generate([4, 5], 20, temperature=1, seed=n) for n in (1, 1, 2))
    assert first == again != other
    assert model.generate([4, 5], 20, temperature=1, top_p=1e-6) == model.generate([4, 5], 20)
    assert model.generate([4, 5], 20, temperature=1, top_p=0) == model.generate([4, 5], 20)
    chances = (done.models["llama"](torch.tensor([[4, 5]])).logits[0, -1] / 0.2).softmax(0)
    drawn = [model.generate([4, 5], 1, temperature=0.2, seed=n)[0] for n in range(600)]
    assert abs(drawn.count(chances.argmax()) / 600 - chances.max()) < 0.06


def test_the_context_is_a_clear_limit(done):
    model = done.load("gpt2")
    assert len(model.generate([5] * 67, 50)) == 3
    for prompt, words in (([5] * 70, "context holds 70"), ("", "empty"), ([300], "below 300")):
        with pytest.raises(ValueError, match=words):
            model.generate(prompt)


def test_the_fastest_safe_recipe_leaves_its_figures(done):
    rows = done.rows("SELECT * FROM metrics WHERE model = 'llama'")
    found = {(row["variant"].split("+")[-1], row["metric"]): row for row in rows}
    assert 0 < found["int8-rotated", "kl"]["value"] < 0.01
    assert ("int8-blocks", "kl") not in found  # It is slower, and the faster recipe is safe.
    published = {row["metric"] for row in rows if row["status"] == "published"}
    assert published == {"token_agreement", "kl", "tokens_per_second", "time_to_first_token_ms"}
    assert "tokens a second" in (done.version("llama") / "report.html").read_text()


def test_all_four_optimization_levels_are_timed(done):
    results = done.results("llama")
    for name in ("baseline", "level-extended", "level-basic", "level-disabled"):
        assert results[name]["speedup"] > 0


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_released_manifest_that_lists_only_graphs_gives_the_same_bundle(done, name):
    stored = done.manifest(name)
    bundle = wire.decode(Manifest, stored).bundle("cpu")
    assert bundle.entry == "decoder.onnx" and bundle.carried == ("model.onnx",)
    del stored["artifacts"]["cpu"]["carried"], stored["artifacts"]["cpu"]["shares_weights"]
    assert wire.decode(Manifest, stored).bundle("cpu") == bundle


def test_genai_is_told_only_of_a_graph_that_suits_it(done):
    config = json.loads((done.version("llama") / "genai_config.json").read_text())["model"]
    assert (done.version("llama") / config["decoder"]["filename"]).exists()
    assert config["decoder"]["num_key_value_heads"] == 2
    assert not (done.version("t5") / "genai_config.json").exists()


def test_genai_gets_the_rules_that_it_has_and_no_model_with_other_rules(done, tmp_path):
    stored, written = done.manifest("llama"), tmp_path / "genai_config.json"
    rules = stored["task"]["serving"]["rules"]
    rules |= {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "max_length": 50}
    write_config(tmp_path, wire.decode(Manifest, stored))
    search = json.loads(written.read_text())["search"]
    assert search.items() >= {key: rules[key] for key in rules.keys() - {"eos_token_id"}}.items()
    written.unlink()
    rules["suppress_tokens"] = [5]
    write_config(tmp_path, wire.decode(Manifest, stored))
    assert not written.exists()


def test_compare_scores_and_times_the_decoders(done):
    """The lone file is the same Llama's forward pass, with the same tokenizer beside it."""
    forward_pass = done.version("llama") / "portable/model.onnx"
    outcome = done.command("compare", "llama", "whisper", forward_pass, "--output-csv", "out.csv")
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    with (done.root / "out.csv").open(newline="") as file:
        *decoders, lone_file = csv.DictReader(file)
    assert [row["model"] for row in decoders] == ["llama", "llama", "whisper", "whisper"]
    assert all(
        row["path"].endswith("decoder.onnx") and float(row["latency_ms"]) for row in decoders
    )
    assert lone_file["latency_ms"] and not lone_file["reference"]
    (judged,) = done.rows(
        "SELECT value FROM metrics WHERE model = 'llama' AND status = 'published' "
        "AND metric = 'token_agreement'"
    )
    assert int(decoders[1]["samples"]) == done.manifest("llama")["export"]["judge_samples"]
    assert float(decoders[1]["agreement"]) == pytest.approx(judged["value"], abs=0.01)


def test_transcribing(done, tmp_path):
    import soundfile

    model, audio, source = done.load("whisper", "cpu"), tone(0.9), done.models["whisper"]
    features = done.extractor(audio, sampling_rate=16_000, return_tensors="pt").input_features
    for language in ("en", "German", None):
        ids = source.generate(features, language=language)[0]
        text = done.tokenizer.decode(ids, skip_special_tokens=True).strip()
        assert text and model.transcribe(audio, language) == text
    soundfile.write(tmp_path / "a.wav", np.stack([tone(0.9, rate=44_100)] * 2, 1), 44_100, "FLOAT")
    assert model.transcribe(tmp_path / "a.wav") == text
    assert model.transcribe(audio[:0]) == ""
    with pytest.raises(ValueError, match="no language"):
        model.transcribe(audio, "elvish")
    measured = {row["metric"] for row in done.rows("SELECT * FROM metrics WHERE model = 'whisper'")}
    assert measured >= {"word_error", "real_time_factor"}


def test_run_py_needs_neither_torch_nor_transformers(done):
    command = [sys.executable, "-X", "importtime", done.version("llama") / "run.py", "the cat"]
    ran = subprocess.run(command, capture_output=True, check=True)
    assert ran.stdout.decode() == done.load("llama").generate("the cat") + "\n"
    assert b"torch" not in ran.stderr and b"transformers" not in ran.stderr


def test_another_architecture_keeps_its_forward_pass(done):
    assert done.manifest("uncovered")["kv_cache"] is False
    assert "no key-value cache" in done.notes("uncovered")


def test_steps_in_fixed_buffers_give_the_same_tokens(done):
    """What a CUDA graph would replay, run on the CPU."""
    model = done.load("llama", "portable")
    caches, session = ReplayingCaches(), model.graph("decoder").engine.session
    for ids in ([9, 8, 7] * 9, [5], [4, 6]):
        cache = caches.open(session, ("cpu", 0), 60, {})
        tokens = list(new_tokens(cache, Constraints(model.settings.rules, ids, 30)))
        assert tokens == greedy(done.models["llama"], ids, 30)


def test_every_methods_settings_are_stored_again_as_they_were_read(done):
    assert_settings_round_trip(done)


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_a_deleted_generator_answers_in_a_forked_worker_and_in_its_parent(done, name, tmp_path):
    """The tokenizer and the forward pass are first used after the files are gone."""
    intact = done.load(name, "cpu")
    feeds = {port: np.ones((1, 4), np.int64) for port in intact.inputs}
    expected = [intact.generate("the cat", 8), intact.run(feeds)["logits"].argmax(-1).tolist()]
    version = shutil.copytree(done.version(name), tmp_path / "version")
    printed = run_python(f"""
        import json, os, runpy, shutil, signal, sys, numpy
        model = runpy.run_path({str(version / "run.py")!r})["load"]("cpu")
        model.generate([5, 6], 4)
        shutil.rmtree({str(version)!r})
        if os.fork():
            assert os.wait()[1] == 0
        signal.alarm(120)
        logits = model.run({{n: numpy.ones((1, 4), "int64") for n in model.inputs}})["logits"]
        print(json.dumps([model.generate("the cat", 8), logits.argmax(-1).tolist()]))""")
    assert [json.loads(line) for line in printed] == [expected, expected]
