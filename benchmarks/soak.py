"""Drops under random kills: none lost, doubled or misordered, and nothing that grows.

The last 100 drops come after the kills. One daemon runs them, while its memory and open files are
watched.
"""

import argparse
import hashlib
import json
import random
import sqlite3
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress

import onnx

from harness import scratch_site, small_model, wait_for

CONFIG = '[inbox]\nsettle_seconds = 0.2\n[providers.cpu]\n[model]\neffort = "quick"'
MODELS = 20
DROPS_AFTER_KILLS = 100


def finished(site):
    states = "SELECT count(*) AS n FROM jobs WHERE state IN ('succeeded', 'failed')"
    return site.rows(states)[0]["n"]


def is_idle(site, drops):
    with suppress(sqlite3.OperationalError):  # There may be no database yet.
        return finished(site) >= drops


def events(site, name, start=0):
    with (site.root / "log").open("rb") as log:
        log.seek(start)
        return log.read().count(f'"event": "{name}"'.encode())


def epoch(source):
    return int(source.rpartition("-")[2].removesuffix(".onnx"))


def is_broken(number):
    return number % 25 == 0


def drop(site, numbers):
    """Each drop is the next checkpoint of one of a few models, and every 25th is broken."""
    for number in numbers:
        path = site.inbox / f"run{number % MODELS}/epoch-{number}.onnx"
        path.parent.mkdir(exist_ok=True)
        if is_broken(number):
            path.write_text(f"{number}")
        else:
            onnx.save(small_model(number), path)


def kill_at_random(site, rng, numbers, kills):
    """Yield each time that a kill leaves `latest` at an older epoch than the kill before."""
    served = {}
    log = site.root / "log"
    log.touch()
    for turn in range(kills):
        first = len(numbers) * turn // kills
        end = len(numbers) * (turn + 1) // kills
        drop(site, numbers[first:end])
        start, daemon = log.stat().st_size, site.start()
        if turn % 5 == 0:  # Kill the daemon while it starts, recovers or takes snapshots.
            time.sleep(rng.uniform(0, 2))
        else:
            wait_for(lambda at=start, end=end: events(site, "exported", at) or is_idle(site, end))
            time.sleep(rng.uniform(0, 1))
        daemon.kill()
        daemon.wait()
        for model in (link.parent.name for link in site.outbox.glob("*/latest")):
            now = epoch(site.manifest(model)["source"]["path"])
            if now < served.get(model, 0):
                yield f"the latest of {model} went back from epoch {served[model]} to {now}"
            served[model] = now
        if (turn + 1) % 100 == 0:
            print(f"After {turn + 1} kills: {finished(site)} of {end} jobs have ended", flush=True)


def problems(site, drops):
    jobs = site.rows("SELECT * FROM jobs ORDER BY position, id")
    sources = Counter(job["source"] for job in jobs)
    if len(sources) != drops:
        yield f"{drops - len(sources)} lost"
    yield from (f"{source} has {n} jobs" for source, n in sources.items() if n > 1)
    published = Counter()
    for folder in site.outbox.glob("*/[0-9]*"):
        manifest = json.loads((folder / "manifest.json").read_bytes())
        published[manifest["job"]["id"]] += 1
        for name, digest in manifest["files"].items():
            if hashlib.sha256((folder / name).read_bytes()).hexdigest() != digest:
                yield f"{folder / name} is damaged"
    runs = defaultdict(list)
    for job in jobs:
        number = epoch(job["source"])
        runs[job["model"]].append(number)
        expected = ("failed", 0) if is_broken(number) else ("succeeded", 1)
        if (job["state"], published[job["id"]]) != expected:
            yield f"job {job['id']} is {job['state']}, in {published[job['id']]} versions"
    for model, numbers in runs.items():
        if numbers != sorted(numbers):
            yield f"the positions of {model} are out of order: {numbers}"
        newest = max(number for number in numbers if not is_broken(number))
        if epoch(site.manifest(model)["source"]["path"]) != newest:
            yield f"the latest of {model} is not epoch {newest}"
    yield from (f"{path} is left over" for path in site.outbox.glob("*/.*"))


def idle_handles(daemon):
    """The lowest of several counts, which leaves out the files that a running request holds."""
    counts = []
    for _ in range(20):
        time.sleep(0.05)
        counts.append(daemon.num_fds())
    return min(counts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drops", type=int, default=300)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    drops, rng = arguments.drops, random.Random(arguments.seed)
    # A checkpoint may arrive after the next two of its model.
    numbers = sorted(range(drops), key=lambda number: number + rng.uniform(0, 3 * MODELS))
    with scratch_site(CONFIG) as site:
        found = list(kill_at_random(site, rng, numbers[:-DROPS_AFTER_KILLS], arguments.kills))
        drop(site, numbers[-DROPS_AFTER_KILLS:])
        first, daemon = finished(site), site.start()
        megabytes, handles = [], []
        try:
            for quarter in range(1, 5):
                goal = first + (drops - first) * quarter // 4
                wait_for(lambda goal=goal: finished(site) >= goal, step=0.5)
                handles.append(idle_handles(daemon))
                megabytes.append(daemon.memory_info().rss / 1e6)
                print(f"After {goal - first} jobs: {megabytes[-1]:.1f} MB, {handles[-1]} handles")
        finally:
            daemon.terminate()
            daemon.wait()
        found += problems(site, drops)
        if megabytes[-1] > megabytes[0] * 1.05 or handles[-1] > handles[0] + 2:
            found.append("the daemon grows")
        interrupted = site.rows("SELECT sum(attempts - 1) AS n FROM jobs")[0]["n"]
        print(
            f"{drops} drops, {arguments.kills} kills, {interrupted} jobs interrupted, "
            f"{events(site, 'resumed')} stages resumed"
        )
    if found:
        sys.exit("\n".join(found))
    print("None lost, doubled or misordered, and nothing grows.")


main()
