"""Adapters as PEFT and transformers save them, against the model that was trained."""

import json
import shutil
import types
from pathlib import Path

import numpy as np
import pytest

from onnxd.messages import ASSET_NAMES, SNAPSHOT, Drop, StageError
from onnxd.worker.samples.context import gather_assets, model_config
from onnxd.worker.tasks import modules
from sites import assert_close
from torch_models import bert, torch

FOLDER = Path(SNAPSHOT, "tuned")
IDS = np.array([[2, 5, 7, 9, 3]])


def opened(base="tuned/base", folder=FOLDER):
    from onnxd.worker.export.sources.pretrained import open_pretrained

    assets = tuple(f"tuned/{file.name}" for file in FOLDER.iterdir() if file.name in ASSET_NAMES)
    gather_assets(assets)
    drop = Drop("tuned", "tuned", "pretrained", base=base, assets=assets)
    request = types.SimpleNamespace(
        drop=drop, task="auto", code="refuse", opset=None, shapes={}, base=None, weights=None
    )
    return open_pretrained(request, folder)


def loaded(base_class, auto_class="AutoModelForSequenceClassification", **settings):
    import transformers

    bert(FOLDER / "base", base_class)
    load = getattr(transformers, auto_class).from_pretrained
    return load(FOLDER / "base", ignore_mismatched_sizes=True, **settings)


def lora(**settings):
    import peft

    return peft.LoraConfig(target_modules=["value"], **settings)


def trained_and_saved(model, **save):
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(FOLDER, **save)
    return model.eval()


def tuned(model, **settings):
    import peft

    return trained_and_saved(peft.get_peft_model(model, lora(**settings)))


def assert_same_answers(model):
    feeds = {"input_ids": IDS, "attention_mask": 0 * IDS + 1, "token_type_ids": 0 * IDS}
    name, expected = next(iter(model(input_ids=torch.from_numpy(IDS)).items()))
    assert_close(opened().run(feeds)[name], expected.detach())


@pytest.mark.parametrize(
    ("base_class", "settings"),
    [
        ("BertModel", {"modules_to_save": ["classifier"]}),
        ("BertForSequenceClassification", {"modules_to_save": ["classifier"]}),
        ("BertForPreTraining", {"task_type": "SEQ_CLS", "bias": "all"}),
    ],
)
def test_the_head_is_the_one_that_was_trained(job_folder, base_class, settings):
    assert_same_answers(tuned(loaded(base_class, num_labels=5), **settings))


@pytest.mark.parametrize(("labels", "keeps_sigmoid"), [(1, True), (3, False)])
def test_a_rerankers_sigmoid_goes_with_its_head(job_folder, labels, keeps_sigmoid):
    from sentence_transformers import CrossEncoder
    from transformers import AutoModelForSequenceClassification

    bert(Path("reranker"), labels={0: "score"})
    CrossEncoder("reranker").save(str(FOLDER / "base"), create_model_card=False)
    settings = {"num_labels": labels, "ignore_mismatched_sizes": True}
    model = AutoModelForSequenceClassification.from_pretrained(FOLDER / "base", **settings)
    tuned(model, task_type="SEQ_CLS")
    opened()
    assert bool(modules.activation(model_config())) == keeps_sigmoid


def test_an_encoder_is_tuned_without_the_head_of_its_base(job_folder):
    encoder = loaded("BertForPreTraining", "AutoModel")
    assert_same_answers(tuned(encoder, task_type="FEATURE_EXTRACTION"))


def test_an_adapter_without_a_head_keeps_that_of_its_base(job_folder):
    model = loaded("BertForSequenceClassification")
    model.add_adapter(lora(task_type="SEQ_CLS"))
    assert_same_answers(trained_and_saved(model))


def test_the_labels_are_those_of_its_own_configuration(job_folder):
    own = {"id2label": {"0": "a", "1": "b", "2": "c"}, "problem_type": "multi_label_classification"}
    model = tuned(loaded("BertForSequenceClassification", **own), task_type="SEQ_CLS")
    model.config.save_pretrained(FOLDER)
    assert_same_answers(model)
    assert own.items() <= model_config().items()
    with pytest.raises(StageError, match="its base model"):
        opened(base=None)


def test_its_own_configuration_may_pad_with_an_added_token(job_folder):
    model = loaded("BertForSequenceClassification")
    model.config.pad_token_id = added = model.config.vocab_size
    model.resize_token_embeddings(added + 1)
    model = tuned(model, task_type="SEQ_CLS")
    model.config.save_pretrained(FOLDER)
    assert_same_answers(model)
    assert model_config()["pad_token_id"] == added
    assert not opened().hints.obstacle


def test_it_generates_with_its_own_settings(job_folder):
    model = tuned(loaded("BertLMHeadModel", "AutoModelForCausalLM"), task_type="CAUSAL_LM")
    model.generation_config.repetition_penalty = 3.0
    model.generation_config.save_pretrained(FOLDER)
    assert opened().flat.model.generation_config.repetition_penalty == 3


def test_its_own_configuration_keeps_the_generation_settings_of_an_old_base(job_folder):
    model = tuned(loaded("BertLMHeadModel", "AutoModelForCausalLM"), task_type="CAUSAL_LM")
    model.config.save_pretrained(FOLDER)
    (FOLDER / "base/generation_config.json").unlink()
    old = model.config.to_dict() | {"no_repeat_ngram_size": 2}
    (FOLDER / "base/config.json").write_text(json.dumps(old))
    assert opened().flat.model.generation_config.no_repeat_ngram_size == 2


def test_a_partial_configuration_leaves_the_other_settings_to_the_base(job_folder):
    model = tuned(loaded("BertForSequenceClassification"), task_type="SEQ_CLS")
    (FOLDER / "config.json").write_text('{"model_type": "bert", "learning_rate": 0.1}')
    assert_same_answers(model)


def tokenizer_of_a_tuned_base():
    import transformers

    tuned(loaded("BertLMHeadModel", "AutoModelForCausalLM"), task_type="CAUSAL_LM")
    (FOLDER / "base/special_tokens_map.json").write_text('{"eos_token": "[SEP]"}')
    (FOLDER / "base/chat_template.jinja").write_text("of the base")
    return transformers.AutoTokenizer.from_pretrained(FOLDER / "base")


def tokenizer_for_generating():
    from onnxd.worker.export.generation.library import Library

    tokenizer = Library(opened().flat.model).load_tokenizer()
    return tokenizer.eos_token, tokenizer.chat_template


def test_it_takes_the_whole_tokenizer_of_its_base(job_folder):
    tokenizer_of_a_tuned_base()
    assert tokenizer_for_generating() == ("[SEP]", "of the base")


def test_its_own_tokenizer_takes_nothing_from_that_of_its_base(job_folder):
    tokenizer = tokenizer_of_a_tuned_base()
    tokenizer.eos_token, tokenizer.chat_template = "[PAD]", "its own"
    tokenizer.save_pretrained(FOLDER, save_jinja_files=False)
    assert tokenizer_for_generating() == ("[PAD]", "its own")


def test_added_tokens_need_their_tokenizer(job_folder):
    import transformers

    model = loaded("BertForSequenceClassification")
    tokenizer = transformers.AutoTokenizer.from_pretrained(FOLDER / "base")
    tokenizer.add_tokens(["<url>", "<user>"])
    model.resize_token_embeddings(len(tokenizer))
    tuned(model, task_type="SEQ_CLS")
    assert "Save the adapter's tokenizer" in opened().hints.obstacle
    tokenizer.save_pretrained(FOLDER)
    assert not opened().hints.obstacle


def test_weights_beside_an_adapter_are_refused_if_it_is_merged_into_them(job_folder):
    model = tuned(loaded("BertForSequenceClassification"), task_type="SEQ_CLS")
    shutil.copytree(FOLDER / "base", FOLDER, dirs_exist_ok=True)
    assert "LORA adapter was merged" in " ".join(opened(base=None).notes)
    model.merge_and_unload().save_pretrained(FOLDER)
    with pytest.raises(StageError, match="merged in already"):
        opened(base=None)


def test_it_takes_the_template_for_tools_from_its_base(job_folder):
    tokenizer = tokenizer_of_a_tuned_base()
    tokenizer.chat_template = templates = {"default": "for chats", "tool_use": "for tools"}
    tokenizer.save_pretrained(FOLDER / "base")
    assert tokenizer_for_generating()[1] == templates


def test_a_saved_configuration_of_its_run_replaces_that_of_its_base(job_folder):
    model = tuned(loaded("BertForSequenceClassification", hidden_act="relu"), task_type="SEQ_CLS")
    model.config.save_pretrained(FOLDER)
    model.save_pretrained(checkpoint := FOLDER / "checkpoint-9")
    of_base = FOLDER / "base/config.json"
    of_base.write_text(json.dumps(json.loads(of_base.read_text()) | {"older_spelling": 2}))
    config = opened(folder=checkpoint).flat.model.config
    assert config.hidden_act == "relu" and not hasattr(config, "older_spelling")


def test_a_speech_model_brings_its_own_alphabet(job_folder):
    import peft
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Wav2Vec2Config(conv_dim=[8] * 7, intermediate_size=16, **sizes)
    transformers.Wav2Vec2ForCTC(config).save_pretrained(FOLDER / "base")
    model = transformers.Wav2Vec2ForCTC.from_pretrained(
        FOLDER / "base", vocab_size=12, ignore_mismatched_sizes=True
    )
    settings = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["lm_head"])
    model = trained_and_saved(peft.get_peft_model(model, settings), save_embedding_layers=False)
    sound = torch.randn(1, 4000)
    found = opened().run({"input_values": sound.numpy()})
    assert_close(found["logits"], model(sound).logits.detach())


def test_a_base_with_an_adapter_of_its_own_is_refused(job_folder):
    tuned(loaded("BertForSequenceClassification"), task_type="SEQ_CLS")
    shutil.copy(FOLDER / "adapter_config.json", FOLDER / "base")
    with pytest.raises(StageError, match="has an adapter of its own"):
        opened()
