"""Each route of a real server gives the answers of the version's own method."""

import base64
import io
import json
import socket
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import openai
import pytest
import soundfile
from PIL import Image
from sklearn.ensemble import RandomForestClassifier

from generators import LLAMA, WHISPER, WHISPER_SETTINGS, tone, write
from models import parse
from servers import serving
from sites import assert_close, run_python, wait_for
from tables import customers, prepared
from torch_models import bert

TEXTS = ["good film", "not very good plot , bad film", "very " * 80, "plot"]
CHAT = [{"role": "user", "content": "the cat sat"}]
FRAME, SCORE = customers(100)
ROWS = json.loads(FRAME[:12].to_json(orient="records"))
SECRET = "s3cr3t"
# The openai package warns of its own completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")


@pytest.fixture(scope="module")
def site(shared_site):
    import transformers

    site, inbox = shared_site, shared_site.inbox
    bert(inbox / "embedder", "BertModel")
    bert(inbox / "reranker", labels={0: "LABEL_0"})
    site.put("reranker/onnxd.toml", 'task = "rank"')
    # It never picks its end token, and so goes on for as long as it may.
    write(
        inbox / "llama",
        "LlamaForCausalLM",
        LLAMA | {"max_position_embeddings": 4000},
        suppress_tokens=[0],
    )
    write(inbox / "whisper", "WhisperForConditionalGeneration", WHISPER, **WHISPER_SETTINGS)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(inbox / "whisper")
    forest = prepared(RandomForestClassifier(5)).fit(FRAME, np.where(SCORE > 4.5, "stays", "goes"))
    joblib.dump(forest, inbox / "churn.joblib")
    colours = """(float[n, 3, 8, 8] image) => (float[n, 3] logits) {
        pooled = GlobalAveragePool(image)  logits = Flatten(pooled) }"""
    site.put("colours.onnx", parse(colours))
    site.put("colours.toml", 'task = "classify"\n[preprocess]\nresize = [8, 8]')
    lookup = """(int64[n] id, float[n, 2] x) => (float[n, 2] y, float[n, 2] centred) {
        row = Gather(table, id)  y = Add(row, x)
        mean = ReduceMean(x, axes)  centred = Sub(x, mean) }"""
    site.put("lookup.onnx", parse(lookup, table=np.eye(2, dtype="f"), axes=np.array([0])))
    assert site.run_once().returncode == 0, site.rows("SELECT * FROM failures")
    assert site.manifest("churn")["export"]["row_size"]  # So its requests are joined.
    return site


@pytest.fixture(scope="module")
def server(site):
    with serving(site, "megapixels = 1\nsound_seconds = 5\nitems = 50\nbody_mb = 2") as server:
        yield server


def b64(content):
    return {"b64": base64.b64encode(content).decode()}


def png(colour, size=(20, 10)):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def wav(seconds):
    soundfile.write(file := io.BytesIO(), tone(seconds, rate=8000), 8000, format="WAV")
    return file.getvalue()


def test_the_models_are_listed_for_openai_and_for_kserve(server):
    names = ["churn", "colours", "embedder", "llama", "lookup", "reranker", "whisper"]
    assert [model.id for model in server.client.models.list()] == names
    assert server.send("/v1/models").body["models"] == names
    assert server.client.models.retrieve("churn").id == "churn"
    assert server.send("/v1/models/churn/1").body["ready"] is True
    assert server.send("/health").status == server.send("/docs").status == 200
    assert "/v1/embeddings" in server.send("/openapi.json").body["paths"]


@pytest.mark.parametrize("format", ["float", openai.omit])
def test_embeddings(server, site, format):
    import transformers

    reply = server.client.embeddings.with_raw_response.create(
        model="embedder", input=TEXTS, encoding_format=format, dimensions=32, user="anyone"
    )
    answer = reply.parse()
    assert_close(
        np.array([row.embedding for row in answer.data]), site.load("embedder").embed(TEXTS)
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(site.inbox / "embedder")
    ids = tokenizer(TEXTS, truncation=True, max_length=64).input_ids
    assert (answer.usage.total_tokens, reply.headers["X-Model-Version"]) == (
        sum(map(len, ids)),
        "1",
    )


def test_reranking_of_several_queries_at_once(server, site):
    def rerank(query):
        body = {"model": "reranker", "query": query, "documents": [{"text": TEXTS[0]}, *TEXTS[1:]]}
        return server.send("/v1/rerank", body | {"top_n": 3, "return_documents": True}).body

    model = site.load("reranker")
    with ThreadPoolExecutor(8) as clients:
        for query, answer in zip(TEXTS * 8, clients.map(rerank, TEXTS * 8), strict=True):
            assert answer["results"] == [
                {
                    "index": hit["index"],
                    "relevance_score": pytest.approx(hit["score"], abs=1e-5),
                    "document": {"text": TEXTS[hit["index"]]},
                }
                for hit in model.rank(query, TEXTS)[:3]
            ]


def test_completions_with_several_prompts_seeds_and_stops(server, site):
    model, prompts = site.load("llama"), ["the cat", "a dog ran"]
    answer = server.client.completions.create(
        model="llama",
        prompt=prompts,
        n=2,
        max_tokens=9,
        temperature=1.5,
        seed=4,
        presence_penalty=0,
    )
    expected = [model.generate(prompt, 9, 1.5, seed=seed) for prompt in prompts for seed in (4, 5)]
    assert [(c.text, c.finish_reason) for c in answer.choices] == [(t, "length") for t in expected]
    assert answer.usage.completion_tokens == 36
    assert answer.usage.prompt_tokens == sum(len(model.token_ids(prompt)) for prompt in prompts)
    stop = model.generate("the cat", 9)[-2:]
    (choice,) = server.client.completions.create(
        model="llama", prompt="the cat", stop=stop, max_tokens=9
    ).choices
    assert (choice.text, choice.finish_reason) == (model.generate("the cat", 9, stop=stop), "stop")


def test_a_chat_is_the_same_whole_and_as_a_stream(server, site):
    expected = site.load("llama").generate(CHAT, 20)
    parts = [{"role": "user", "content": [{"type": "text", "text": "the cat sat"}]}]
    create = server.client.chat.completions.create
    (choice,) = create(model="llama", messages=parts, max_completion_tokens=20).choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected)
    usage = {"include_usage": True}
    *chunks, last = create(
        model="llama", messages=CHAT, max_tokens=20, stream=True, stream_options=usage
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert len(choices) > 3 and "".join(c.delta.content or "" for c in choices) == expected
    assert (choices[0].delta.role, choices[-1].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.completion_tokens) == ([], 20)
    stream = server.client.completions.create(model="llama", prompt="a", max_tokens=9, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == site.load("llama").generate("a", 9)


@pytest.mark.parametrize("options", [{"stream": True}, {}, {"num_beams": 4}])
def test_a_client_that_leaves_stops_its_generation(server, options):
    body = json.dumps({"model": "llama", "prompt": ["the"] * 40, "max_tokens": 3900} | options)
    before = server.metric("generated_tokens_total")
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
        client.sendall((head + body).encode())
        wait_for(lambda: server.metric("generated_tokens_total") > before)
    wait_for(lambda: server.metric("generations") == 0)
    assert server.metric("generated_tokens_total") - before < 3900


def test_transcriptions(server, site, tmp_path):
    (tmp_path / "call.wav").write_bytes(wav(0.8))
    expected = site.load("whisper").transcribe(tmp_path / "call.wav", "de")
    asked = {"model": "whisper", "file": ("call.wav", wav(0.8)), "language": "de", "temperature": 0}
    create = server.client.audio.transcriptions.create
    assert expected and create(**asked).text == create(**asked, response_format="text") == expected
    assert list(create(**asked, stream=True))[-1].text == expected
    for refused in (
        {"prompt": "Names"},
        {"response_format": "srt"},
        {"language": "xx"},
        {"file": b"text"},
    ):
        with pytest.raises(openai.BadRequestError):
            create(**asked | refused)
    with pytest.raises(openai.APIStatusError, match=r"413.*serve\.sound_seconds"):
        create(**asked | {"file": ("long.wav", wav(6))})


def test_predict_takes_rows_images_texts_and_tensors(server, site):
    assert server.predict("churn", ROWS, top_k=1).body == {
        "predictions": site.load("churn").predict(ROWS, 1)
    }
    files = [png("red"), png("blue")]
    reply = server.predict("colours", [b64(files[0]), {"image": b64(files[1])}])
    assert reply == (200, {"predictions": site.load("colours").predict(files)}, "1")
    assert_close(
        np.array(server.predict("embedder", TEXTS).body["predictions"]),
        site.load("embedder").embed(TEXTS),
    )
    assert server.predict("lookup", [{"id": 1, "x": [1, 2]}, {"id": 0, "x": [3, 2]}]).body == {
        "predictions": [{"y": [1, 3], "centred": [-1, 0]}, {"y": [4, 2], "centred": [1, 0]}]
    }


def test_under_load_each_request_gets_its_own_answer_or_its_own_error(server, site):
    model = site.load("embedder")

    def ask(number):
        texts = [TEXTS[number % 4], 7] if number % 5 == 0 else TEXTS[number % 4 :] * 8
        return (
            texts,
            server.predict("embedder", texts),
            server.predict("lookup", [{"id": 0, "x": [number, 0]}]),
        )

    with ThreadPoolExecutor(16) as clients:
        for texts, embedded, looked_up in clients.map(ask, range(200)):
            assert looked_up.body["predictions"][0]["centred"] == [0, 0]  # It ran alone.
            if 7 in texts:
                assert embedded.status == 400
            else:
                assert_close(np.array(embedded.body["predictions"]), model.embed(texts))


@pytest.mark.parametrize(
    "asked",
    [
        {"frequency_penalty": 0.5},
        {"logprobs": True},
        {"logit_bias": {"5": 1}},
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "f"}}]},
        {"extra_body": {"top_k": 5}},
    ],
)
def test_a_parameter_that_is_not_followed_is_refused_by_name(server, asked):
    with pytest.raises(openai.BadRequestError) as refusal:
        server.client.chat.completions.create(model="llama", messages=CHAT, **asked)
    assert refusal.value.param == next(iter(asked.get("extra_body", asked)))


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("embeddings", {"model": "embedder", "input": "a", "dimensions": 8}, 400, "32 dimensions"),
        ("embeddings", {"model": "embedder", "input": [[1, 2]]}, 400, "not token ids"),
        ("embeddings", {"model": "embedder", "input": ["a"] * 51}, 413, "serve.items"),
        ("embeddings", {"model": "embedder", "input": "a" * 1_000_001}, 413, "serve.characters"),
        ("embeddings", {"model": "llama", "input": "a"}, 400, "needs embed()"),
        ("embeddings", {"model": "embedder", "input": f"{SECRET}\ud800"}, 400, ""),
        ("embeddings", f'{{"model": "{SECRET}'.encode(), 400, "not valid JSON"),
        ("completions", {"model": "llama", "prompt": "a", "logprobs": 0}, 400, "logprobs"),
        ("completions", {"model": "llama", "prompt": "a " * 5000, "stream": True}, 400, "context"),
        ("rerank", {"model": "reranker", "query": "a", "documents": []}, 400, "documents"),
        ("rerank", {"model": SECRET, "query": "a", "documents": ["b"]}, 404, "no model"),
        ("models/churn:predict", {"instances": [{"age": SECRET}]}, 400, "missing"),
        (
            "models/churn:predict",
            {"instances": ROWS, "parameters": {"threshold": 1}},
            400,
            "threshold",
        ),
        (
            "models/colours:predict",
            {"instances": [b64(png("red", (2000, 600)))]},
            413,
            "megapixels",
        ),
        ("models/colours:predict", {"instances": [b64(png("red")[:50])]}, 400, ""),
        ("models/lookup:predict", {"instances": [{"id": 0.5, "x": [1, 2]}]}, 400, "whole numbers"),
        ("models/lookup:predict", {"instances": [{"id": 0, "x": [1]}]}, 400, "shape"),
        ("models/lookup:predict", {"instances": [{"id": 737373, "x": [1, 2]}]}, 400, "737373"),
        ("models/llama:predict", {"instances": ["a"]}, 400, "/v1/completions"),
        ("nothing", {}, 404, ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_has_its_protocols_form_and_leaves_nothing_in_the_log(
    server, path, body, status, words
):
    reply = server.send(f"/v1/{path}", body)
    if path == "rerank":
        message = reply.body["message"]
    elif path.endswith(":predict"):
        message = reply.body["error"]
    else:
        assert reply.body["error"].keys() == {"message", "type", "param", "code"}
        message = reply.body["error"]["message"]
    assert reply.status == status and words in message
    seen = server.log.read_text() + server.send("/metrics").body
    assert SECRET not in seen and "737373" not in server.log.read_text()


def test_a_string_is_never_opened(server, tmp_path):
    (tmp_path / "red.png").write_bytes(png("red"))
    for text in (
        str(tmp_path / "red.png"),
        f"{server.url}/health",
        {"b64": str(tmp_path / "red.png")},
    ):
        assert server.predict("colours", [text]).status == 400
    form = b'--x\r\nContent-Disposition: form-data; name="file"\r\n\r\n/call.wav\r\n--x--\r\n'
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    assert server.send("/v1/audio/transcriptions", form, **headers).status == 400


def test_an_image_that_claims_a_huge_size_is_refused_unread(server):
    file = bytearray(png("red"))
    file[16:24] = (100_000).to_bytes(4) * 2
    file[29:33] = zlib.crc32(file[12:29]).to_bytes(4)
    assert server.predict("colours", [b64(file)]).status == 413


def test_the_server_has_loaded_no_torch(server):
    for model in server.client.models.list():
        assert server.send(f"/v1/models/{model.id}").status == 200
    libraries = Path(f"/proc/{server.process.pid}/maps").read_text()
    assert "onnxruntime" in libraries and "libtorch" not in libraries


@pytest.mark.parametrize(
    ("name", "call"), [("embedder", "embed(['plot']).tolist()"), ("llama/1", "generate('the', 5)")]
)
def test_a_pack_holds_one_artifact_and_answers_by_itself(site, tmp_path, name, call):
    packed = site.command("pack", name, tmp_path / "image", "--provider", "cpu")
    assert packed.returncode == 0, packed.stderr
    files = {
        path.relative_to(tmp_path / "image").as_posix()
        for path in tmp_path.rglob("*")
        if path.is_file()
    }
    assert {file for file in files if not file.startswith(("cpu/", "onnxd_runtime/"))} == {
        *("run.py", "manifest.json", "requirements.txt", "portable/tokenizer.json")
    }
    assert not any(file.endswith((".ort", "profile.json")) for file in files)
    folders = [str(tmp_path / "image"), str(site.version(name.partition("/")[0]))]
    from_pack, from_version = run_python(f"""
        import runpy, sys
        sys.modules.update(dict.fromkeys(["onnxd", "torch", "transformers", "onnx"]))
        for folder in {folders}:
            print(repr(runpy.run_path(folder + "/run.py")["load"]().{call}))
    """)
    assert from_pack == from_version
    assert "is not empty" in site.command("pack", name, tmp_path / "image").stderr
    assert "it has" in site.command("pack", name, tmp_path / "other", "--provider", "tpu").stderr
