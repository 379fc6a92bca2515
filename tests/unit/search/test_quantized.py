"""The finalists of int8, and the order in which they meet the gate."""

import contextlib
import runpy
from dataclasses import asdict, replace
from statistics import NormalDist

import numpy as np
import onnx
import onnx_ir
import pytest

import onnxd
from jobs import FACTS, Job, processor, stored_plan
from models import confident_samples, on_patches, parse, perceptron, run
from onnxd import messages as m
from onnxd.catalog.providers import PROVIDERS
from onnxd.catalog.recipes import RECIPES
from onnxd.jobs import standings
from onnxd.outbox import phrases
from onnxd.search import quantized
from onnxd.search.plan import Plan
from onnxd.search.search import Search
from onnxd.search.target import Target
from onnxd.worker.evaluate import rehearsal
from onnxd.worker.recipes import NothingToDoError
from onnxd.worker.samples.batches import read_batches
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
    return [
        r for r in job.requests if isinstance(r, m.Evaluate) and r.split == "judge" and r.is_gate
    ]


def test_harmless_int8_wins_whole_and_is_judged_once(tmp_path):
    job = Job(tmp_path, perceptron(), confident_samples(perceptron(), 150), FAST)
    job.optimize()
    assert (job.winner.variant, job.winner.samples, len(judged(job))) == ("int8+recheck", 120, 1)
    verdict = phrases.verdict(asdict(job.winner))
    assert "So few prove at least 97.5%; it takes 299 judging samples to prove 99%." in verdict
    assert not any(isinstance(request, m.MeasureSensitivity) for request in job.requests)


def test_harmless_int8_wins_alone_if_it_cannot_have_a_recheck(tmp_path, monkeypatch):
    def refuse(*_):
        raise NothingToDoError("the graph cannot be converted to opset 13")

    monkeypatch.setattr("onnxd.worker.recipes.recheck.watch", refuse)
    job = Job(tmp_path, perceptron(), confident_samples(perceptron(), 150), FAST)
    assert "opset 13" in job.optimize()["int8+recheck"].reason
    assert (job.winner.variant, len(judged(job))) == ("int8", 1)


def test_only_the_sensitive_layer_stays_in_float32(tmp_path):
    job = Job(tmp_path, one_sensitive_layer(), {"x": normal(150, 64)}, FAST)
    assert "on the tuning samples" in job.optimize()["int8"].reason
    assert job.winner.variant == "int8-mixed1" and job.winner.cosine > 0.995
    assert job.winner.recipe["steps"][0]["settings"]["float_layers"] == [1]


def test_a_last_winner_that_misses_the_gate_gets_more_float32(tmp_path):
    settings = {"smoothing": 0.5, "calibration": "mse"}
    last = stored_plan("int8", **settings)
    job = Job(tmp_path, one_sensitive_layer(), {"x": normal(150, 64)}, FAST)
    results = job.optimize(last_winner=last)
    assert results["int8"].status == "rejected" and "baseline" not in results
    assert job.winner.variant == "int8-mixed1"


def test_the_baseline_stands_in_for_a_last_winner_that_fails_its_proof(tmp_path, monkeypatch):
    job = Job(tmp_path, perceptron(), confident_samples(perceptron(), 150), FAST)
    work = job.work

    def failing(request):
        if isinstance(request, m.Prove) and request.tolerance.quantized:
            raise m.StageError("mismatch", "It differs.", "")
        return work(request)

    monkeypatch.setattr(job, "work", failing)
    results = job.optimize(last_winner=stored_plan("int8", smoothing=0.5, calibration="mse"))
    assert results["int8+recheck"].status == "failed" and job.winner.variant == "baseline"


def test_no_mix_is_judged_or_wins_if_all_miss_on_the_tuning_samples(tmp_path):
    layers = "".join(f"v{n + 1} = MatMul(v{n}, w{n})  " for n in range(8))
    model = parse(
        f"(float[n, 32] v0) => (float[n, 32] embedding) {{ {layers} embedding = Identity(v8) }}",
        **{f"w{n}": np.linalg.qr(normal(32, 32, seed=n))[0] for n in range(8)},
    )
    job = Job(tmp_path, model, {"x": normal(150, 32)}, FAST, accuracy={"min_cosine": 0.999999})
    job.optimize()
    assert job.winner.variant == "baseline" and not judged(job)


@pytest.mark.parametrize(("margins", "kept"), [(1, 0.999), (None, 0.997)])
def test_close_calls_are_rechecked_where_plain_int8_would_change_answers(
    tmp_path, monkeypatch, margins, kept
):
    """The widest margin leaves next to no change, and the narrowest that passes meets the limit."""
    monkeypatch.setattr(rehearsal, "_ROOMS", rehearsal._ROOMS[:margins])
    model, x = perceptron(width=64, hidden=256), normal(1500, 64, seed=3)
    job = Job(
        tmp_path, model, {"features": x}, FAST, task="classify", accuracy={"min_agreement": 0.997}
    )
    results = job.optimize()
    assert job.winner.variant.startswith("int8+recheck") and results["int8"].status != "passed"
    timed = [name for name, row in results.items() if "recheck" in name and row.speedup]
    assert timed == [job.winner.variant] and len(judged(job)) == 1
    (share,) = (found.value for found in job.winner.metrics if found.metric == "recheck_share")
    assert 0 < share < 0.3 and job.winner.agreement_low >= 0.997
    unseen = normal(5000, 64, seed=4)
    for format in ("onnx", "ort"):
        published = runpy.run_path(str(job.folder / m.VERSION / "run.py"))["load"](
            "cpu", format=format
        )
        classes = published.run({"features": unseen})["logits"].argmax(1)
        assert (classes == run(model, features=unseen)[0].argmax(1)).mean() >= kept


def test_inputs_past_a_static_scale_get_the_float_answer_under_any_task(tmp_path):
    model = parse(
        """(float[n, 4, 8, 8] x) => (float[n, 16] embedding) { c = Conv(x, k)  r = Relu(c)
        d = Conv(r, l)  mean = GlobalAveragePool(d)  embedding = Flatten(mean) }""",
        k=normal(16, 4, 3, 3),
        l=normal(16, 16, 3, 3, seed=1),
    )
    job = Job(tmp_path, model, {"x": normal(200, 4, 8, 8)}, FAST)
    assert "could go wrong in silence" in job.optimize()["int8"].reason
    assert job.winner.variant == "int8+recheck-range"
    x = normal(3, 4, 8, 8, seed=5)
    x[1] *= 6  # Past the inputs' range.
    x[2] = 2.5 * np.sign(x[2])  # Within it, but too strong for the scales behind it.
    actual = onnxd.load(job.folder / m.VERSION, "cpu").run({"x": x})["embedding"]
    (expected,) = run(model, x=x)
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors[1:].max() < 1e-3 < errors[0] < 0.05


def test_faint_photos_get_the_float_answer_though_no_scale_is_static(tmp_path):
    model = on_patches(
        "p = MatMul(patches, w)  embedding = MatMul(mean, p)",
        "float[n, 1024] embedding",
        w=normal(32, 1024, seed=1),
        mean=np.full(16, 1 / 16, "f"),
    )
    job = Job(tmp_path, model, {"x": normal(200, 1, 16, 16)}, FAST)
    assert job.optimize()["int8"].recipe["facts"]["static_scales"] == 0
    assert job.winner.variant == "int8+recheck-range"
    x = normal(2, 1, 16, 16, seed=5)
    x[1] /= 5
    actual = onnxd.load(job.folder / m.VERSION, "cpu").run({"x": x})["embedding"]
    (expected,) = run(model, x=x)
    errors = np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors[1] < 1e-3 < errors[0] < 0.05


def flipping(share, seed):
    """A quantizer that is exact, but turns the answers of a random share of all inputs round."""
    direction = normal(32, 1, seed=1000 + seed)
    spoilt = perceptron()
    spoilt.graph.node[-1].output[0] = "exact"
    flip = parse(
        """(float[n, 32] features, float[n, 4] exact) => (float[n, 4] logits) {
        position = MatMul(features, direction)  is_hit = Greater(position, edge)
        opposite = Neg(exact)  logits = Where(is_hit, opposite, exact) }""",
        direction=direction / np.linalg.norm(direction),
        edge=np.float32(NormalDist().inv_cdf(1 - share)),
    )
    spoilt.graph.node.extend(flip.graph.node)
    spoilt.graph.initializer.extend(flip.graph.initializer)
    return lambda *_: (onnx_ir.from_proto(spoilt), {})


def changed_share(job, candidate):
    unseen = normal(20_000, 32, seed=9)
    (actual,) = run(onnx.load(job.folder / candidate.runnable.bundle.main), features=unseen)
    return (actual.argmax(1) != run(perceptron(), features=unseen)[0].argmax(1)).mean()


@pytest.mark.parametrize(("share", "tries", "passes"), [(0.015, 60, range(3)), (1e-5, 4, [4])])
def test_a_candidate_that_changes_too_many_answers_seldom_passes(
    tmp_path, monkeypatch, share, tries, passes
):
    # The other metrics are out of the way, so that agreement alone must stop it.
    limits = {"max_relative_error": 9, "min_class_recall": 0.01}
    job = Job(
        tmp_path,
        perceptron(),
        {"features": normal(500, 32)},
        FAST,
        task="classify",
        accuracy=limits,
    )
    exported, reference, passed = job.prepared.exported, job.prepared.reference, 0
    for seed in range(tries):
        monkeypatch.setattr("onnxd.worker.recipes.int8.quantize", flipping(share, seed))
        monkeypatch.setitem(RECIPES, "int8", replace(RECIPES["int8"], settings={"seed": seed}))
        search = Search(Target(job.stages, "cpu", FACTS, reference, job.options, exported))
        quantized.explore(search, Plan(), [RECIPES["int8"]])
        assert all(candidate.status != "failed" for candidate in search.candidates)
        # A recheck may repair most of the changed answers, and then passes rightly.
        passed += any(
            changed_share(job, candidate) >= share - 0.005
            for candidate in search.candidates.passed()
        )
    assert passed in passes


def test_after_a_failure_at_the_gate_no_other_finalist_is_judged(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxd.worker.recipes.int8.quantize", flipping(0.02, seed=0))
    job = Job(tmp_path, perceptron(), {"features": normal(500, 32)}, FAST, task="classify")
    results = job.optimize("openvino", facts=processor("avx512_vnni", "avx512_bf16"))
    assert results["int8+recheck"].status == "rejected" and len(judged(job)) == 1
    assert not [row for row in results.values() if "bf16" in row.variant and row.samples]
    assert "could pass by luck" in results["bf16"].reason


@pytest.mark.parametrize("seed", range(3))
def test_the_margin_narrows_until_the_next_would_change_an_answer(tmp_path, monkeypatch, seed):
    """With so few samples, the gate allows no change."""
    rooms = 9 * 0.7 ** np.arange(20)
    monkeypatch.setattr(rehearsal, "_ROOMS", rooms.tolist())
    monkeypatch.setattr(rehearsal, "_MIN_SHARE_TO_NARROW", 0)
    model = parse(
        "(float[n, 64] x) => (float[n, 32] logits) { logits = MatMul(x, w) }",
        w=normal(64, 1) + normal(64, 32, seed=seed + 1) / 4,
    )
    job = Job(tmp_path, model, {"x": normal(300, 64, seed=seed)}, FAST, task="classify")
    job.optimize()
    (tuning, *_) = (r for r in job.requests if isinstance(r, m.Evaluate) and r.split == "tune")
    with contextlib.chdir(job.folder):
        x = np.concatenate([batch.feeds["x"] for batch in read_batches("judge")])
        (rounded,) = run(onnx.load(tuning.candidate.bundle.main), x=x)
    leads = np.diff(np.sort(rounded)[:, -2:])[:, 0]
    widest_change = leads[rounded.argmax(1) != run(model, x=x)[0].argmax(1)].max()
    margin = job.winner.recipe["steps"][-1]["settings"]["margin"]
    assert 0.7 * margin <= widest_change < margin and job.winner.agreement == 1
    (share,) = (found.value for found in job.winner.metrics if found.metric == "recheck_share")
    assert share == pytest.approx((leads < margin).mean())
    results = job.optimize("openvino", facts=processor("avx512_bf16"))
    assert "a narrower margin has failed the gate" in results["bf16"].reason


def test_a_candidate_that_can_no_longer_agree_enough_stops_early(tmp_path):
    close = parse(
        "(float[n, 64] x) => (float[n, 32] logits) { logits = MatMul(x, w) }",
        w=normal(64, 1) + normal(64, 32, seed=1) / 1000,
    )
    job = Job(tmp_path, close, {"x": normal(500, 64)}, FAST)
    plain, int8 = (m.Runnable(m.Bundle(name), m.Session()) for name in (m.PORTABLE, "work/int8"))
    job.work(m.Build(plain.bundle, "work/int8", "int8", {"smoothing": 0, "calibration": "mse"}))
    gate = job.options.accuracy.gate()
    whole = job.work(m.Evaluate(int8, plain, gate))
    early = job.work(m.Evaluate(int8, plain, gate, is_gate=True, judging=400))
    assert not whole.passed and not early.passed and early.samples < 40 < whole.samples == 400


@pytest.mark.parametrize(
    ("every", "limit", "refusal", "winner"),
    [
        (15, 0.022, "not clearly better", "int8-by-row"),
        (60, 0.016, "in batches of 64", "int8-by-row"),
        (60, 0.011, "0.011 allowed;", "baseline"),
    ],
)
def test_a_candidate_that_depends_on_its_batch_never_wins(
    tmp_path, monkeypatch, every, limit, refusal, winner
):
    """After a failure at the gate, a scale for each row is tried only if small batches passed."""
    model = parse(
        """(float[n, 256] x) => (float[n, 64] embedding) {
        normal = LayerNormalization(x, gain)  embedding = MatMul(normal, w) }""",
        gain=np.ones(256, "f"),
        w=normal(256, 64),
    )
    # A few rows peak in one channel, and coarsen the scale of every row in their batch.
    x = normal(600, 256)
    x[7::every, 3] = 1000
    monkeypatch.setattr("onnxd.worker.recipes.int8_outliers._COPIES", 0)  # Which would mend that.
    job = Job(tmp_path, model, {"x": x}, FAST, accuracy={"max_relative_error": limit})
    tunings = {"int8": {"sharing": 99}, "int8-by-row": {"sharing": 0}}
    exact = {"smoothing": 0, "calibration": "mse"}
    recipe = replace(RECIPES["int8"], settings=exact, tunings=lambda *_: tunings)
    monkeypatch.setitem(PROVIDERS, "cpu", replace(PROVIDERS["cpu"], recipes=(recipe,)))
    results = job.optimize()
    assert refusal in results["int8"].reason
    assert len(judged(job)) == (2 if "batches" in refusal else 1)
    wide = [r for r in job.requests if isinstance(r, m.Evaluate) and "wide" in r.split]
    assert {request.candidate.session.piece for request in wide} == {0}
    assert job.winner.variant == winner


def test_samples_that_the_source_answers_with_nan_are_left_out_and_int8_keeps_the_nan(tmp_path):
    samples = confident_samples(perceptron(), 150)
    samples["features"][[3, 70], 5] = np.nan
    job = Job(tmp_path, perceptron(), samples, FAST)
    job.optimize()
    assert job.winner.variant == "int8+recheck"
    assert "2 samples hold NaN" in str(job.prepared.exported.notes)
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


def test_a_tie_that_float16_weights_turn_is_rechecked_in_float32(tmp_path):
    model = perceptron(width=64, hidden=256)
    # Bisect between rows of different classes, until only rounding parts two classes.
    first, second = normal(2, 60, 64, seed=5)
    own = run(model, features=first)[0].argmax(1)
    for _ in range(13):
        middle = (first + second) / 2
        stays = (run(model, features=middle)[0].argmax(1) == own)[:, None]
        first, second = np.where(stays, middle, first), np.where(stays, second, middle)
    samples = {"features": np.r_[normal(200, 64), first]}
    job = Job(tmp_path, model, samples, FAST, task="classify")
    results = job.optimize(facts=processor("avx512_vnni"))
    assert results["int8+recheck"].status == "rejected" and job.winner.variant.endswith("-fp32")
    leader = standings.leader([job.optimized], job.optimized.facts)
    results = job.optimize("openvino", facts=processor("avx512_vnni"), leader=leader)
    assert "int8+recheck" not in results and job.winner.variant.endswith("-fp32")
