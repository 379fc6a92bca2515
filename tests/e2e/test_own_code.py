"""Hugging Face folders whose `auto_map` names their own code, against their libraries."""

import itertools
import json
import re

import numpy as np
import pytest

from sites import assert_close, run_python
from torch_models import WORDS, bert

TEXTS = ["not very good", "bad film", "good plot , very very bad film"]
CODE = """
import transformers
from tokenizers.normalizers import Replace

class Encoder(transformers.BertModel):
    def forward(self, input_ids=None, attention_mask=None, token_type_ids=None, **more):
        outputs = super().forward(input_ids, attention_mask, token_type_ids, **more)
        outputs.last_hidden_state = outputs.last_hidden_state.flip(-1)
        return outputs

class OwnForSequenceClassification(transformers.BertForSequenceClassification):
    def forward(self, input_ids=None, attention_mask=None, token_type_ids=None, **more):
        outputs = super().forward(input_ids, attention_mask, token_type_ids, **more)
        outputs.logits = -outputs.logits
        return outputs

class Negating(transformers.BertTokenizer):
    vocab_files_names = transformers.BertTokenizer.vocab_files_names | {"words": "negated.txt"}

    def __init__(self, *arguments, words=None, **keywords):
        super().__init__(*arguments, **keywords)
        if words:
            self.backend_tokenizer.normalizer = Replace(open(words).read(), "not bad")

class Censoring(transformers.BertTokenizer):
    def _encode_plus(self, text, *arguments, **keywords):
        text = text.replace("awful", "bad") if isinstance(text, str) else text
        return super()._encode_plus(text, *arguments, **keywords)

class Mirroring(transformers.ViTImageProcessor):
    def preprocess(self, images, **keywords):
        result = super().preprocess(images, **keywords)
        result["pixel_values"] = result["pixel_values"].flip(-1)
        return result
"""


def with_code(folder, file, auto_map):
    (folder / "own.py").write_text(CODE)
    (folder / "negated.txt").write_text("good")
    config = json.loads((folder / file).read_text())
    (folder / file).write_text(json.dumps(config | {"auto_map": auto_map}))


def write_text_models(inbox, with_own_tokenizer):
    for name in ("classifier", *with_own_tokenizer):
        bert(inbox / name)
    own_model = {"AutoModelForSequenceClassification": "own.OwnForSequenceClassification"}
    with_code(inbox / "classifier", "config.json", own_model)
    for name in with_own_tokenizer:
        own_tokenizer = {"AutoTokenizer": [None, f"own.{name.title()}"]}
        with_code(inbox / name, "tokenizer_config.json", own_tokenizer)


@pytest.fixture(scope="module")
def done(shared_site):
    import peft
    import transformers

    inbox = shared_site.inbox
    write_text_models(inbox, ["negating", "censoring"])
    lora = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    peft.get_peft_model(bert(shared_site.root / "stock"), lora).save_pretrained(inbox / "tuned")
    shared_site.put("tuned/onnxd.toml", 'base = "classifier"')
    bert(inbox / "embedder", "BertForMaskedLM")
    with_code(inbox / "embedder", "config.json", {"AutoModel": "own.Encoder"})
    shared_site.put("embedder/onnxd.toml", 'task = "embed"')
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vit = transformers.ViTConfig(image_size=32, patch_size=8, num_hidden_layers=1, **sizes)
    transformers.ViTForImageClassification(vit).save_pretrained(inbox / "mirroring")
    transformers.ViTImageProcessor(size=32).save_pretrained(inbox / "mirroring")
    own_processor = {"AutoImageProcessor": "own.Mirroring"}
    with_code(inbox / "mirroring", "preprocessor_config.json", own_processor)
    shared_site.run_once()
    return shared_site


@pytest.fixture(scope="module")
def expected(done):
    """From another process, since transformers registers the classes that it loads."""
    code = f"""
    import json, os
    os.environ["HF_MODULES_CACHE"] = {str(done.root / "modules")!r}
    os.chdir({str(done.inbox)!r})
    import peft
    from sentence_transformers import SentenceTransformer
    from transformers import pipeline
    answers = {{
        name: pipeline("text-classification", name, trust_remote_code=True)({TEXTS})
        for name in ("negating", "classifier")
    }}
    tuned = pipeline("text-classification", "classifier", trust_remote_code=True)
    tuned.model = peft.PeftModel.from_pretrained(tuned.model, "tuned").eval()
    answers["tuned"] = tuned({TEXTS})
    embedder = SentenceTransformer("embedder", trust_remote_code=True)
    print(json.dumps(answers | {{"embedder": embedder.encode({TEXTS}).tolist()}}))"""
    return json.loads(run_python(code)[-1])


@pytest.mark.parametrize("name", ["classifier", "negating", "tuned"])
def test_an_own_class_replaces_the_stock_one(done, expected, name):
    best = [classes[0] for classes in done.load(name).predict(TEXTS)]
    assert best == [row | {"score": pytest.approx(row["score"], 1e-4)} for row in expected[name]]
    assert not list(done.version(name).rglob("own.py"))


def test_compare_reads_texts_as_the_own_tokenizer_does(done):
    from transformers import pipeline

    stock = pipeline("text-classification", str(done.root / "stock"))
    texts = [" ".join(words) for words in itertools.product(WORDS[5:], repeat=3)]
    labels = [row["label"] for row in stock([text.replace("good", "not bad") for text in texts])]
    assert labels != [row["label"] for row in stock(texts)]
    rows = "".join(f"{text},{label}\n" for text, label in zip(texts, labels, strict=True))
    (done.root / "rows.csv").write_text(f"text,label\n{rows}")
    table = done.command("compare", "negating", "--data", "rows.csv").stdout
    assert re.search(r"portable +100\.0%", table), table


def test_an_embedder_has_its_own_encoder(done, expected):
    assert_close(done.load("embedder").embed(TEXTS), np.array(expected["embedder"]))


@pytest.mark.parametrize(
    ("name", "reason"),
    [("censoring", "Censoring has its own _encode_plus()"), ("mirroring", "own preprocess()")],
)
def test_no_method_leaves_out_a_step_that_only_the_drops_code_takes(done, name, reason):
    assert done.manifest(name)["task"]["serving"] == {}
    assert reason in done.notes(name)


def test_refused_code_is_not_replaced_by_the_stock_class(site):
    site.configure(code="refuse")
    write_text_models(site.inbox, ["negating"])
    site.run_once()
    assert 'security.code is "refuse"' in site.failure("classifier")
    assert "no predict(): auto_map names own.Negating" in site.notes("negating")
