import functools
import random
import time
from pathlib import Path

import pytest

from onnxd.config import Config
from onnxd.jobs import positions, submission
from onnxd.messages import SNAPSHOT, Drop, Failure
from onnxd.store import expiry, history
from onnxd.store.database import open_for_writing
from onnxd.store.progress import Place
from onnxd.store.queue import Queue
from onnxd.store.results import Published


class Run:
    def __init__(self, folder):
        self.queue, self.there, self.clock = Queue(open_for_writing(folder)), set(), 0
        self.latest, self.names = None, {}

    def save(self, name, weights=None, written=None, **others):
        self.clock, source = self.clock + 1, f"run/{name}"
        self.there.add(source)
        files, written = {source: weights or name, **others}, written or self.clock
        place = functools.partial(positions.place, source, files, written, self.there.__contains__)
        drop = Drop("run", source, "file")
        return self.queue.offer(drop, "", repr(files), files, bool, None, place, written)

    def point(self, version):
        self.latest = self.names[version]

    def finish(self, job):
        version = history.last_version(self.queue.engine, "run") + 1
        self.names[version] = job.drop.source.removeprefix("run/")
        self.queue.succeed(job, Published(Path(str(version))), self.point)

    def finish_all(self):
        for job in iter(self.queue.claim, None):
            self.finish(job)
        return self.latest


@pytest.mark.parametrize("seed", range(12))
def test_latest_and_rollback_follow_the_epochs_whatever_happens_first(tmp_path, seed):
    rng, run = random.Random(seed), Run(tmp_path)
    epochs, running, failed, done, latest = rng.sample(range(1, 21), 20), [], [], [], 0
    for _ in range(150):
        action = rng.choice(
            ["arrive", "claim", "claim", "finish", "finish", "fail", "retry", "back"]
        )
        if action == "arrive" and epochs:
            epoch = epochs.pop()  # With its own date or, as after a plain copy, with today's.
            run.save(f"loss={1 / epoch:.2f}-epoch={epoch}.ckpt", written=epoch * (seed % 2))
        elif action == "claim":
            running += filter(None, [run.queue.claim()])
        elif action == "finish" and running:
            run.finish(job := running.pop(rng.randrange(len(running))))
            done.append(int(job.drop.source.rpartition("=")[2][:-5]))
            latest = max(latest, done[-1])
        elif action == "fail" and running:
            failed.append(running.pop().id)
            run.queue.fail(failed[-1], Place("x"), Failure("k", "m", "h"), None)
        elif action == "retry" and failed:
            run.queue.retry(failed.pop())
        elif action == "back" and (earlier := [number for number in done if number < latest]):
            run.queue.latest.roll_back("run", None, run.point)
            latest, done = max(earlier), earlier
        assert not latest or run.latest.endswith(f"={latest}.ckpt")
    assert len(run.names) > 5


def test_a_run_that_starts_again_takes_over(tmp_path):
    run = Run(tmp_path)
    for name in ("epoch-1.pt", "epoch-2.pt", "epoch-3.pt"):
        run.save(name)
    run.save("epoch-1.pt", "again")
    assert run.finish_all() == "epoch-1.pt"
    run.there.clear()
    run.save("epoch-0.pt")
    assert run.finish_all() == "epoch-0.pt"


@pytest.mark.parametrize(
    ("name", "latest"), [("epoch-2.json", "epoch-1.pt"), ("train.py", "train.py")]
)
def test_a_rollback_follows_a_boosters_file_and_not_a_scripts_data(tmp_path, name, latest):
    run = Run(tmp_path)
    run.save("epoch-1.pt")
    data = {"run/data.bin": "rows"} if name == "train.py" else {}
    run.save(name, **data)
    run.finish_all()
    run.queue.latest.roll_back("run", None, run.point)
    run.save(name, **data, **{"run/onnxd.toml": "edited"})
    assert run.finish_all() == latest


@pytest.mark.parametrize(
    ("source", "weights", "samples"),
    [("net", "net/model.safetensors", "net/samples.txt"), ("net.onnx", "net.onnx", "net.npz")],
)
def test_a_rollback_outlasts_new_samples_for_a_loose_model(tmp_path, source, weights, samples):
    run, served = Run(tmp_path), []

    def build(files):
        place = functools.partial(positions.place, source, files, 0, bool)
        run.queue.offer(Drop("run", source, "file"), "", repr(files), files, bool, None, place)
        version = history.last_version(run.queue.engine, "run") + 1
        run.queue.succeed(run.queue.claim(), Published(Path(str(version))), served.append)

    build({weights: "good"})
    build({weights: "bad"})
    run.queue.latest.roll_back("run", None, served.append)
    build({weights: "bad", samples: "rows"})
    build({weights: "good", samples: "rows"})
    build({weights: "good", samples: "more rows"})
    assert served == [1, 2, 1, 4, 5]
    fix = run.queue.submit(Drop("run", source, "file"), "/elsewhere", "", {weights: "fix"}, bool)
    run.queue.succeed(run.queue.claim(only=[fix.id]), Published(Path("6")), served.append)
    build({weights: "good", samples: "other rows"})
    assert served[-1] == 6
    build({weights: "good", samples: "other rows", "net/config.json": "mended"})
    assert served[-1] == 8
    run.queue.latest.roll_back("run", 1, served.append)
    template = {"net/additional_chat_templates/tool_use.jinja": "mended"}
    build({weights: "good", samples: "other rows", "net/config.json": "mended", **template})
    assert served[-1] == 9


def test_a_version_that_was_rolled_back_crowds_out_no_other(tmp_path):
    run = Run(tmp_path)
    for epoch in range(1, 6):
        run.save(f"epoch-{epoch}.pt")
        run.finish_all()
        if epoch in (3, 4):
            run.queue.latest.roll_back("run", None, run.point)
    assert {row.version for row in expiry.old_versions(run.queue.engine, 2, "run")} == {1, 3}


def with_snapshot(root, job, **options):
    config = Config.model_validate({"paths": {"state": root}, "model": options})
    (config.paths.job(job.id) / SNAPSHOT).mkdir(parents=True)
    return config


def test_a_stale_checkpoint_is_rebuilt_in_its_place(tmp_path):
    run = Run(tmp_path)
    first, second = run.save("epoch-1.pt"), run.save("epoch-2.pt")
    run.finish(run.queue.claim(only=[first.id]))
    run.queue.fail(run.queue.claim().id, Place("x"), Failure("k", "m", "h"), None)
    submission.rebuild(with_snapshot(tmp_path, first), run.queue, first.id, first.drop.source)
    assert run.finish_all() == "epoch-1.pt" and len(run.names) == 2
    run.queue.retry(second.id)
    assert run.finish_all() == "epoch-2.pt"


def test_an_adapter_is_not_rebuilt_on_a_base_that_has_changed(tmp_path):
    (base := tmp_path / "base").mkdir()
    (weights := base / "model.safetensors").write_text("as it was tuned")
    time.sleep(0.02)
    queue = Run(tmp_path).queue
    files = {"tuned/adapter_config.json": ""}
    job = queue.submit(Drop("tuned", "tuned", "pretrained"), "tuned", "", files, bool)
    config = with_snapshot(tmp_path, job, base=str(base))
    assert submission.rebuild(config, queue, job.id, "tuned").id == 2
    time.sleep(0.02)
    weights.write_text("trained further")
    with pytest.raises(LookupError, match="has changed"):
        submission.rebuild(config, queue, job.id, "tuned")


def test_a_repaired_checkpoint_keeps_its_place(tmp_path):
    run = Run(tmp_path)
    run.save("epoch-1.pt", "truncated")
    run.queue.fail(run.queue.claim().id, Place("x"), Failure("k", "m", "h"), None)
    run.save("epoch-2.pt")
    run.save("epoch-1.pt")
    assert run.finish_all() == "epoch-2.pt"


def test_the_same_weights_keep_their_position(tmp_path):
    run = Run(tmp_path)
    for name in ("epoch-1.pt", "epoch-2.pt"):
        run.save(name)
    run.save("best.pt", "epoch-1.pt")
    run.save("epoch-1.pt", **{"run/model.py": "edited"})
    assert run.finish_all() == "epoch-2.pt"
    run.save("last.pt")
    assert run.finish_all() == "last.pt"


@pytest.mark.parametrize(
    "name", ["epoch-1.csv", "epoch-1.xlsx", "epoch-1.JSONL", "Samples/a.png", "Onnxd.TOML"]
)
def test_samples_or_options_for_an_old_checkpoint_do_not_make_it_the_last(tmp_path, name):
    run = Run(tmp_path)
    for checkpoint in ("epoch-1.pt", "epoch-2.pt"):
        run.save(checkpoint)
    run.save("epoch-1.pt", **{f"run/{name}": "added"})
    assert run.finish_all() == "epoch-2.pt"


def test_a_run_spends_its_turn_on_its_newest_checkpoint_and_starves_no_other_model(tmp_path):
    run = Run(tmp_path)
    for epoch in (1, 2, 3):
        run.save(f"epoch-{epoch}.pt")
    run.queue.offer(Drop("other", "other.onnx", "file"), "", "digest", {}, bool)
    order = []
    for epoch in range(4, 8):
        order.append((job := run.queue.claim()).drop.source)
        if job.drop.model == "run":
            run.finish(job)
        run.save(f"epoch-{epoch}.pt")
    assert order == ["run/epoch-1.pt", "run/epoch-4.pt", "run/epoch-5.pt", "other.onnx"]
