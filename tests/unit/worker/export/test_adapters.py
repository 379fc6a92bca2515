"""Adapters as PEFT and transformers save them, against the model that was trained."""

import types
from pathlib import Path

import numpy as np
import pytest

from onnxd.messages import SNAPSHOT, Drop, StageError
from onnxd.worker.samples.context import gather_assets, model_config
from sites import assert_close
from torch_models import bert, torch

FOLDER = Path(SNAPSHOT, "tuned")
IDS = np.array([[2, 5, 7, 9, 3]])


def opened(base="tuned/base"):
    from onnxd.worker.export.sources.pretrained import open_pretrained

    gather_assets([f"tuned/{file.name}" for file in FOLDER.glob("*config.json")])
    drop = Drop("tuned", "tuned", "pretrained", base=base)
    request = types.SimpleNamespace(
        drop=drop, task="auto", code="refuse", opset=None, shapes={}, base=None
    )
    return open_pretrained(request, FOLDER)


def loaded(base_class, auto_class="AutoModelForSequenceClassification", **settings):
    import transformers

    bert(FOLDER / "base", base_class)
    load = getattr(transformers, auto_class).from_pretrained
    return load(FOLDER / "base", ignore_mismatched_sizes=True, **settings)


def lora(**settings):
    import peft

    return peft.LoraConfig(target_modules=["value"], **settings)


def trained_and_saved(model):
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(FOLDER)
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


def test_it_generates_with_its_own_settings(job_folder):
    model = tuned(loaded("BertLMHeadModel", "AutoModelForCausalLM"), task_type="CAUSAL_LM")
    model.generation_config.repetition_penalty = 3.0
    model.generation_config.save_pretrained(FOLDER)
    assert opened().flat.model.generation_config.repetition_penalty == 3


def test_a_partial_configuration_leaves_the_other_settings_to_the_base(job_folder):
    model = tuned(loaded("BertForSequenceClassification"), task_type="SEQ_CLS")
    (FOLDER / "config.json").write_text('{"model_type": "bert", "learning_rate": 0.1}')
    assert_same_answers(model)
