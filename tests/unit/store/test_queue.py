import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from sqlalchemy import text

from onnxd.messages import Drop, Failure
from onnxd.store import history
from onnxd.store.database import open_for_writing
from onnxd.store.progress import Place
from onnxd.store.queue import Queue
from onnxd.store.results import Published


def offer(queue, name, digest):
    return queue.offer(Drop(name, name, "file"), "stamp", digest, {}, lambda _: None)


@pytest.mark.parametrize("seed", range(8))
def test_the_queue_follows_its_model_under_random_operations(tmp_path, seed):
    rng, queue = random.Random(seed), Queue(open_for_writing(tmp_path))
    states, last, jobs, latest, turns = {}, {}, {}, {}, {}
    for clock in range(200):
        action = rng.choice(
            [
                "offer",
                "offer",
                "claim",
                "claim",
                "succeed",
                "fail",
                "requeue",
                "retry",
                "interrupt",
                "cancel",
            ]
        )
        if action == "offer":
            name, digest = rng.choice("ab"), rng.choice("xyz")
            job = offer(queue, name, digest)
            assert (job is None) == (last.get(name) == digest)
            last[name] = digest
            if job:
                states[job.id], jobs[job.id], turns[job.id] = "queued", job, clock
        elif action == "claim":
            job = queue.claim()
            assert (job and job.id) == min(
                (i for i in states if states[i] == "queued"), key=turns.get, default=None
            )
            if job:
                states[job.id] = "running"
        elif jobs:
            job = jobs[rng.choice(list(jobs))]
            version = Path(str(history.last_version(queue.engine, job.drop.model) + 1))
            before, after, call, arguments = {
                "succeed": ("running", "succeeded", queue.succeed, (job, Published(version), int)),
                "fail": (
                    "running",
                    "failed",
                    queue.fail,
                    (job.id, Place("x"), Failure("k", "m", "h"), None),
                ),
                "requeue": ("running", "queued", queue.requeue, (job.id,)),
                "interrupt": ("running", "queued", queue.requeue, (job.id, True)),
                "retry": ("failed cancelled", "queued", queue.retry, (job.id,)),
                "cancel": ("queued running", "cancelled", queue.cancel, (job.id,)),
            }[action]
            if states[job.id] not in before:
                with pytest.raises(LookupError):
                    call(*arguments)
                continue
            call(*arguments)
            states[job.id] = after
            if action in ("interrupt", "retry"):
                turns[job.id] = clock
            if after == "succeeded":
                latest[job.drop.model] = max(job.id, latest.get(job.drop.model, 0))
    with queue.engine.begin() as db:
        assert dict(db.execute(text("SELECT id, state FROM jobs")).all()) == states
        assert dict(db.execute(text("SELECT model, job_id FROM latest")).all()) == latest


def test_no_job_is_claimed_twice(tmp_path):
    queues = [Queue(open_for_writing(tmp_path)) for _ in range(4)]
    for number in range(40):
        offer(queues[0], str(number), "digest")
    with ThreadPoolExecutor(4) as pool:
        claims = pool.map(lambda queue: [job.id for job in iter(queue.claim, None)], queues)
        assert sorted(number for claimed in claims for number in claimed) == list(range(1, 41))
