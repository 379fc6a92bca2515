"""Drop Hugging Face folders of several kinds, and print what becomes of each."""

import sys

from harness import fetch, scratch_site

MODELS = [
    "distilbert/distilgpt2",
    "google-t5/t5-small",
    "google/vit-base-patch16-224",
    "facebook/detr-resnet-50",
    "openai/whisper-tiny",
    "facebook/wav2vec2-base-960h",
    "timm/resnet18.a1_in1k",
]

for name in sys.argv[1:] or MODELS:
    with scratch_site('[model]\neffort = "quick"') as site:
        fetch(name, site.inbox / "model")
        site.run_once()
        if (job := site.job("model"))["state"] != "succeeded":
            print(f"{name}: failed: {site.failure('model')}", flush=True)
            continue
        manifest = site.manifest("model")
        export = manifest["export"]
        print(
            f"{name}: published in {job['seconds']:.0f} s by {export['strategy']}, off by "
            f"{export['error']:.0e}"
        )
        for port in (*manifest["inputs"], *manifest["outputs"]):
            print(f"    {port['name']} {port['shape']}")
        print(f"    verified at {export['shapes']}", *manifest["notes"], sep="\n    ", flush=True)
