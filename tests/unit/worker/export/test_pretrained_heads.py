"""Hugging Face folders whose class does not tell all. They are opened, and not exported."""

import json
import types
from pathlib import Path

import numpy as np
import pytest

from onnxd.messages import SNAPSHOT, Drop, Preprocess, StageError
from onnxd.worker.samples.context import gather_assets
from sites import assert_close
from torch_models import WORDS, bert, torch

FOLDER = Path(SNAPSHOT, "net")
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def opened(task="auto"):
    from onnxd.worker.export.sources.pretrained import open_pretrained

    gather_assets([f"net/{file.name}" for file in FOLDER.glob("*.json")])
    drop = Drop("net", "net", "pretrained")
    request = types.SimpleNamespace(
        drop=drop,
        task=task,
        code="refuse",
        opset=None,
        shapes={},
        weights=None,
        preprocess=Preprocess(),
    )
    return open_pretrained(request, FOLDER)


def save_decoder(head, **settings):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=len(WORDS), intermediate_size=16, initializer_range=0.3, **SMALL, **settings
    )
    getattr(transformers, head)(config).save_pretrained(FOLDER)
    words = [*WORDS[:-2], "yes", "no"]
    transformers.BertTokenizer({word: i for i, word in enumerate(words)}).save_pretrained(FOLDER)


def test_a_pooler_without_weights_fails_only_if_an_output_reads_it(job_folder):
    import transformers
    from safetensors.torch import load_file, save_file

    vit = transformers.ViTConfig(image_size=16, intermediate_size=16, **SMALL)
    text = transformers.TrOCRConfig(vocab_size=20, decoder_ffn_dim=16, **SMALL)
    transformers.VisionEncoderDecoderModel(
        encoder=transformers.ViTModel(vit, add_pooling_layer=False),
        decoder=transformers.TrOCRForCausalLM(text),
    ).save_pretrained(FOLDER)
    source = opened()
    assert np.isfinite(source.run(source.hints.examples)["logits"]).all()

    bert(FOLDER)
    weights = load_file(FOLDER / "model.safetensors")
    kept = {name: tensor.clone() for name, tensor in weights.items() if "pooler" not in name}
    save_file(kept, FOLDER / "model.safetensors")
    with pytest.raises(StageError, match=r"missing: bert\.pooler"):
        opened()


def test_a_note_names_unused_weights_but_no_counter_of_batches(job_folder):
    from safetensors.torch import load_file, save_file

    bert(FOLDER)
    weights = {name: w.clone() for name, w in load_file(FOLDER / "model.safetensors").items()}
    weights |= {"norm.num_batches_tracked": torch.ones(1), "masked_spec_embed": torch.ones(1)}
    save_file(weights, FOLDER / "model.safetensors")
    assert "left out: masked_spec_embed." in " ".join(opened().notes)


def test_a_setfit_head_costs_the_method_and_another_head_gets_a_note(job_folder):
    bert(FOLDER, "BertModel")
    (FOLDER / "sparse_linear.pt").touch()
    source = opened()
    assert "left out: sparse_linear.pt" in " ".join(source.notes) and not source.hints.obstacle
    (FOLDER / "model_head.pkl").touch()
    assert "SetFit" in opened().hints.obstacle


def test_a_language_model_that_embeds_loses_its_head(job_folder):
    bert(FOLDER, "BertForMaskedLM")
    assert opened("embed").flat.outputs == ["last_hidden_state"]


def test_a_classifier_without_a_padding_id_takes_one_text(job_folder):
    save_decoder("LlamaForSequenceClassification", pad_token_id=None)
    source = opened()
    assert len(source.hints.examples["input_ids"]) == 1 and 0 not in source.axes["input_ids"]


def test_a_language_model_ranks_as_a_cross_encoder_does(job_folder):
    from sentence_transformers import CrossEncoder

    save_decoder("LlamaForCausalLM", tie_word_embeddings=True)
    library, pairs = CrossEncoder(str(FOLDER)), [("good", "bad film plot"), ("film", "good")]
    feeds = library.tokenizer(pairs, padding=True, padding_side="right", return_tensors="np")
    wanted = [library.predict(pair, activation_fn=torch.nn.Identity()) for pair in pairs]
    assert_close(opened("rank").run(feeds)["logits"][:, 0], wanted)


def test_each_part_gets_its_own_attention_back():
    import transformers

    from onnxd.worker.export.torch.attention import attending_with

    backbone = transformers.ResNetConfig(hidden_sizes=[8], depths=[1], out_indices=[1])
    config = transformers.DetrConfig(
        backbone_config=backbone, d_model=16, encoder_layers=1, decoder_layers=1
    )
    model = transformers.DetrModel(config)
    with attending_with(model, "eager"):
        assert model.config._attn_implementation == "eager"
    assert model.config._attn_implementation == "sdpa"
    assert model.config.backbone_config._attn_implementation == "eager"


def test_a_sub_config_without_attention_does_not_stop_the_switch():
    import transformers

    from onnxd.worker.export.torch.attention import attending_with

    model = transformers.MptModel(transformers.MptConfig(d_model=16, n_heads=2, n_layers=1))
    with attending_with(model, "eager"):
        assert model.config._attn_implementation == "eager"


def test_a_timm_model_that_transformers_saved(job_folder):
    import timm
    import transformers

    settings = timm.get_pretrained_cfg("test_resnet").to_dict()
    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=3)
    config.pretrained_cfg = settings
    model = transformers.TimmWrapperForImageClassification(config).eval()
    model.save_pretrained(FOLDER)
    pixels = torch.randn(2, 3, 160, 160)
    (found,) = opened().run({"x": pixels.numpy()}).values()
    assert_close(found, model(pixels).logits.detach())


def test_block_sparse_attention_is_refused_until_it_is_made_full(job_folder):
    import transformers

    def save(attention):
        config = transformers.BigBirdConfig(
            vocab_size=len(WORDS), intermediate_size=16, attention_type=attention, **SMALL
        )
        transformers.BigBirdForSequenceClassification(config).save_pretrained(FOLDER)

    save("block_sparse")
    with pytest.raises(StageError, match="block-sparse attention"):
        opened()
    save("original_full")
    assert opened().hints.classifier


def test_a_pipeline_of_the_folders_own_is_not_replaced_by_the_stock_one(job_folder):
    config = bert(FOLDER).config
    config.custom_pipelines = {"text-classification": {"impl": "own.Pipeline"}}
    config.save_pretrained(FOLDER)
    assert "a pipeline of its own, text-classification" in opened().hints.obstacle


def test_a_generate_of_the_folders_own_is_not_replaced_by_the_stock_one(job_folder):
    save_decoder("LlamaForCausalLM")
    (FOLDER / "custom_generate").mkdir()
    (FOLDER / "custom_generate/generate.py").touch()
    assert "a generate() of its own" in opened().hints.obstacle


def test_a_folder_of_its_own_model_type_needs_the_code_of_its_class(job_folder):
    config = bert(FOLDER).config.to_dict()
    own = {"model_type": "mine", "auto_map": {"AutoModelForSequenceClassification": "a/b--own.Net"}}
    (FOLDER / "config.json").write_text(json.dumps(config | own))
    with pytest.raises(StageError, match=r"a/b--own\.Net, whose code is not in the folder"):
        opened()


def test_an_own_class_that_keeps_its_first_input_is_refused(job_folder, monkeypatch):
    import transformers

    class Centred(transformers.BertModel):
        __module__, mean = "transformers_modules.own", None

        def forward(self, input_ids):
            states = super().forward(input_ids).last_hidden_state
            self.mean = states.mean((0, 1)) if self.mean is None else self.mean
            return states - self.mean

    bert(FOLDER, "BertModel")
    model = Centred(transformers.BertConfig.from_pretrained(FOLDER)).eval()
    monkeypatch.setattr("onnxd.worker.export.sources.pretrained._load", lambda *_: model)
    with pytest.raises(StageError, match="first call changes it"):
        opened()
