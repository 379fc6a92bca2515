"""Publish a 2.5 GB model, and compare the peak memory with its size."""

import sys

import numpy as np

import onnxd
from harness import scratch_site, write_large_model

EFFORT = sys.argv[1] if len(sys.argv) > 1 else "standard"

with scratch_site(f'[model]\neffort = "{EFFORT}"') as site:
    size, x, expected = write_large_model(site.inbox)
    peak = site.run_once()
    if (job := site.job("large"))["state"] != "succeeded":
        sys.exit(site.failure("large"))
    (actual,) = onnxd.load(site.outbox / "large/latest", "cpu").run({"v0": x}).values()
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    (best,) = site.rows("SELECT * FROM best WHERE provider = 'cpu'")
    print(
        f"{size / 1e9:.2f} GB published in {job['seconds']:.0f} s: {best['variant']}, "
        f"{best['reason']}"
    )
    print(f"Peak memory {peak / 1e9:.2f} GB, {peak / size:.2f} times its size (target: 4)")
    print(f"Relative error against numpy: {error:.1e}")
