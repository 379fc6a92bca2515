"""generate() and transcribe() keep their place only while they give transformers' answers."""

import copy
import dataclasses
import json
import shutil
import types
from pathlib import Path

import numpy as np
import pytest

from generators import FAMILIES, LLAMA, WHISPER, WHISPER_SETTINGS, WORDS, tone, write
from onnxd.messages import WORK, Drop, Export, Gate, Preprocess, public
from onnxd.runtime import beams, chat, generate, transcribe
from onnxd.runtime.rules import Constraints
from torch_models import torch

SMALL_LLAMA = ("LlamaForCausalLM", LLAMA | {"num_hidden_layers": 1, "max_position_embeddings": 64})
SMALL_WHISPER = ("WhisperForConditionalGeneration", WHISPER)


def drop_of(folder, samples=None):
    assets = [f"net/{path.name}" for path in folder.iterdir() if path.suffix in (".json", ".jinja")]
    return Drop("net", "net", "pretrained", samples=samples, assets=tuple(assets))


def export_decoder(head, settings, **generation):
    """Save a drop in the present job folder, and run the generator's part of its export."""
    import transformers

    from onnxd.worker.export.generation.steps import Stepwise
    from onnxd.worker.export.sources import open_source
    from onnxd.worker.export.verification import export_entry_point
    from onnxd.worker.samples.context import gather_assets

    folder = Path("snapshot/net")
    _, tokenizer = write(folder, head, settings, **generation)
    if "Whisper" in head:
        transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)
    unset = dict.fromkeys(["trained", "architecture", "weights", "opset", "custom_ops"])
    limits = {"tolerance": 1e-4, "half_tolerance": 1e-2, "seconds": 1, "shapes": {}}
    request = Export(
        drop_of(folder), "refuse", preprocess=Preprocess(), accuracy=Gate(), **unset, **limits
    )
    gather_assets(request.drop.assets)
    source = open_source(request)
    verified = export_entry_point(Stepwise(request, source))
    assert verified, source.notes
    return types.SimpleNamespace(verified=verified, source=source.flat.model, tokenizer=tokenizer)


class Exported:
    """A verified decoder, whose method is set up and compared anew in each test."""

    def __init__(self, root, family, **generation):
        self.root = root
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(root)
            vars(self).update(vars(export_decoder(*family, **generation)))
        self._saved_settings = self.source.generation_config

    def serve(self, samples=None, **generation):
        """With these further settings in generation_config.json. Return the version's notes."""
        from onnxd.messages import Session
        from onnxd.worker.export.generation import serving
        from onnxd.worker.export.generation.language_model import LanguageModel
        from onnxd.worker.export.generation.method import open_method
        from onnxd.worker.reference.probes import Reference
        from onnxd.worker.reference.tolerance import Rules
        from onnxd.worker.samples.context import ASSETS, gather_assets

        self.source.generation_config = copy.deepcopy(self._saved_settings)
        vars(self.source.generation_config).update(generation)
        task, notes = self.verified.task.name, []
        self.model = open_method(task, Path(WORK, "cached/decoder.onnx"), Session(threads=1))
        drop, reference = drop_of(Path("snapshot/net"), samples), Reference([], Rules(task))
        shutil.rmtree(ASSETS)  # A test may have changed the drop's files.
        gather_assets(drop.assets)
        language_model = LanguageModel(self.source, task)
        self.compared_with = serving.serve(language_model, self.model, drop, reference, notes, None)
        return " ".join(notes)

    def library_ids(self, ids, **arguments):
        inputs = torch.tensor([ids])
        made = self.source.generate(inputs, attention_mask=torch.ones_like(inputs), **arguments)
        return made[0, 1 if self.source.config.is_encoder_decoder else len(ids) :].tolist()


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return {
        "llama": Exported(tmp_path_factory.mktemp("llama"), SMALL_LLAMA),
        "bart": Exported(tmp_path_factory.mktemp("bart"), FAMILIES["bart"]),
        "whisper": Exported(tmp_path_factory.mktemp("whisper"), SMALL_WHISPER, **WHISPER_SETTINGS),
    }


def entering(name):
    @pytest.fixture
    def fixture(exports, monkeypatch):
        monkeypatch.chdir(exports[name].root)
        return exports[name]

    return fixture


llama, bart, whisper = entering("llama"), entering("bart"), entering("whisper")


@pytest.fixture
def retokenized(llama):
    """A function that changes tokenizer_config.json for one test."""
    folder = Path("snapshot/net")
    saved = {path: path.read_bytes() for path in folder.glob("*") if "model" not in path.name}

    def change(template=None, **settings):
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        if template:
            (folder / "chat_template.jinja").write_text(template)

    yield change
    for path, contents in saved.items():
        path.write_bytes(contents)


# Each setting is followed.


def test_many_settings_at_once_are_followed(llama):
    llama.serve()
    plain = llama.model.generate([5, 6, 7], 20)
    settings = {
        "eos_token_id": [0, plain[9]],
        "min_length": 30,
        "min_new_tokens": 3,
        "max_length": 33,
        "bad_words_ids": [[plain[0], plain[1]], [0]],
        "sequence_bias": [[[11], 1.5], [[11, 12], 9.0]],
        "repetition_penalty": 1.2,
        "encoder_repetition_penalty": 1.5,
        "exponential_decay_length_penalty": [12, 1.5],
        "begin_suppress_tokens": [11],
    }
    assert llama.serve(**settings) == "" and "LlamaForCausalLM.generate" in llama.compared_with
    for ids in ([5, 6, 7], [40], list(range(20, 45))):
        assert llama.model.generate(ids) == llama.library_ids(ids)
    with pytest.raises(ValueError, match="max_length is 33"):
        llama.model.generate([5] * 33)


def test_what_is_listed_twice_counts_once(llama):
    twice = {"eos_token_id": [2, 2], "sequence_bias": [[[7, 12], -50.0], [[7, 12], 50.0]]}
    assert llama.serve(**twice, exponential_decay_length_penalty=[5, 1.1], max_length=80) == ""
    for ids in ([5, 6, 7], *([token] for token in range(40, 50))):
        assert llama.model.generate(ids, stop=[2]) == llama.library_ids(ids)


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
def test_beam_search_is_that_of_transformers(bart, early_stopping):
    settings = {"num_beams": 4, "length_penalty": 2.0, "no_repeat_ngram_size": 3, "min_length": 5}
    settings |= {"forced_bos_token_id": 7, "begin_suppress_tokens": [9], "max_length": 20}
    # With many end tokens, beams end at different lengths.
    settings |= {"eos_token_id": list(range(100, 130)), "encoder_no_repeat_ngram_size": 2}
    assert bart.serve(**settings, early_stopping=early_stopping) == ""
    lengths = set()
    for ids in ([5, 6, 7], [40], list(range(20, 45))):
        for arguments in ({}, {"num_beams": 3, "length_penalty": -0.5, "repetition_penalty": 1.4}):
            answer = bart.model.generate(ids, **arguments)
            assert answer == bart.library_ids(ids, **arguments)
            assert answer != bart.model.generate(ids, **arguments | {"num_beams": 1})
            lengths.add(len(answer))
    assert len(lengths) > 1


def test_the_models_stop_strings_end_the_answer_as_in_transformers(llama):
    llama.serve()
    whole = llama.model.generate("the cat", 30)
    stop = next(word for word in WORDS if word in whole[3:])
    assert llama.serve(stop_strings=[stop]) == ""
    ids = llama.library_ids(
        llama.model.token_ids("the cat"), max_new_tokens=30, tokenizer=llama.tokenizer
    )
    assert llama.model.generate("the cat", 30) == llama.tokenizer.decode(ids) != whole


@pytest.mark.parametrize("width", [1, 2])
def test_a_callers_stop_never_begins_in_the_prompt(llama, width):
    llama.serve()
    whole = llama.model.generate("the cat", 8, num_beams=width)
    stop = f"the cat{whole[:2]}"
    assert llama.model.generate("the cat", 8, num_beams=width, stop=stop) == whole


@pytest.mark.parametrize("setting", [{"guidance_scale": 2.0}, {"token_healing": True}])
def test_a_setting_that_is_not_followed_costs_the_method(llama, setting):
    assert f"no generate(): it cannot follow {next(iter(setting))}" in llama.serve(**setting)
    assert llama.compared_with is None


@pytest.mark.parametrize(
    ("content", "reads_parts"),
    [
        ("m.content", False),
        ("(documents[0]['text'] if documents else '') + m.content", False),
        ("m.content if m.content is string else m.content[0].text", True),
    ],
)
def test_it_is_recorded_whether_a_template_reads_parts(llama, retokenized, content, reads_parts):
    retokenized(f"{{% for m in messages %}}{{{{ {content} }}}}<end>{{% endfor %}}")
    assert llama.serve() == ""
    assert llama.model.settings.template_reads_parts is reads_parts


def test_a_template_may_use_tools_switches_and_the_generation_tag(llama, retokenized):
    retokenized(
        "{% if tools %}{{ tools | tojson(indent=1) }}{% endif %}{% for m in messages %}"
        "{{ m.role }} {% generation %}{{ m.content | trim }}{% endgeneration %}<end>{% endfor %}"
        "{% if add_generation_prompt %}assistant{% if enable_thinking is false %} far{% endif %}"
        "{% endif %}"
    )
    assert llama.serve() == ""
    question = {"role": "user", "content": "a cat"}
    for messages, options, text in (
        ([question], {"enable_thinking": False}, "user a cat<end>assistant far"),
        ([question, {"role": "assistant", "content": "the "}], {}, "user a cat<end>assistant the"),
    ):
        ids = llama.model.token_ids(messages, chat_template_kwargs=options)
        assert ids == llama.tokenizer(text).input_ids
    with pytest.raises(ValueError, match="own switches, and not tools"):
        llama.model.token_ids([question], chat_template_kwargs={"tools": []})


@pytest.mark.parametrize(
    "settings",
    [
        {"language": "german", "task": "translate"},
        {"forced_decoder_ids": [[1, 291], [2, 289], [3, 293]], "num_beams": 3, "max_length": 9},
        {"forced_decoder_ids": None, "return_timestamps": True, "max_initial_timestamp_index": 3},
    ],
)
def test_whisper_follows_its_settings_past_one_window(whisper, settings):
    import transformers

    assert whisper.serve(**settings) == ""
    sound = np.concatenate([tone(0.8, hertz) for hertz in (300, 900, 2000)])
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    options = {"truncation": False, "padding": "longest", "return_tensors": "pt"}
    features = extractor(sound, sampling_rate=16_000, **options).input_features
    ids = whisper.source.generate(features, return_timestamps=True)[0]
    wanted = whisper.tokenizer.decode(ids, skip_special_tokens=True).strip()
    assert wanted and whisper.model.transcribe(sound) == wanted


def test_whisper_gives_a_text_for_each_recording_of_a_list(whisper):
    assert whisper.serve() == ""
    sounds = [tone(0.8, hertz) for hertz in (300, 900, 2000)]
    alone = [whisper.model.transcribe(sound) for sound in sounds]
    assert whisper.model.transcribe(sounds[:2]) == alone[:2]
    assert whisper.model.transcribe(np.stack(sounds)) == alone
    assert whisper.model.transcribe(np.stack([sounds[0]] * 2)) == alone[0]  # It is in stereo.


ROPE = {"rope_theta": 10_000.0, "original_max_position_embeddings": 32}
LONG_ROPE = ROPE | {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
YARN = ROPE | {"rope_type": "yarn", "factor": 2.0, "llama_4_scaling_beta": 0.5}
GEMMA = {"hidden_size": 40, "head_dim": 16, "sliding_window": 32, "query_pre_attn_scalar": 16}


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        ("Phi3ForCausalLM", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}),
        ("Ministral3ForCausalLM", {"rope_parameters": YARN, "head_dim": 16}),
        ("LlamaForCausalLM", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("Gemma2ForCausalLM", GEMMA),
    ],
)
def test_an_answer_crosses_the_length_at_which_attention_changes(
    job_folder, monkeypatch, head, settings
):
    # So that a prompt is fed in several runs, and a cache is outgrown.
    monkeypatch.setattr("onnxd.runtime.ort_cache._MAX_TOKENS_PER_RUN", 8)
    monkeypatch.setattr("onnxd.runtime.cache._SPARE_TOKENS", 4)
    exported = Exported(Path.cwd(), (head, SMALL_LLAMA[1] | settings))
    assert exported.serve() == ""
    # The repeats make drafts, some of which are taken back across that length.
    for ids in ([9, 8, 7, 6, 5] * 6, [4, 5, 6] * 3, list(range(5, 38))):
        lengths = {"max_new_tokens": 30, "min_new_tokens": 30}
        assert exported.model.generate(ids, **lengths) == exported.library_ids(ids, **lengths)


def test_mpt_ends_where_its_position_bias_does(job_folder):
    settings = {"d_model": 32, "n_heads": 2, "n_layers": 1, "max_seq_len": 96}
    exported = Exported(Path.cwd(), ("MptForCausalLM", settings))
    assert exported.serve() == "" and exported.model.settings.context == 96


def test_yarn_lengthens_the_context_by_its_factor(job_folder):
    rope = ROPE | {"rope_type": "yarn", "factor": 4.0}
    settings = SMALL_LLAMA[1] | {"rope_parameters": rope, "max_position_embeddings": 32}
    exported = Exported(Path.cwd(), ("Qwen2ForCausalLM", settings))
    assert exported.serve() == "" and exported.model.settings.context == 128
    ids, lengths = list(range(5, 95)), {"max_new_tokens": 30, "min_new_tokens": 30}
    assert exported.model.generate(ids, **lengths) == exported.library_ids(ids, **lengths)


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        (
            "Cohere2ForCausalLM",
            LLAMA | {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
        ),
        # Its cap is so low that the scores of random weights reach it.
        ("VaultGemmaForCausalLM", LLAMA | GEMMA | {"attn_logit_softcapping": 0.5}),
        ("Lfm2ForCausalLM", LLAMA | {"layer_types": ["conv", "full_attention"]}),
        ("MarianMTModel", FAMILIES["bart"][1] | {"decoder_vocab_size": 300}),
    ],
)
def test_a_model_that_mobius_gets_wrong_is_captured_with_a_cache(job_folder, head, settings):
    exported = Exported(Path.cwd(), (head, settings))
    assert exported.verified.strategy == "torch.export with a cache" and exported.serve() == ""
    assert exported.model.settings.context == settings["max_position_embeddings"]
    assert not exported.model.settings.genai
    # Drafts and beams both take tokens back.
    for ids, width in (([9, 8, 7, 6, 5] * 6, 1), ([4], 1), ([4, 5, 6] * 3, 3)):
        rules = {"max_new_tokens": 30, "min_new_tokens": 30, "num_beams": width}
        assert exported.model.generate(ids, **rules) == exported.library_ids(ids, **rules)


def test_a_capture_that_freezes_a_branch_on_the_length_is_refused(job_folder):
    from onnxd.worker.export.generation import captured_graphs
    from onnxd.worker.export.generation.language_model import LanguageModel

    def doubled_when_long(module, args, kwargs, output):
        length = kwargs["onnxd_pass"].get_seq_length() + kwargs["input_ids"].shape[1]
        output.logits = output.logits * (2 if length > 40 else 1)

    model, _ = write(Path("net"), *SMALL_LLAMA)
    model.register_forward_hook(doubled_when_long, with_kwargs=True)
    with pytest.raises(ValueError, match="another path from 41 tokens on"):
        captured_graphs.build(LanguageModel(model, "generate"))


# The comparison catches a method that differs.


def test_a_sabotaged_template_costs_the_chat(llama, monkeypatch):
    real = generate.render_chat
    monkeypatch.setattr(generate, "render_chat", lambda *given: "<end>" + real(*given))
    assert "takes no chat messages: for a chat, onnxd reads the tokens" in llama.serve()
    assert llama.model.generate("the cat", 3) and llama.model.settings.chat_template is None


def test_a_chat_that_is_not_continued_costs_the_chat(llama, monkeypatch):
    monkeypatch.setattr(chat, "continues_last_message", lambda messages: False)
    assert "for a chat that ends in the assistant's words" in llama.serve()


def test_sabotaged_decoding_costs_the_text(llama, monkeypatch):
    monkeypatch.setattr("onnxd.worker.export.generation.text_method.cleans_spaces", lambda _: True)
    assert "takes only token ids: for the tokens of a text with spaced punctuation" in llama.serve()
    assert llama.compared_with and llama.model.settings.input == "ids"


@pytest.mark.parametrize(
    "setting",
    [{"repetition_penalty": 3.0}, {"num_beams": 4}, {"forced_bos_token_id": 7}, {"max_length": 30}],
)
def test_a_rule_that_is_dropped_costs_the_method(bart, monkeypatch, setting):
    from onnxd.worker.export.generation import generation_config

    real, wrong = generation_config.read_rules, dict.fromkeys(setting)
    monkeypatch.setattr(
        generation_config,
        "read_rules",
        lambda *given, **named: dataclasses.replace(real(*given, **named), **wrong),
    )
    assert "Its run.py has no generate(): for " in bart.serve(**setting)


def test_a_sabotaged_beam_search_costs_the_method(llama, monkeypatch):
    monkeypatch.setattr(beams, "log_softmax", lambda scores: -scores)
    assert "no generate(): for a beam search, onnxd answers" in llama.serve()


def test_a_language_that_is_ignored_costs_the_method(whisper, monkeypatch):
    real = transcribe.decode_window

    def in_english(model, settings, *given):
        start = (settings.start[0], 290, *settings.start[2:])
        return real(model, dataclasses.replace(settings, start=start), *given)

    monkeypatch.setattr(transcribe, "decode_window", in_english)
    assert "no transcribe(): for a rising tone, onnxd starts from" in whisper.serve(language="de")


def test_sabotaged_timestamps_cost_the_method(whisper, monkeypatch):
    monkeypatch.setattr(transcribe, "apply_timestamp_rules", lambda *given: None)
    assert "no transcribe(): for a recording of more than 1 s" in whisper.serve()


def test_a_difference_on_a_sample_is_caught_and_stays_private(llama, monkeypatch):
    Path("snapshot/prompts.txt").write_text("the secret cat\n")
    real = generate.Generator.generate

    def leaking(model, prompt, *given, **named):
        return prompt if prompt == "the secret cat" else real(model, prompt, *given, **named)

    monkeypatch.setattr(generate.Generator, "generate", leaking)
    note = llama.serve(samples="prompts.txt")
    assert "for a sample, onnxd answers ⟦" in note and "secret" in note
    assert "secret" not in public(note)


@pytest.mark.parametrize(("lead", "is_kept"), [(1e-5, True), (0.05, False)])
def test_only_a_near_tie_may_fall_the_other_way(llama, monkeypatch, lead, is_kept):
    """Token 11 leads token 12 by that much for transformers, and onnxd picks 12."""
    bias = torch.zeros(300)
    bias[11], bias[12] = 10 + lead, 10

    def tie(module, inputs, logits):
        return torch.where(bias > 0, bias, logits)

    real = Constraints.adjust

    def adjust(constraints, scores, tokens):
        scores[11], scores[12] = 10, 10 + lead
        real(constraints, scores, tokens)

    monkeypatch.setattr(Constraints, "adjust", adjust)
    # The change above would be to log-probabilities in a beam search.
    monkeypatch.setattr("onnxd.worker.export.generation.text_items._SEARCH_ARGUMENTS", {})
    with llama.source.lm_head.register_forward_hook(tie):
        notes = llama.serve()
        assert llama.library_ids([5], max_new_tokens=2) == [11, 11]
    assert (notes == "") == is_kept, notes


# The samples.


def test_the_samples_answered_follow_from_the_effort_and_the_size(llama):
    from onnxd.worker.export.generation import samples

    llama.serve(eos_token_id=None)
    Path("snapshot/many.txt").write_text("\n".join(f"the cat {number}" for number in range(90)))
    bundle = llama.verified.entry_point.bundle
    assert samples.Budget.for_model(bundle, "generate", Gate(), 6) == samples.Budget(64, 4096)
    # As if the model were a hundred thousand times larger.
    budget = samples.Budget.for_model(bundle, "generate", Gate(), 6e-5)
    answered = samples.SampleReader(llama.model, "many.txt", budget, []).answer_within_budget()
    assert [feeds["answer"].size for feeds in answered] == [8] * 64
