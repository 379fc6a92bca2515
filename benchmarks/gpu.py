"""Drop BERT-base, ViT-base and ResNet-50 on CUDA, and set the winners beside PyTorch.

The models are built from their configurations, with random weights, so this runs offline. Speed is
over the baseline, with host arrays in and out, and all contenders alternate in one run.
"""

import argparse
import sys

import numpy as np
import torch
import transformers as hf

import onnxd
from harness import scratch_site
from onnxd.messages import Session
from onnxd.runtime.cuda import CUDA
from onnxd.worker import sessions
from onnxd.worker.benchmark import timing

# The model, its main input without the batch, and the targets at batch 1 and 32.
CASES = {
    "bert": (lambda: hf.BertModel(hf.BertConfig()), "input_ids", [128], (4.5, 3.0)),
    "vit": (lambda: hf.ViTModel(hf.ViTConfig()), "pixel_values", [3, 224, 224], (4.0, 3.0)),
    "resnet": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)),
        "pixel_values",
        [3, 224, 224],
        (2.8, 2.8),
    ),
}


def make_feeds(names, shape):
    rng = np.random.default_rng(0)
    if names == ["pixel_values"]:
        return {"pixel_values": rng.normal(size=shape).astype(np.float32)}
    ids = rng.integers(1000, 30000, shape)
    feeds = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }
    return {name: feeds[name] for name in names}


def through_pytorch(module, half):
    @torch.no_grad()
    def call(feeds):
        inputs = {name: torch.from_numpy(value).cuda() for name, value in feeds.items()}
        if half:
            inputs = {name: v.half() if v.is_floating_point() else v for name, v in inputs.items()}
        return [output.float().cpu().numpy() for output in module(**inputs).values()]

    return call


def describe_job(site, name):
    if (job := site.job(name))["state"] != "succeeded":
        sys.exit(site.failure(name))
    (best,) = site.rows("SELECT * FROM best")
    print(
        f"{name} on {site.manifest(name)['hardware']['cuda']['name']}: {job['seconds']:.0f} s, "
        f"error {best['error']:.1e}, {best['gpu_bytes'] / 1e9:.2f} GB, {best['copies']} copies"
    )
    for row in site.rows("SELECT * FROM results WHERE is_opt"):
        speed = f"{row['p50_ms']:6.2f} ms {row['speedup']:5.2f}×" if row["speedup"] else ""
        print(f"    {row['variant']:48}{row['status']:11}{speed:18}{row['reason']}", flush=True)


def compare(version, module, size, targets, compiled):
    published = onnxd.load(version, "cuda")
    baseline = sessions.open_model(version / "portable/model.onnx", Session(CUDA))
    peers = {"PyTorch eager, float32": through_pytorch(module.cuda(), half=False)}
    if compiled:
        half = type(module)(module.config).eval().half().cuda()
        fast = torch.compile(half, mode="reduce-overhead", dynamic=False)
        peers["torch.compile, fp16"] = through_pytorch(fast, half=True)
    for batch, target in zip((1, 32), targets, strict=True):
        feeds = make_feeds(published.inputs, (batch, *size))
        resident = {name: published.to_device(value) for name, value in feeds.items()}
        pinned = {name: published.pinned(value.shape, value.dtype) for name, value in feeds.items()}
        for name, value in feeds.items():
            pinned[name][:] = value
        calls = {
            f"onnxd (target {target}×)": published.run,
            "onnxd, pinned inputs": lambda _, given=pinned: published.run(given),
            "onnxd, device arrays": lambda _, given=resident: published.run(given, True),
        } | peers
        plain = baseline.engine.bare_call()
        timings = timing.measure(plain, list(calls.values()), feeds, 3, min_runs=4)
        print(f"  batch {batch}: baseline {timings[0].baseline_p50_ms:.2f} ms")
        for name, found in zip(calls, timings, strict=True):
            interval = f"({found.speedup_low:.2f}–{found.speedup_high:.2f})"
            print(f"    {name:26}{found.p50_ms:7.2f} ms {found.speedup:5.2f}× {interval}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(CASES)}; default: all")
    parser.add_argument("--opt", type=int, default=1, help="the batch that picks the winner")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    arguments = parser.parse_args()
    hf.logging.disable_progress_bar()
    for name in arguments.cases or CASES:
        build, main_input, size, targets = CASES[name]
        with scratch_site("[providers.cuda]\nrequired = true") as site:
            torch.manual_seed(0)
            module = build().eval()
            module.save_pretrained(site.inbox / name)
            low, opt, high = ([batch, *size] for batch in (1, arguments.opt, 32))
            (site.inbox / name / "onnxd.toml").write_text(
                f"[shapes]\n{main_input} = {{ min = {low}, opt = {opt}, max = {high} }}"
            )
            site.run_once()
            describe_job(site, name)
            compare(site.outbox / name / "latest", module, size, targets, not arguments.no_compile)


if __name__ == "__main__":
    main()
