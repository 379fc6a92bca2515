"""Set generate() beside PyTorch, onnxruntime-genai and llama.cpp, and transcribe() beside PyTorch.

Contenders alternate in one run. Quality is against PyTorch, on samples that the job never saw.
"""

import argparse
import json
import random
import shutil
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import transformers

import onnxd
from harness import PEERS, Site, fetch, peer_python, processor
from onnxd.runtime import Version, decoding
from onnxd.runtime.audio import read_audio
from onnxd.worker.tasks.generate import Steps

PROMPT_TOKENS, ANSWER_TOKENS, ROUNDS = 128, 64, 9
TEMPLATES = ("{query}", "Summarize this:\n{passage}", "{passage}\n\n{query} Explain.", "{passage}")


def publish(site, name, model, add_samples):
    if not (site.outbox / name / "latest").exists():
        fetch(model, site.inbox / name)
        add_samples(site.inbox / name)
        print(f"{name}: the job peaked at {site.run_once() / 1e9:.1f} GB")
    version, job = site.outbox / name / "latest", site.job(name)
    size = sum(path.stat().st_size for path in version.rglob("*") if path.is_file())
    (best,) = site.rows("SELECT variant FROM best WHERE model = ?", name)
    print(f"{name}: {best['variant']}, in {job['seconds']:.0f} s; {size / 1e6:,.0f} MB")
    return onnxd.load(version, "cpu")


def alternate(calls, rounds=ROUNDS):
    """The median of each figure that each call returns."""
    found = {name: [] for name in calls}
    for number in range(rounds + 1):
        for name, call in calls.items():
            time.sleep(0.2)  # Another library's threads may still spin.
            found[name].append(call(number))
    # The first round only warms up.
    return {name: np.median(figures[1:], axis=0) for name, figures in found.items()}


def timed(tokens):
    """The seconds until the first and the last item that `tokens()` yields."""
    began = time.perf_counter()
    times = [time.perf_counter() - began for _ in tokens()]
    return times[0], times[-1]


def through_pytorch(source, ids):
    times, began = [], time.perf_counter()
    # The streamer gets the prompt first, and then each new token.
    streamer = SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    lengths = {"min_new_tokens": ANSWER_TOKENS, "max_new_tokens": ANSWER_TOKENS}
    source.generate(torch.tensor([ids]), **lengths, do_sample=False, streamer=streamer)
    return times[1] - began, times[-1] - began


def peers(site, folder, prompts, llama_bench):
    python, built, weights = peer_python("genai"), site.root / "genai", site.root / "q8.gguf"
    if not built.exists():
        words = ["-i", folder, "-o", built, "-p", "int8", "-e", "cpu", "-c", site.root / "cache"]
        builder = [python, "-m", "onnxruntime_genai.models.builder", *words]
        subprocess.run(builder, check=True, capture_output=True)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    server = subprocess.Popen([python, PEERS / "genai_decode.py"], **pipes)

    def genai(folder, number):
        print(
            json.dumps([str(folder), prompts[number], ANSWER_TOKENS]), file=server.stdin, flush=True
        )
        return json.loads(server.stdout.readline())[:2]

    def llama(_):
        def seconds(*sizes):
            command = [llama_bench, "-m", weights, "-t", torch.get_num_threads(), *sizes]
            words = [*map(str, command), "-r", "1", "-o", "json"]
            return json.loads(subprocess.run(words, capture_output=True).stdout)[0]["avg_ns"] / 1e9

        first = seconds("-p", PROMPT_TOKENS, "-n", 0)
        return first, first + seconds("-p", 0, "-n", ANSWER_TOKENS - 1, "-d", PROMPT_TOKENS)

    calls = {"genai int8": lambda number: genai(built, number)}
    calls["onnxd's in genai"] = lambda n: genai(site.outbox / folder.name / "latest", n)
    if llama_bench:
        subprocess.run([python, PEERS / "llama_gguf.py", folder, weights], check=True)
        calls["llama.cpp Q8_0"] = llama
    return calls


def with_drafts(drafts, call):
    usual = decoding.DRAFTS
    if not drafts:
        decoding.DRAFTS = ()
    try:
        return call()
    finally:
        decoding.DRAFTS = usual


def quality(source, model, prompts):
    same, divergence = [], []
    for ids in prompts:
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        made = source.generate(torch.tensor([ids]), max_new_tokens=ANSWER_TOKENS, **options)
        feeds = {
            "prompt": np.array([ids]),
            "answer": made.sequences[:, -len(made.logits) :].numpy(),
        }
        if model.settings.start:
            feeds["start"] = np.array([model.settings.start])
        expected = torch.cat(made.logits).log_softmax(1)
        actual = torch.from_numpy(Steps(model)(feeds)["logits"]).log_softmax(1)
        same += (expected.argmax(1) == actual.argmax(1)).tolist()
        divergence += (expected.exp() * (expected - actual)).sum(1).tolist()
    print(f"  held out: {np.mean(same):.1%} of {len(same)} tokens, KL {np.mean(divergence):.4f}")


def language(site, name, arguments):
    rows = [json.loads(line) for line in arguments.queries.read_text("utf-8").splitlines()]
    rows = random.Random(0).sample([row for row in rows if row["label"]], 150)
    texts = [
        TEMPLATES[n % 4].format(query=row["query"], passage=" ".join(row["passage"].split()[:70]))
        for n, row in enumerate(rows)
    ]
    lines, folder = "\n".join(map(json.dumps, texts[30:])), site.inbox / name.split("/")[1]
    model = publish(site, folder.name, name, lambda at: (at / "samples.jsonl").write_text(lines))
    # By onnxd's own copy of the version's code, in which `with_drafts` can turn the drafts off.
    model = Version(model.root).load(model.provider)
    head = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    source = getattr(transformers, head).from_pretrained(folder, dtype=torch.float32)

    def as_ids(text):
        is_chat = model.settings.chat_template is not None
        return model.token_ids([{"role": "user", "content": text}] if is_chat else text)

    quality(source, model, [as_ids(text) for text in texts[:30]])
    model.settings = replace(model.settings, rules=replace(model.settings.rules, eos_token_id=()))
    prompts = [model.token_ids(row["passage"] + rows[0]["passage"])[:PROMPT_TOKENS] for row in rows]

    def through_onnxd(ids, drafts):
        return with_drafts(drafts, lambda: timed(lambda: model.stream(ids, ANSWER_TOKENS)))

    calls = {"PyTorch": lambda n: through_pytorch(source, prompts[n])}
    calls["onnxd"] = lambda n: through_onnxd(prompts[n], True)
    calls["onnxd, no drafts"] = lambda n: through_onnxd(prompts[n], False)
    if "Llama" in head and not arguments.no_peers:
        calls |= peers(site, folder, prompts, arguments.llama_bench)
    found = alternate(calls)
    for label, (first, last) in found.items():
        rate = (ANSWER_TOKENS - 1) / (last - first)
        figures = f"{first * 1000:5.0f} ms to the first token, {rate:4.0f} a second"
        print(f"  {label:18}{figures}, {found['PyTorch'][1] / last:.2f}× PyTorch", flush=True)
    templates = {"questions": "{}", "summaries": TEMPLATES[1], "edits": "Fix any typos:\n{passage}"}
    for label, template in templates.items():
        without = drafted = 0
        for row in rows[:10]:
            ids = as_ids(template.format(row["query"], passage=row["passage"][:400]))
            without += through_onnxd(ids, drafts=False)[1]
            drafted += through_onnxd(ids, drafts=True)[1]
        print(f"  drafts on {label}: {without / drafted:.2f}×", flush=True)


def speech(site, name, arguments):
    clips = sorted(arguments.speech.glob("*.wav"))
    held_out = [read_audio(clip, 16_000)[:480_000] for clip in clips[:10]]
    folder = site.inbox / "bare"

    def add_clips(folder):
        (folder / "samples").mkdir()
        for clip in clips[10:]:
            shutil.copy(clip, folder / "samples")

    models = {"no samples": publish(site, "bare", name, lambda _: None)}
    models["with samples"] = publish(site, "heard", name, add_clips)
    source = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    prepare = transformers.WhisperProcessor.from_pretrained(folder)

    def pytorch(audio):
        features = prepare(audio, sampling_rate=16_000, return_tensors="pt").input_features
        return prepare.batch_decode(source.generate(features), skip_special_tokens=True)[0].strip()

    def seconds(transcribe):
        return lambda _: timed(lambda: map(transcribe, held_out))[1]

    calls = {"PyTorch": pytorch} | {label: model.transcribe for label, model in models.items()}
    found = alternate({label: seconds(call) for label, call in calls.items()}, 3)
    expected = list(map(pytorch, held_out))
    audio_seconds = sum(map(len, held_out)) / 16_000
    for label, call in calls.items():
        same = sum(call(audio) == text for audio, text in zip(held_out, expected, strict=True))
        speedup = found["PyTorch"] / found[label]
        pace = f"real-time factor {found[label] / audio_seconds:.4f}, {speedup:.2f}×"
        print(f"  {label:14}{pace}; {same} of {len(held_out)} transcripts are PyTorch's exactly")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    usual = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai/whisper-tiny"]
    parser.add_argument("models", nargs="*", default=usual)
    parser.add_argument("--queries", type=Path, help="a .jsonl of query, passage and label")
    parser.add_argument("--speech", type=Path, help="a folder of 30 or more .wav files")
    parser.add_argument("--llama-bench", type=Path, help="that program of llama.cpp")
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--site", type=Path, help="a folder that keeps the versions for a rerun")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(processor())
    with tempfile.TemporaryDirectory() as scratch:
        site = Site((arguments.site or Path(scratch)).absolute(), "[providers.cpu]")
        for name in arguments.models:
            if "whisper" in name:
                speech(site, name, arguments)
            else:
                language(site, name, arguments)


main()
