"""Text methods against their libraries. The graphs are written by hand, so no exporter runs."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from jobs import Job
from models import parse
from onnxd.messages import VERSION, public
from onnxd.runtime import files, text, tokens
from onnxd.runtime.loading import task_classes
from onnxd.worker import sessions
from onnxd.worker.samples.batches import read_batches
from onnxd.worker.tasks import pooling
from sites import assert_close, normal
from torch_models import WORDS, torch

LIMIT, WIDTH = 24, 8
TEXTS = ["good film", "not very good plot bad film", "GOOD Film", "very bad " * 20 + "plot"]
TEMPLATE = "{% for turn in messages %}[CLS] {{ turn.content | trim }} not {% endfor %}[SEP]"
# A token's vector depends on the token and on those before it, and padding changes none.
_TOKENS = """rows = Gather(table, input_ids)  mask = Cast<to = 1>(attention_mask)
    kept = Einsum<equation = "nsw,ns->nsw">(rows, mask)  sums = CumSum(kept, one)
    vectors = Sin(sums)"""
_OUTPUTS = {
    "hidden": (f"float[n, s, {WIDTH}] last_hidden_state", "last_hidden_state = Identity(vectors)"),
    "tags": ("float[n, s, 3] logits", "logits = MatMul(vectors, head)"),
    # As XLNet does, it reads the last position, whether that holds a token or padding.
    "last": (
        "float[n, 3] logits",
        """shown = Einsum<equation = "nsw,ns->nsw">(vectors, mask)
        row = Gather<axis = 1>(shown, last)  logits = MatMul(row, head)""",
    ),
}


def graph(kind):
    output, nodes = _OUTPUTS[kind]
    return parse(
        f"""(int64[n, s] input_ids, int64[n, s] attention_mask) => ({output})
        <int64 one = {{1}}, int64 last = {{-1}}> {{ {_TOKENS}  {nodes} }}""",
        table=normal(len(WORDS), WIDTH),
        head=normal(WIDTH, 3),
    )


def save_tokenizer(folder, **settings):
    import transformers

    vocabulary = {word: index for index, word in enumerate(WORDS)}
    settings = {"do_lower_case": False, "model_max_length": LIMIT} | settings
    transformers.BertTokenizer(vocabulary, **settings).save_pretrained(folder)


def write_json(path, content):
    path.write_text(json.dumps(content))


def classifier(folder):
    save_tokenizer(folder, padding_side="left", truncation_side="left")
    config = {"model_type": "xlnet", "architectures": ["XLNetForSequenceClassification"]}
    config |= {"summary_type": "last", "pad_token_id": 0, "id2label": dict(enumerate("abc"))}
    write_json(folder / "config.json", config)
    return graph("last")


def tagger(folder):
    save_tokenizer(folder)
    config = {"model_type": "bert", "architectures": ["BertForTokenClassification"]}
    write_json(folder / "config.json", config | {"id2label": {0: "O", 1: "B-PER", 2: "S-ORG"}})
    return graph("tags")


def question_answerer(folder):
    """It points at "plot" within its first 384 tokens, and a little less surely at [CLS]."""
    save_tokenizer(folder, model_max_length=512)
    config = {"model_type": "bert", "architectures": ["BertForQuestionAnswering"]}
    write_json(folder / "config.json", config)
    return parse(
        """(int64[n, s] input_ids, int64[n, s] attention_mask)
        => (float[n, s] start_logits, float[n, s] end_logits) <int64 one = {1}, int64 far = {384}> {
        places = CumSum(attention_mask, one)  is_near = LessOrEqual(places, far)
        near = Cast<to = 1>(is_near)  scores = Gather(table, input_ids)
        start_logits = Mul(scores, near)  end_logits = Identity(start_logits) }""",
        table=np.array([{"plot": 20, "[CLS]": 10}.get(word, 0) for word in WORDS], "f"),
    )


def sentence_model(folder, model_type, last_modules, **tokenizer):
    from sentence_transformers.sentence_transformer.modules import Pooling

    save_tokenizer(folder, truncation_side="left", **tokenizer)
    write_json(folder / "config.json", {"model_type": "bert", "architectures": ["BertModel"]})
    write_json(folder / "sentence_bert_config.json", {"do_lower_case": True})
    settings = {"model_type": model_type, "prompts": {"query": "plot ", "passage": "film "}}
    write_json(
        folder / "config_sentence_transformers.json", settings | {"default_prompt_name": "passage"}
    )
    entries = [{"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, module in enumerate([Pooling(WIDTH, "mean"), *last_modules], 1):
        kind = type(module)
        (folder / (path := f"{index}_{kind.__name__}")).mkdir()
        module.save(str(folder / path))
        entries.append({"name": path, "path": path, "type": f"{kind.__module__}.{kind.__name__}"})
    write_json(folder / "modules.json", entries)
    return graph("hidden")


def embedder(folder, **tokenizer):
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm

    dense = Dense(WIDTH, 6, activation_function=torch.nn.GELU(), use_residual=True)
    return sentence_model(folder, "SentenceTransformer", [dense, LayerNorm(6)], **tokenizer)


def chat_embedder(folder, template=TEMPLATE, form="flat"):
    model = embedder(folder, chat_template=template)
    reads = {"method": "forward", "method_output_name": "last_hidden_state"}
    settings = {"modality_config": {"text": reads, "message": reads | {"format": form}}}
    write_json(
        folder / "sentence_bert_config.json", settings | {"module_output_name": "token_embeddings"}
    )
    return model


def reranker(folder):
    from sentence_transformers.sentence_transformer.modules import Dense

    score = Dense(WIDTH, 1, activation_function=None, module_output_name="scores")
    return sentence_model(folder, "CrossEncoder", [score])


class Exported:
    def __init__(self, root, write, samples=()):
        (folder := root / "drop").mkdir()
        if samples:
            (folder / "samples.txt").write_text("\n".join(samples))
        self.job = Job(root, write(folder), folder=folder, effort="quick")
        exported = self.job.prepared.exported
        self.task, self.notes = exported.task, " ".join(exported.notes)

    def method(self):
        model_class, settings_class = task_classes(self.task.name)
        version, session = self.job.folder / VERSION, sessions.plain_session()
        settings = settings_class.from_dict(self.task.serving)
        return model_class(version / "portable/model.onnx", vars(session), settings=settings)


@pytest.mark.parametrize(
    ("write", "call"),
    [
        (classifier, "text-classification"),
        (tagger, "token-classification"),
        (question_answerer, "question answering"),
        (embedder, "SentenceTransformer.encode"),
        (chat_embedder, "SentenceTransformer.encode"),
        (reranker, "CrossEncoder.predict"),
    ],
)
def test_a_method_that_follows_its_library_is_kept(tmp_path, write, call):
    exported = Exported(tmp_path, write)
    assert call in (exported.task.compared_with or ""), exported.notes
    assert exported.task.serving["max_batch"] is None
    assert ("template" in exported.task.serving) == (write is chat_embedder)


@pytest.mark.parametrize(
    ("form", "content"), [("flat", "turn.content"), ("structured", "turn.content[0].text")]
)
def test_a_template_is_rendered_for_each_text_and_prompt(tmp_path, form, content):
    from sentence_transformers import SentenceTransformer

    # It puts the prompt last, and what it writes depends on the text and on the role.
    template = (
        "{% for turn in messages | reverse %}{% if turn.role == 'query' %}very {% endif %}"
        f"{{{{ {content}.replace('\\n\\n', ' bad ') }}}} {{% endfor %}}{{{{ sep_token }}}}"
    )

    def write(folder):
        import transformers

        model = chat_embedder(folder, template, form)
        save_tokenizer(folder, chat_template=template)
        shutil.copytree(folder, tmp_path / "library")
        sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=len(WORDS), **sizes)
        transformers.BertModel(config).save_pretrained(tmp_path / "library")
        return model

    method = Exported(tmp_path, write).method()
    library = SentenceTransformer(str(tmp_path / "library"))
    for item in ("good\n\nfilm", ("good", "bad film"), TEXTS[-1]):
        for prompt in ("", "not good plot"):
            (batch,) = method._batches([item], prompt)
            wanted = library.preprocess([item], prompt=prompt)["input_ids"]
            assert batch.arrays["input_ids"].tolist() == wanted.tolist()


def forget_the_prompt(patch):
    with_prompt = text.with_prompt
    patch.setattr(text, "with_prompt", lambda steps, texts, _: with_prompt(steps, texts, ""))


def cut_on_the_right(patch):
    get = files.TokenizerFile.get
    patch.setattr(files.TokenizerFile, "get", lambda file, length, *_: get(file, length))


def keep_upper_case(patch):
    get = files.TokenizerFile.get

    def without_normalizer(*arguments):
        tokenizer = get(*arguments)
        tokenizer.normalizer = None
        return tokenizer

    patch.setattr(files.TokenizerFile, "get", without_normalizer)


def forget_the_template(patch):
    patch.setattr(text, "with_prompt", lambda steps, texts, prompt: texts)


def pool_the_first_token(patch):
    read = pooling.read_modules
    patch.setattr(pooling, "read_modules", lambda: (["cls"], read()[1]))


def join_adjacent_entities(patch):
    entities = tokens.entities
    patch.setattr(tokens, "entities", lambda tags: entities([t.replace("B-", "I-") for t in tags]))


@pytest.mark.parametrize(
    ("write", "sabotage", "said"),
    [
        (embedder, forget_the_prompt, "no embed(): on a plain text, it makes"),
        (reranker, forget_the_prompt, "no rank(): on a plain text, it makes"),
        (classifier, cut_on_the_right, "no predict(): on a text past the truncation limit"),
        (embedder, cut_on_the_right, "no embed(): on a text past the truncation limit"),
        (reranker, cut_on_the_right, "it makes other tokens"),
        (embedder, keep_upper_case, "no embed(): on a text in upper case"),
        (chat_embedder, forget_the_template, "no embed(): on a plain text"),
        (embedder, pool_the_first_token, "the vectors are off by"),
        (tagger, join_adjacent_entities, "spans, not"),
    ],
)
def test_a_sabotaged_method_is_withheld(tmp_path, monkeypatch, write, sabotage, said):
    sabotage(monkeypatch)
    exported = Exported(tmp_path, write)
    assert said in exported.notes
    assert not exported.task.serving and exported.task.compared_with is None
    assert (exported.job.folder / VERSION / "portable/model.onnx").exists()


def test_padding_on_the_wrong_side_is_caught_and_then_avoided(tmp_path, monkeypatch):
    padded = text.padded
    monkeypatch.setattr(
        text,
        "padded",
        lambda rows, size, steps: padded(rows, size, replace(steps, pads_left=False)),
    )
    exported = Exported(tmp_path, classifier)
    assert "one item at a time" in exported.notes and "in a list, the scores" in exported.notes
    model = exported.method()
    assert model.predict(TEXTS) == [model.predict(item) for item in TEXTS]


def test_padding_is_avoided_for_a_model_whose_scores_hide_that_it_sees_it(tmp_path):
    """It is sure of every text, except one that is mostly a word which no probe holds."""

    def sees_padding(folder):
        save_tokenizer(folder)
        config = {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
        write_json(folder / "config.json", config | {"id2label": {0: "fine", 1: "flag"}})
        table = np.tile(np.float32([30, 0]), (len(WORDS), 1))
        table[WORDS.index("[PAD]")], table[WORDS.index("plot")] = (60, 0), (-12, 0)
        return parse(
            """(int64[n, s] input_ids, int64[n, s] attention_mask) => (float[n, 2] logits)
            <int64[1] one = {1}> {
            rows = Gather(table, input_ids)  logits = ReduceMean<keepdims = 0>(rows, one) }""",
            table=table,
        )

    exported = Exported(tmp_path, sees_padding)
    assert "one item at a time" in exported.notes and "for a padded text" in exported.notes
    answers = exported.method().predict(["plot " * 8, "good " * 20])
    assert [answer[0]["label"] for answer in answers] == ["flag", "fine"]


def test_a_withheld_method_leaves_no_note_on_how_it_reads(tmp_path, monkeypatch):
    def unlimited(folder):
        model = classifier(folder)
        save_tokenizer(folder, model_max_length=int(1e30))
        return model

    (kept := tmp_path / "kept").mkdir()
    assert "reads at most" in Exported(kept, unlimited).notes
    monkeypatch.setattr(text, "with_prompt", lambda steps, texts, _: ("plot",))
    notes = Exported(tmp_path, unlimited).notes
    assert "no predict()" in notes and "reads at most" not in notes


def test_entities_are_not_sought_in_only_the_first_of_two_words(tmp_path):
    with pytest.raises(ValueError, match="one text"):
        Exported(tmp_path, tagger).method().predict([["good", "film"]])


def cross_encoder_of_three_classes(source, **settings):
    import transformers
    from sentence_transformers import CrossEncoder

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(WORDS), num_labels=3, **sizes)
    transformers.BertForSequenceClassification(config).save_pretrained(source)
    save_tokenizer(source)
    return CrossEncoder(str(source), **settings)


def test_a_cross_encoder_that_classifies_keeps_an_empty_second_text(tmp_path):
    library, pair = cross_encoder_of_three_classes(tmp_path / "source"), ("good film", "")

    def saved(folder):
        library.save(str(folder), create_model_card=False)
        return graph("last")

    exported = Exported(tmp_path, saved)
    (batch,) = exported.method()._batches([pair])
    assert exported.task.name == "classify"
    assert batch.arrays["input_ids"].tolist() == library.preprocess([pair])["input_ids"].tolist()


@pytest.mark.parametrize(
    ("problem_type", "task"), [(None, "tag"), ("single_label_classification", "classify")]
)
def test_a_cross_encoders_sigmoid_yields_to_a_problem_type_but_not_to_labels(
    tmp_path, problem_type, task
):
    library = cross_encoder_of_three_classes(tmp_path / "source", activation_fn=torch.nn.Sigmoid())
    library.config.problem_type = problem_type

    def saved(folder):
        library.save(str(folder), create_model_card=False)
        rows = (f"{text},{index % 3}\n" for index, text in enumerate(TEXTS))
        (folder / "samples.csv").write_text("".join(("text,label\n", *rows)))
        return graph("last")

    exported = Exported(tmp_path, saved)
    assert exported.task.name == task and "ignored" not in exported.notes


def test_a_difference_on_a_sample_alone_is_caught_and_the_sample_stays_private(
    tmp_path, monkeypatch
):
    as_texts = text.as_texts

    def refuse_names(item):
        if "Alice" in item:
            raise ValueError(item)
        return as_texts(item)

    monkeypatch.setattr(text, "as_texts", refuse_names)
    samples = [f"{'good ' * count}film" for count in range(20)]
    exported = Exported(tmp_path, classifier, [*samples, "Alice bad plot"])
    assert "no predict(): it fails on one of its samples" in exported.notes
    assert "Alice" in exported.notes and "Alice" not in public(exported.notes)


@pytest.mark.parametrize("write", [classifier, embedder, chat_embedder])
def test_the_gate_judges_samples_as_the_method_prepares_them(tmp_path, monkeypatch, write):
    exported = Exported(tmp_path, write, TEXTS)
    model, prepared = exported.method(), set()
    for batch in model._batches(TEXTS):
        ids, mask = batch.arrays["input_ids"], batch.arrays["attention_mask"]
        prepared |= {tuple(row[kept > 0]) for row, kept in zip(ids, mask, strict=True)}
    monkeypatch.chdir(exported.job.folder)
    judged = set()
    for batch in [*read_batches("judge"), *read_batches("tune")]:
        ids, mask = batch.feeds["input_ids"], batch.feeds["attention_mask"]
        assert mask[:, -1 if write is classifier else 0].all()
        judged |= {tuple(row[kept > 0]) for row, kept in zip(ids, mask, strict=True)}
    assert judged == prepared


def test_a_huge_text_or_list_is_tokenized_in_small_parts(tmp_path, monkeypatch):
    model, sizes = Exported(tmp_path, embedder).method(), []
    huge = " ".join(np.random.default_rng(0).choice(WORDS[5:], 50_000))
    wanted = model.embed([huge[-600:], *TEXTS])
    padded_batches = text.TextReader._padded_batches

    def count_tokens(reader, encodings, *others):
        pieces = (piece for first in encodings.values() for piece in (first, *first.overflowing))
        sizes.append(sum(map(len, pieces)))
        return padded_batches(reader, encodings, *others)

    monkeypatch.setattr(text.TextReader, "_padded_batches", count_tokens)
    monkeypatch.setattr(text, "_MAX_TEXTS_AT_ONCE", 2)
    assert_close(model.embed([huge, *TEXTS]), wanted)
    assert len(sizes) == 3 and max(sizes) < 1000


def test_rank_takes_a_lone_passage_and_names_a_wrong_type(tmp_path):
    model = Exported(tmp_path, reranker).method()
    assert model.rank("good", "bad film") == model.rank("good", ["bad film"])
    with pytest.raises(TypeError, match="A text must be a str, not NoneType"):
        model.rank("good", ["bad film", None])


def test_a_colbert_gets_no_pooled_vector(tmp_path):
    exported = Exported(tmp_path, lambda folder: sentence_model(folder, "ColBERT", []))
    assert "no embed(): it is a ColBERT" in exported.notes and not exported.task.serving


@pytest.mark.parametrize(
    ("context", "span", "answer"),
    [
        ("to Copenhagen, by ship", (2, 8), "Copenhagen"),
        ("首都は東京です", (3, 5), "東京"),
        ("เมืองหลวงคือกรุงเทพ", (12, 16), "กรุง"),
    ],
)
def test_an_answer_is_widened_only_where_spaces_part_words(context, span, answer):
    assert context[slice(*tokens.whole_words(context, *span))] == answer


def test_a_question_is_answered_from_windows_of_the_trained_length(tmp_path):
    model = Exported(tmp_path, question_answerer).method()
    (found,) = model.predict(("good", "bad " * 450 + "plot film"))
    assert (found["text"], found["start"]) == ("plot", 1800) and found["score"] > 0.99
    ((guess,),) = model.predict([("good", "very bad film")])
    assert guess["score"] < 1e-6
    with pytest.raises(ValueError, match="question leaves too few"):
        model.predict([("good " * 300, "bad " * 300)])


def lone_tokenizer(**padding):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["[UNK]", "[PAD]", *WORDS[2:]]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(6)
    if padding:
        tokenizer.enable_padding(pad_id=1, pad_token="[PAD]", length=6, **padding)
    return tokenizer


def summing(tokenizer, length):
    """A classifier that sees each token's place, and any padding."""

    def write(folder):
        tokenizer.save(str(folder / "tokenizer.json"))
        return parse(
            f"""(int64[n, {length}] ids) => (float[n, 3] y)
            <int64 one = {{1}}, int64[1] steps = {{1}}> {{
            rows = Gather(table, ids)  sums = CumSum(rows, one)
            z = ReduceMean<keepdims = 0>(sums, steps)  y = Softmax(z) }}""",
            table=normal(len(WORDS), 3),
        )

    return write


@pytest.mark.parametrize(("length", "padding"), [("s", {}), (6, {}), (6, {"direction": "left"})])
def test_a_lone_tokenizer_file_is_followed_as_tokenizers_follows_it(tmp_path, length, padding):
    tokenizer = lone_tokenizer(**padding)
    model = Exported(tmp_path, summing(tokenizer, length)).method()
    for sentence in ("good film", "very bad plot " * 5):
        ids = tokenizer.encode(sentence).ids
        ids += [1] * (6 - len(ids)) if length == 6 else []
        best = model.run({"ids": np.array([ids])})["y"].max()
        assert model.predict(sentence)[0]["score"] == pytest.approx(best, 1e-5)


def test_fixed_padding_that_the_graph_does_not_fix_costs_the_method(tmp_path):
    exported = Exported(tmp_path, summing(lone_tokenizer(direction="right"), "s"))
    assert not exported.task.serving and "pads to a fixed length" in exported.notes
