"""Tiny random generators of each family, against transformers."""

import itertools
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from onnxd.messages import Manifest, wire
from onnxd.runtime.cuda_cache import ReplayingCaches
from onnxd.runtime.decoding import new_tokens
from sites import assert_close, assert_settings_round_trip, run_python
from torch_models import torch

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "mat", "far", "very", "user", "assistant"]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }}\n{% endfor %}assistant"
SIZES = {"vocab_size": 300, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "initializer_range": 0.1,
}
LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 200}
PAIR = {"d_model": 32, "init_std": 0.3, "decoder_start_token_id": 1} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 64}.items()
}
FAMILIES = {
    "llama": ("LlamaForCausalLM", LLAMA | {"tie_word_embeddings": True}),
    "windowed": ("MistralForCausalLM", LLAMA | {"sliding_window": 9}),
    # Its heads are too narrow for the fused attention, so its cache is copied.
    "gpt2": ("GPT2LMHeadModel", {"n_embd": 16, "n_layer": 1, "n_head": 4, "n_positions": 70}),
    "t5": (
        "T5ForConditionalGeneration",
        {
            "d_model": 32,
            "d_ff": 64,
            "d_kv": 16,
            "num_layers": 1,
            "num_heads": 2,
            "decoder_start_token_id": 1,
        },
    ),
    "bart": ("BartForConditionalGeneration", PAIR | {"max_position_embeddings": 100}),
}
WHISPER = PAIR | {
    "max_source_positions": 50,
    "max_target_positions": 24,
    "begin_suppress_tokens": None,
}


def write(folder, head, settings, **generation):
    import tokenizers
    import transformers

    torch.manual_seed(0)
    kind = getattr(transformers, head)
    model = kind(kind.config_class(**SIZES | settings)).eval()
    for name, value in generation.items():
        setattr(model.generation_config, name, value)
    model.generation_config._from_model_config = False
    model.save_pretrained(folder)
    pairs = tokenizers.ByteLevelBPETokenizer()
    pairs.train_from_iterator([" ".join(WORDS)], 300, 1, False, ["<end>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=pairs, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def tone(seconds, hertz=300, rate=16_000):
    times = np.arange(int(seconds * rate)) / rate
    return (np.sin(2 * np.pi * hertz * times) * np.sin(np.pi * times / seconds) / 2).astype("f")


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
    prompts = [" ".join(own) for own in itertools.permutations(WORDS[:5], 3)][:30]
    chats = [{"messages": [{"role": "user", "content": own}]} for own in prompts[:9]]
    (inbox / "llama/samples.jsonl").write_text("\n".join(map(json.dumps, chats + prompts[9:])))
    (inbox / "llama/onnxd.toml").write_text('effort = "standard"')

    languages = {"lang_to_id": {"<|en|>": 290, "<|de|>": 291}, "task_to_id": {"transcribe": 292}}
    site.models["whisper"], _ = write(
        inbox / "whisper",
        "WhisperForConditionalGeneration",
        WHISPER,
        **languages,
        no_timestamps_token_id=293,
    )
    site.extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    site.extractor.save_pretrained(inbox / "whisper")
    (inbox / "whisper/samples").mkdir()
    for n in range(12):
        soundfile.write(inbox / f"whisper/samples/{n}.wav", tone(0.8, 200 + 99 * n, 8000), 8000)

    write(inbox / "uncovered", "BertLMHeadModel", LLAMA | {"is_decoder": True})
    site.run_once()
    return site


def greedy(model, ids, count):
    inputs = torch.tensor([ids])
    made = model.generate(inputs, attention_mask=inputs * 0 + 1, max_new_tokens=count)[0].tolist()
    return made[1 if model.config.is_encoder_decoder else len(ids) :]


@pytest.mark.parametrize("name", FAMILIES)
def test_it_generates_as_transformers_does(done, name):
    assert done.manifest(name)["kv_cache"], done.notes(name)
    model = done.load(name, "portable")
    # The repeats make drafts, which are mostly wrong and must be taken back.
    for ids in ([5], [9, 8, 7, 6, 5] * 4, list(range(3, 30))):
        assert model.generate(ids, max_new_tokens=40) == greedy(done.models[name], ids, 40)


def test_right_drafts_save_runs(done):
    model, runs = done.load("gpt2"), []
    session = model.graph("decoder").engine.session
    real, session.run_with_iobinding = (
        session.run_with_iobinding,
        lambda *own: runs.append(real(*own)),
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
    files = {own.name: own.stat().st_size for own in (done.version("t5") / "portable").iterdir()}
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
    chances = (done.models["llama"](torch.tensor([[4, 5]])).logits[0, -1] / 0.2).softmax(0)
    drawn = [model.generate([4, 5], 1, temperature=0.2, seed=n)[0] for n in range(600)]
    assert abs(drawn.count(chances.argmax()) / 600 - chances.max()) < 0.06


def test_the_context_is_a_clear_limit(done):
    model = done.load("gpt2")
    assert len(model.generate([5] * 67, 50)) == 3
    for prompt, words in (([5] * 70, "context holds 70"), ("", "empty"), ([300], "below 300")):
        with pytest.raises(ValueError, match=words):
            model.generate(prompt)


def test_every_recipe_leaves_its_figures(done):
    rows = done.rows("SELECT * FROM metrics WHERE model = 'llama'")
    found = {(row["variant"].split("+")[-1], row["metric"]): row for row in rows}
    assert 0 < found["int8-blocks", "kl"]["value"] < found["int8-rotated", "kl"]["value"] < 0.01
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


def test_transcribing(done, tmp_path):
    import soundfile

    model, audio, source = done.load("whisper", "cpu"), tone(0.9), done.models["whisper"]
    features = done.extractor(audio, sampling_rate=16_000, return_tensors="pt").input_features
    detected = source.detect_language(features).item()
    for language, mark in {"en": 290, "German": 291, None: detected}.items():
        ids = [1, mark, 292, 293]
        while len(ids) < 24 and ids[-1]:
            logits = source(features, decoder_input_ids=torch.tensor([ids])).logits
            ids.append(logits[0, -1].argmax().item())
        text = done.tokenizer.decode(ids[4:], skip_special_tokens=True).strip()
        assert text and model.transcribe(audio, language) == text
    soundfile.write(tmp_path / "a.wav", np.stack([tone(0.9, rate=44_100)] * 2, 1), 44_100, "FLOAT")
    assert model.transcribe(tmp_path / "a.wav") == text
    assert len(model.transcribe(np.tile(audio, 3))) > 2 * len(text) * 0.8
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
        tokens = list(
            new_tokens(caches.lend(session, ("cpu", 0), 60), model.settings.rules, ids, 30)
        )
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
