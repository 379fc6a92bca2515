"""Promotion on the real queue and outbox, with versions whose scores a test sets."""

import functools
import random
import shutil
import tarfile
from dataclasses import dataclass, replace

import pytest

from onnxd import messages as m
from onnxd.config import Config
from onnxd.jobs import positions
from onnxd.jobs.lifecycle import Lifecycle
from onnxd.outbox.manifest import read_manifest, write_manifest
from onnxd.outbox.publish import ModelFolder
from onnxd.store import history
from onnxd.store.database import open_for_writing
from onnxd.store.queue import Queue
from onnxd.versions import promotion
from onnxd.versions.regression import is_less_accurate
from releases.record import HERE

SAMPLES = 100


@dataclass(frozen=True)
class Checkpoint:
    """It gets the first `right` samples right."""

    right: int
    is_collapsed: bool = False
    has_method: bool = True
    # None if there are no labels.
    samples: str | None = "the run's"
    count: int = SAMPLES

    @property
    def scores(self):
        values = (1.0,) * self.right + (0.0,) * (self.count - self.right)
        return m.LabelScores("accuracy", self.samples, values)


class Run:
    def __init__(self, root, template, checkpoints, policy="hold-quality"):
        config = Config.model_validate({"paths": {"state": root, "outbox": root}})
        self.queue, self.outbox = Queue(open_for_writing(root)), ModelFolder(root, "run")
        self.lifecycle = Lifecycle(config, self.queue, None, int)
        self.template = replace(template, options={"on_regression": policy})
        # By the job's number. Epochs count from 1, as the first jobs do.
        self.checkpoints, self.epochs, self.jobs = {}, {}, {}
        self.drop(checkpoints)

    def drop(self, checkpoints):
        """Queue each epoch's weights, perhaps once more."""
        for epoch, checkpoint in enumerate(checkpoints, 1):
            source, number = f"run/epoch-{epoch}.pt", len(self.checkpoints) + 1
            drop, files = m.Drop("run", source, "file"), {source: source}
            place = functools.partial(positions.place, source, files, epoch, bool)
            self.queue.offer(drop, "", str(number), files, bool, None, place)
            self.checkpoints[number], self.jobs[epoch] = checkpoint, number

    def build(self, *epochs):
        """Return the epoch that is `latest` afterwards."""
        for epoch in epochs:
            job = self.queue.claim(only=[self.jobs[epoch]])
            checkpoint = self.checkpoints[job.id]
            rivals = history.rivals(self.queue.engine, "run", job.id, self.outbox.versions())
            previous = self.outbox.manifest(rivals.previous.number) if rivals.previous else None
            serving = {"method": "predict", "input": "rows"} if checkpoint.has_method else {}
            manifest = replace(
                self.template,
                version=len(self.epochs) + 1,
                job=m.PublishingJob(job.id, job.created_at),
                task=m.ChosenTask("classify", "", serving),
                evidence="none" if checkpoint.is_collapsed else "real",
                changes=(self._compared(checkpoint, previous.version),) if previous else (),
            )
            scores = {"cpu": checkpoint.scores} if checkpoint.samples else {}
            self.queue.progress.record_scores(job.id, scores)
            (folder := self.outbox.path / str(manifest.version)).mkdir(parents=True)
            write_manifest(folder, promotion.weigh(manifest, scores, rivals, previous))
            self.epochs[manifest.version] = epoch
            self.lifecycle.recover(active=())
        return self.epochs[self.outbox.latest()]

    def _compared(self, checkpoint, version):
        """What running the two side by side would find."""
        previous = self.checkpoints[self.epochs[version]]
        is_judged = checkpoint.samples and checkpoint.count == previous.count
        if is_judged and is_less_accurate(checkpoint.scores, previous.scores):
            return m.Change("cpu", version, "", "less accurate", is_less_accurate=1)
        return m.Change("cpu", version, "")

    def roll_back(self, version=None):
        self.queue.latest.roll_back("run", version, self.outbox.point_latest)
        return self.epochs[self.outbox.latest()]


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("template")
    with tarfile.open(HERE / "0.2.0.tar.xz") as archive:
        archive.extract("./outbox/net/1/manifest.json", folder, filter="data")
    return replace(read_manifest(folder / "outbox/net/1"), results=())


@pytest.fixture
def new_run(template, tmp_path_factory):
    return lambda *arguments: Run(tmp_path_factory.mktemp("run"), template, *arguments)


@pytest.mark.parametrize("seed", range(12))
def test_latest_does_not_depend_on_the_order_of_building(new_run, seed):
    rng = random.Random(seed)
    checkpoints = [
        Checkpoint(rng.randrange(60, 85), rng.random() < 0.2, rng.random() > 0.2) for _ in range(7)
    ]
    # The rule, applied in the order of training. Seven more wrong answers are a real loss.
    fit = {}
    for epoch, new in enumerate(checkpoints, 1):
        if not any(
            old.right - new.right >= 7
            or (new.is_collapsed and not old.is_collapsed)
            or (old.has_method and not new.has_method)
            for old in fit.values()
        ):
            fit[epoch] = new
    for _ in range(3):
        order = rng.sample(range(1, 8), 7)
        assert new_run(checkpoints).build(*order) == max(fit), order


def test_a_decline_in_steps_too_small_to_flag_is_held(new_run):
    run = new_run([Checkpoint(right) for right in (90, 87, 84, 81, 78)])
    assert run.build(1, 2, 3, 4, 5) == 3
    (change,) = run.outbox.manifest(4).changes
    assert change.regression == "accuracy 81.0% against 90.0% in version 1, on 100 samples"


def test_a_version_held_only_against_a_collapsed_one_is_released_and_announced(new_run):
    run = new_run([Checkpoint(80), Checkpoint(90, is_collapsed=True), Checkpoint(82)])
    assert run.build(2, 3) == 2
    for job_id in run.queue.unannounced():
        run.queue.mark_announced(job_id)
    assert run.build(1) == 3
    assert sorted(run.queue.unannounced()) == [1, 3]


def test_a_version_stays_held_if_other_samples_leave_it_unproven(new_run):
    run = new_run([Checkpoint(80), Checkpoint(90, True), Checkpoint(10, samples="others")])
    assert run.build(2, 3, 1) == 1


def test_flag_holds_nothing(new_run):
    assert new_run([Checkpoint(90), Checkpoint(10, True, False)], "flag").build(2, 1) == 2


def test_an_accepted_version_is_the_new_standard_and_can_be_gone_back_to(new_run):
    run = new_run([Checkpoint(right) for right in (90, 95, 50, 52, 53)])
    assert run.build(1, 3) == 1 and run.roll_back(2) == 3
    assert run.build(2) == 3
    assert run.build(5, 4) == 5
    assert [run.roll_back(), run.roll_back()] == [4, 3]


def test_an_earlier_checkpoint_does_not_undo_a_rollback(new_run):
    run = new_run([Checkpoint(right) for right in (70, 80, 90)])
    assert run.build(2, 3) == 3 and run.roll_back() == 2
    assert run.build(1) == 2


@pytest.mark.parametrize("order", [(1, 2), (2, 1)])
def test_a_verdict_follows_the_weights_as_labels_come_and_go(new_run, order):
    unlabelled = [Checkpoint(90, samples=None), Checkpoint(40, samples=None)]
    run = new_run(unlabelled)
    assert run.build(*order) == 2
    run.drop([Checkpoint(90), Checkpoint(40)])
    assert run.build(*order) == 1
    run.drop(unlabelled)
    assert run.build(*order) == 1


def test_other_labels_judge_held_weights_anew(new_run):
    run = new_run([Checkpoint(90), Checkpoint(40)])
    assert run.build(1, 2) == 1
    run.drop([Checkpoint(90, samples="corrected"), Checkpoint(95, samples="corrected")])
    assert run.build(2, 1) == 2


def test_a_few_labels_do_not_release_held_weights(new_run):
    run = new_run([Checkpoint(90), Checkpoint(40)])
    assert run.build(1, 2) == 1
    for _ in range(2):
        run.drop([Checkpoint(right, samples="a few", count=10) for right in (9, 4)])
        assert run.build(1, 2) == 1
    assert run.roll_back(6) == 2
    run.drop([Checkpoint(right, samples="a few", count=10) for right in (9, 4)])
    run.build(2)
    assert run.outbox.latest() == 7


def test_fewer_labels_judge_held_weights_anew_if_they_are_enough(new_run):
    run = new_run([Checkpoint(390, count=400), Checkpoint(200, count=400)])
    assert run.build(1, 2) == 1
    run.drop([Checkpoint(right, samples="corrected") for right in (50, 100)])
    assert run.build(2) == 2


def test_a_rollback_does_not_erase_a_verdict(new_run):
    run = new_run([Checkpoint(90), Checkpoint(40)])
    assert run.build(1, 2) == 1 and run.roll_back(1) == 1
    run.drop([Checkpoint(90, samples=None), Checkpoint(40, samples=None)])
    run.build(2)
    assert run.outbox.manifest(3).held


def test_a_rollback_outlasts_a_rebuild(new_run):
    run = new_run(checkpoints := [Checkpoint(90)] * 2)
    assert run.build(1, 2) == 2 and run.roll_back() == 1
    run.drop([*checkpoints, Checkpoint(90)])
    assert run.build(2, 1) == 1 and run.build(3) == 3


def test_a_rebuild_that_is_passed_over_holds_nothing(new_run):
    checkpoints = [Checkpoint(70), Checkpoint(95), Checkpoint(75)]
    run = new_run(checkpoints)
    assert run.build(1, 2) == 2 and run.roll_back() == 1 and run.build(3) == 3
    run.drop(checkpoints)
    assert run.build(3, 2, 1) == 3


def test_a_version_that_was_deleted_by_hand_is_not_the_previous_one(new_run):
    run = new_run([Checkpoint(90), Checkpoint(91), Checkpoint(10, samples="others")])
    run.build(1, 2)
    shutil.rmtree(run.outbox.path / "2")
    run.build(3)
    assert run.outbox.manifest(3).held
