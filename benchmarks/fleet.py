"""What a fleet costs: its overhead on a job, the daemon's ceiling, and memory for a large model.

The scheduler and one worker run on this machine, over mutual TLS.
"""

import argparse
import json
import shutil
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import onnx
import psutil

from harness import fetch, scratch_site, small_model, wait_for, write_large_model

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from fleets import Fleet

SMALL_JOBS = 60


@contextmanager
def running(on_fleet, effort):
    """Yield a site whose daemon is ready, and the processes that files pass through."""
    with scratch_site() as site, Fleet(site.root, tls=on_fleet) as fleet:
        config, others = f'[model]\neffort = "{effort}"\n[providers.cpu]\n', {}
        if on_fleet:
            fleet.start_scheduler()
            worker = fleet.start_worker("worker", "[providers.cpu]")
            fleet.await_workers()
            config += fleet.table("daemon")
            others = {"scheduler": fleet.scheduler.pid, "worker": worker.process.pid}
        (site.root / "config.toml").write_text(config)
        daemon = site.start()
        fleet.callback(daemon.wait)
        fleet.callback(daemon.terminate)
        wait_for(lambda: "watching" in (site.root / "log").read_text())
        yield site, {"daemon": daemon} | {name: psutil.Process(pid) for name, pid in others.items()}


def finish(site, processes, staged, count=1):
    """Drop what is staged. Return each process's CPU seconds, and its peak memory."""

    def spent():
        return {name: sum(process.cpu_times()[:2]) for name, process in processes.items()}

    before, peaks = spent(), dict.fromkeys(processes, 0)
    for path in sorted(staged.iterdir()):
        path.rename(site.inbox / path.name)
    while len(site.rows("SELECT 1 FROM job WHERE finished_at NOT NULL AND NOT is_news")) < count:
        peaks = {
            name: max(peaks[name], process.memory_info().rss) for name, process in processes.items()
        }
        time.sleep(0.5)
    if failures := site.rows("SELECT * FROM jobs WHERE state != 'succeeded'"):
        sys.exit(site.failure(failures[0]["model"]))
    return {name: seconds - before[name] for name, seconds in spent().items()}, peaks


def staging(site):
    folder = site.root / "staged"
    folder.mkdir()
    return folder


def print_ceiling(label, cpu, count):
    per_job = {name: cpu[name] / count for name in ("daemon", "scheduler")}
    costs = ", ".join(f"{name} {seconds:.2f} s" for name, seconds in per_job.items())
    print(
        f"{label}: CPU for a job: {costs}; ceiling {60 / max(per_job.values()):.0f} jobs a minute"
    )


def resnet(arguments):
    seconds, outside_stages = {}, {}
    for on_fleet in (False, True):
        with running(on_fleet, "standard") as (site, processes):
            folder = staging(site) / "model"
            fetch("microsoft/resnet-50", folder)
            shutil.copytree(arguments.images, folder / "samples", copy_function=shutil.copyfile)
            cpu, _ = finish(site, processes, folder.parent)
            seconds[on_fleet] = site.job("model")["seconds"]
            in_stages = site.rows("SELECT sum(seconds) AS s FROM stage")[0]["s"]
            outside_stages[on_fleet] = seconds[on_fleet] - in_stages
            (best,) = site.rows("SELECT * FROM best")
            print(
                f"ResNet-50, {'fleet' if on_fleet else 'local'}: {seconds[on_fleet]:.0f} s, "
                f"{outside_stages[on_fleet]:.1f} s of it outside the stages; {best['variant']}, "
                f"{best['reason']}, {best['agreement']:.1%} agree"
            )
            lines = [json.loads(line) for line in (site.root / "log").read_text().splitlines()]
    # The search is bounded by time and the machine's speed varies, so the overhead outside the
    # stages is the steadier figure.
    print(f"Overhead on the whole job: {seconds[True] / seconds[False] - 1:+.0%} (target: 20%)")
    added_seconds = outside_stages[True] - outside_stages[False]
    print(f"Overhead outside the stages: {added_seconds / seconds[False]:+.1%}")
    for event in ("sent", "fetched"):
        total = sum(line["bytes"] for line in lines if line["event"] == event)
        print(f"{event}: {total / 1e6:,.0f} MB")
    print_ceiling("ResNet-50", cpu, 1)


def small(_):
    with running(True, "quick") as (site, processes):
        folder, began = staging(site), time.monotonic()
        for seed in range(SMALL_JOBS):
            onnx.save(small_model(seed), folder / f"model-{seed}.onnx")
        cpu, _ = finish(site, processes, folder, SMALL_JOBS)
        rate = SMALL_JOBS * 60 / (time.monotonic() - began)
    print_ceiling(f"Small models, {rate:.0f} a minute on one worker", cpu, SMALL_JOBS)


def large(_):
    with running(True, "quick") as (site, processes):
        folder = staging(site)
        size, _, _ = write_large_model(folder)
        _, peaks = finish(site, processes, folder)
        memory = ", ".join(f"{name} {peak / 1e6:.0f} MB" for name, peak in peaks.items())
        print(f"{size / 1e9:.2f} GB in {site.job('large')['seconds']:.0f} s; peaks: {memory}")


parts = {"resnet": resnet, "small": small, "large": large}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=f"some of {', '.join(parts)}")
parser.add_argument("--images", type=Path, required=True, help="photos in class folders")
given = parser.parse_args()
for name in given.parts or parts:
    parts[name](given)
