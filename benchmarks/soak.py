"""500 drops under 100 random kills: none lost, none doubled, and nothing that grows.

The kills fall in the first two thirds. One daemon does the rest, and its memory and handles count.
"""

import argparse
import hashlib
import json
import random
import sys
import time
from collections import Counter

import onnx

from harness import scratch_site, small_model, wait_for

CONFIG = '[inbox]\nsettle_seconds = 0.2\n[providers.cpu]\n[model]\neffort = "quick"'
MODELS = 20


def finished(site):
    states = "SELECT count(*) AS n FROM jobs WHERE state IN ('succeeded', 'failed')"
    return site.rows(states)[0]["n"]


def events(site, name):
    return (site.root / "log").read_text().count(f'"event": "{name}"')


def drop(site, numbers):
    """Each is the next checkpoint of one of a few models, and every 25th is broken."""
    for number in numbers:
        path = site.inbox / f"run{number % MODELS}/epoch-{number}.onnx"
        path.parent.mkdir(exist_ok=True)
        onnx.save(small_model(number), path) if number % 25 else path.write_text(f"{number}")


def kill_at_random(site, rng, drops, kills):
    for turn in range(kills):
        drop(site, range(drops * turn // kills, drops * (turn + 1) // kills))
        daemon = site.start()
        if turn % 10:  # The others die while they start, recover or take snapshots.
            exported = events(site, "exported")
            wait_for(lambda before=exported: events(site, "exported") > before, step=0.1)
        time.sleep(rng.uniform(0, 2.5))
        daemon.kill()
        daemon.wait()


def problems(site, drops):
    jobs = site.rows("SELECT * FROM jobs")
    sources = Counter(job["source"] for job in jobs)
    yield f"{drops - len(sources)} lost" if len(sources) != drops else None
    yield from (f"{source} has {n} jobs" for source, n in sources.items() if n > 1)
    published = Counter()
    for folder in site.outbox.glob("*/[0-9]*"):
        manifest = json.loads((folder / "manifest.json").read_bytes())
        published[manifest["job"]["id"]] += 1
        for name, digest in manifest["files"].items():
            if hashlib.sha256((folder / name).read_bytes()).hexdigest() != digest:
                yield f"{folder / name} is damaged"
    newest = {}
    for job in jobs:
        number = int(job["source"].rpartition("-")[2].removesuffix(".onnx"))
        expected = ("succeeded", 1) if number % 25 else ("failed", 0)
        if (job["state"], published[job["id"]]) != expected:
            yield f"job {job['id']} is {job['state']}, in {published[job['id']]} versions"
        if number % 25:
            newest[job["model"]] = max(newest.get(job["model"], (0, "")), (number, job["source"]))
    for model, (_, source) in newest.items():
        if site.manifest(model)["source"]["path"] != source:
            yield f"the latest of {model} is not {source}"
    yield from (f"{path} is left over" for path in site.outbox.glob("*/.*"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drops", type=int, default=500)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    drops, early = arguments.drops, arguments.drops * 2 // 3
    with scratch_site(CONFIG) as site:
        kill_at_random(site, random.Random(arguments.seed), early, arguments.kills)
        drop(site, range(early, drops))
        first, daemon, held = finished(site), site.start(), []
        try:
            for quarter in range(1, 5):
                goal = first + (drops - first) * quarter // 4
                wait_for(lambda goal=goal: finished(site) >= goal, step=0.5)
                # The fewest of a few looks, which leaves out what a running request holds.
                looks = [time.sleep(0.05) or daemon.num_fds() for _ in range(20)]
                held.append((daemon.memory_info().rss / 1e6, min(looks)))
                print(f"After {goal - first} jobs: {held[-1][0]:.1f} MB, {min(looks)} handles")
        finally:
            daemon.terminate()
            daemon.wait()
        found = list(filter(None, problems(site, drops)))
        if held[-1][0] > held[0][0] * 1.05 or held[-1][1] > held[0][1] + 2:
            found.append("the daemon grows")
        again = site.rows("SELECT sum(attempts - 1) AS n FROM jobs")[0]["n"]
        print(
            f"{drops} drops, {arguments.kills} kills, {again} jobs interrupted, "
            f"{events(site, 'resumed')} stages resumed"
        )
    sys.exit("\n".join(found)) if found else print("None lost, none doubled, and nothing grows.")


main()
