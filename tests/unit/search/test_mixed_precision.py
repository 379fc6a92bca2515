"""int8, with as few layers in float32 as the gate needs."""

import numpy as np

import onnxd
from jobs import Job, stored_plan
from models import confident_samples, parse, perceptron
from onnxd import messages as m
from sites import normal

FAST = {"int8": 2}


def one_sensitive_layer():
    """The second of its three layers takes a small difference of two large numbers."""
    twin = normal(64, 32)
    return parse(
        """(float[n, 64] x) => (float[n, 64] embedding) { a = MatMul(x, w1)  b = Add(a, offset)
        c = MatMul(b, w2)  embedding = MatMul(c, w3) }""",
        w1=normal(64, 64, seed=1) / 8,
        offset=np.full(64, 30, "f"),
        w2=np.tile(twin - twin.mean(0), 2),
        w3=normal(64, 64, seed=2),
    )


def judged(job):
    return [r for r in job.requests if isinstance(r, m.Evaluate) and r.split == "judge"]


def test_harmless_int8_wins_whole_and_is_judged_once(tmp_path):
    job = Job(tmp_path, perceptron(), confident_samples(perceptron(), 150), FAST)
    job.optimize()
    assert (job.winner.variant, job.winner.samples, len(judged(job))) == ("int8", 120, 1)
    assert not any(isinstance(request, m.MeasureSensitivity) for request in job.requests)


def test_only_the_sensitive_layer_stays_in_float32(tmp_path):
    job = Job(tmp_path, one_sensitive_layer(), {"x": normal(150, 64)}, FAST)
    assert "on the tuning samples" in job.optimize()["int8"].reason
    assert job.winner.variant == "int8-mixed1" and job.winner.cosine > 0.995
    assert job.winner.recipe["steps"][0]["settings"]["float_layers"] == [1]


def test_a_last_winner_that_misses_the_gate_gets_more_float32(tmp_path):
    settings = {"smoothing": 0.5, "calibration": "mse"}
    last = stored_plan("int8", **settings)
    job = Job(tmp_path, one_sensitive_layer(), {"x": normal(150, 64)}, FAST)
    assert list(job.optimize(last_winner=last)) == ["int8", "int8-mixed1", "search"]
    assert job.winner.variant == "int8-mixed1"


def test_few_finalists_meet_the_judging_samples_and_none_wins_if_all_miss(tmp_path):
    layers = "".join(f"v{n + 1} = MatMul(v{n}, w{n})  " for n in range(8))
    model = parse(
        f"(float[n, 32] v0) => (float[n, 32] embedding) {{ {layers} embedding = Identity(v8) }}",
        **{f"w{n}": np.linalg.qr(normal(32, 32, seed=n))[0] for n in range(8)},
    )
    job = Job(tmp_path, model, {"x": normal(150, 32)}, FAST, accuracy={"min_cosine": 0.999999})
    mixed = [row for name, row in job.optimize().items() if "mixed" in name and row.samples]
    kept = [len(row.recipe["steps"][0]["settings"]["float_layers"]) for row in mixed]
    assert 1 <= len(mixed) <= 3 and kept == sorted(set(kept))
    assert {row.status for row in mixed} == {"rejected"} and job.winner.variant == "baseline"


def test_a_candidate_that_can_no_longer_agree_enough_stops_early(tmp_path):
    close = parse(
        "(float[n, 64] x) => (float[n, 32] logits) { logits = MatMul(x, w) }",
        w=normal(64, 1) + normal(64, 32, seed=1) / 1000,
    )
    job = Job(tmp_path, close, {"x": normal(500, 64)}, FAST)
    plain, int8 = (m.Runnable(m.Bundle(name), m.Session()) for name in (m.PORTABLE, "work/int8"))
    job.work(m.Build(plain.bundle, "work/int8", "int8", {"smoothing": 0, "calibration": "mse"}))
    gate = job.options.accuracy.gate()
    whole, early = (job.work(m.Evaluate(int8, plain, gate, total=n)) for n in (None, 400))
    assert not whole.passed and not early.passed and early.samples < 40 < whole.samples == 400


def test_a_winner_that_depends_on_its_batch_gives_way_to_one_that_does_not(tmp_path):
    model = parse(
        """(float[n, 256] x) => (float[n, 64] embedding) {
        normal = LayerNormalization(x, gain)  embedding = MatMul(normal, w) }""",
        gain=np.ones(256, "f"),
        w=normal(256, 64),
    )
    # A few rows peak in one channel, and coarsen the scale of every row in their batch.
    x = normal(600, 256)
    x[7::60, 3] = 1000
    job = Job(tmp_path, model, {"x": x}, FAST, accuracy={"max_relative_error": 0.016})
    settings = {"smoothing": 0, "calibration": "mse", "sharing": 99}
    last = stored_plan("int8", **settings)
    assert "in batches of 64" in job.optimize(last_winner=last)["int8"].reason
    assert job.winner.variant == "int8-by-row"


def test_samples_that_the_source_answers_with_nan_are_left_out_and_int8_keeps_the_nan(tmp_path):
    samples = confident_samples(perceptron(), 150)
    samples["features"][[3, 70], 5] = np.nan
    job = Job(tmp_path, perceptron(), samples, FAST)
    job.optimize()
    assert job.winner.variant == "int8" and "2 samples hold NaN" in str(job.prepared.exported.notes)
    published = onnxd.load(job.folder / m.VERSION, "cpu")
    (logits,) = published.run({"features": samples["features"]}).values()
    assert np.flatnonzero(np.isnan(logits).any(1)).tolist() == [3, 70]


def test_an_unknown_task_says_what_it_cost(tmp_path):
    model = parse(
        "(float[n, 256] x) => (float[n, 16] y) { g = Sigmoid(x)  y = MatMul(g, w) }",
        w=np.random.default_rng(0).uniform(0.5, 1, (256, 16)).astype("f"),
    )
    job = Job(tmp_path, model, {"x": normal(130, 256) + 3}, FAST)
    assert job.optimize()["int8"].status == "rejected" and 'task = "' in job.winner.reason
