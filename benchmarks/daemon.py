"""The daemon's own costs: time to publish, a backlog, and idling beside 10,000 files."""

import time

import onnx

from harness import scratch_site, small_model, wait_for

CONFIG = '[model]\neffort = "quick"'
SETTLE_SECONDS = 2


def report(label, value, target, unit):
    verdict = "met" if value <= target else "MISSED"
    print(f"{label:52}{value:7.2f} {unit:3} target {target}: {verdict}")


def backlog():
    with scratch_site(CONFIG) as site:
        for seed in range(100):
            onnx.save(small_model(seed), site.inbox / f"model-{seed}.onnx")
        began = time.monotonic()
        site.start("--once").wait()
        seconds = time.monotonic() - began
        assert len(site.rows("SELECT * FROM jobs WHERE state = 'succeeded'")) == 100
    report("A backlog of 100, each", seconds / 100, 2, "s")


def latency_and_idle():
    with scratch_site(CONFIG) as site:
        daemon = site.start()
        try:
            wait_for(lambda: "watching" in (site.root / "log").read_text())
            onnx.save(small_model(0), site.inbox / "first.onnx")
            began = time.monotonic()
            wait_for((site.outbox / "first/latest").exists)
            report(
                "From settling to publication", time.monotonic() - began - SETTLE_SECONDS, 5, "s"
            )

            # Half lie in a published model's folder, and half lie loose.
            folder = site.root / "big"
            folder.mkdir()
            onnx.save(small_model(1), folder / "model.onnx")
            for number in range(5000):
                (folder / f"{number}.log").write_text("text")
                (site.inbox / f"note-{number}.txt").write_text("text")
            folder.rename(site.inbox / "big")
            wait_for((site.outbox / "big/latest").exists)
            wait_for(lambda: not daemon.children())
            before, began = sum(daemon.cpu_times()[:4]), time.monotonic()
            time.sleep(65)  # One timed scan falls in this.
            share = (sum(daemon.cpu_times()[:4]) - before) / (time.monotonic() - began)
            report("Idle with 10,000 files: memory", daemon.memory_info().rss / 1e6, 100, "MB")
            report("Idle with 10,000 files: share of a core", share * 100, 1, "%")
        finally:
            daemon.terminate()
            daemon.wait()


latency_and_idle()
backlog()
