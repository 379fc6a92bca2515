"""Which candidates are tried, and which one wins."""

from dataclasses import replace

import numpy as np
import onnx
import onnx_ir
import pytest

import onnxd
from jobs import Job, stored_plan
from models import confident_samples, parse, perceptron, run
from onnxd import messages as m
from onnxd.catalog.providers import PROVIDERS
from onnxd.config.effort import EFFORTS
from onnxd.worker import sessions
from onnxd.worker.recipes import Additions
from onnxd.worker.reference.probes import Probe, Reference
from onnxd.worker.reference.tolerance import MismatchError, Rules
from sites import assert_close, normal

LEVELS = ["level-extended", "level-basic", "level-disabled"]
FIRST_ROW = parse(
    """(float[n, 6, 8] x) => (float[n, 8] y) <int64 zero = {0}> {
    wide = MatMul(x, w)  y = Gather<axis = 1>(wide, zero) }""",
    w=normal(8, 8),
)
CONVOLUTION = parse(
    "(float[n, 4, 8, 8] x) => (float[n, 4, 6, 6] y) { y = Conv(x, k) }", k=normal(4, 4, 3, 3)
)


def statuses(results):
    return {name: row.status for name, row in results.items()}


def test_the_fastest_candidate_wins_and_each_other_says_why(tmp_path):
    job = Job(tmp_path, FIRST_ROW, speeds={"sliced": 2, "level-basic": 1.2})
    results = job.optimize()
    assert list(results) == ["baseline", "fused", "sliced", "int8", *LEVELS]
    assert (job.winner.variant, job.winner.reason) == ("sliced", "2.00× as fast as the baseline")
    assert results["level-basic"].reason == "not faster than sliced"
    assert results["level-extended"].reason == results["baseline"].reason == "no gain"
    assert "drop 125 or more as net.npz" in results["int8"].reason
    assert list(job.optimized.artifacts) == ["cpu"]


def test_the_losers_leave_the_disk_once_there_is_a_winner(tmp_path):
    job = Job(tmp_path, FIRST_ROW, speeds={"sliced": 2})
    assert job.optimize()["level-basic"].status == "passed"
    assert not list(job.folder.glob("work/**/level-*"))
    assert (job.folder / m.VERSION / "cpu/model.onnx").exists()


@pytest.mark.parametrize("speed", [0.5, 1, 1.04])
def test_a_gain_within_the_noise_leaves_the_baseline(tmp_path, speed):
    job = Job(tmp_path, FIRST_ROW, speeds={"sliced": speed})
    assert job.optimize()["sliced"].status == "passed"
    assert (job.winner.variant, job.winner.reason) == ("baseline", "no gain")


def test_a_gain_that_the_final_timing_does_not_repeat_is_withdrawn(tmp_path):
    job = Job(tmp_path, FIRST_ROW, speeds={"sliced": 2, "level-basic": 1.5})
    job.final = {"sliced": 1.0}
    assert job.optimize()["sliced"].reason == "no gain" and job.winner.variant == "level-basic"
    assert job.optimized.artifacts["cpu"].variant == "level-basic"


def test_only_candidates_that_are_too_close_are_timed_again(tmp_path):
    job = Job(tmp_path, FIRST_ROW, speeds={"sliced": 2, "level-basic": 1.99, "level-extended": 1.5})
    job.optimize()
    (again,) = [request for request in job.requests if isinstance(request, m.Benchmark)]
    names = [model.bundle.main.parent.name for model in again.candidates]
    assert names == ["sliced", "level-basic"]


def test_a_fast_candidate_with_other_answers_never_wins(tmp_path, monkeypatch):
    def spoil(model, request):
        weight = model.graph.initializers["w"]
        weight.const_value = type(weight.const_value)(
            onnx.numpy_helper.from_array(normal(8, 8) * 2)
        )
        return model, {}

    monkeypatch.setattr("onnxd.worker.recipes.slicing.push_slices", spoil)
    job = Job(tmp_path, FIRST_ROW, speeds={"sliced": 9})
    sliced = job.optimize()["sliced"]
    assert sliced.status == "rejected" and "is off by" in sliced.reason
    assert job.winner.variant == "baseline"


def test_no_candidate_starts_once_the_time_is_spent(tmp_path, monkeypatch):
    monkeypatch.setitem(EFFORTS, "standard", replace(EFFORTS["standard"], search=1e-9))
    results = Job(tmp_path, FIRST_ROW, speeds={"sliced": 2}).optimize()
    assert results["baseline"].status == "published" and "was spent" in results["sliced"].reason


@pytest.mark.parametrize(("speed", "tried"), [(2, {"sliced", "search"}), (1, {"sliced", *LEVELS})])
def test_the_last_winner_spares_the_search_only_while_it_gains(tmp_path, speed, tried):
    last = stored_plan("sliced")
    results = Job(tmp_path, FIRST_ROW, speeds={"sliced": speed}).optimize(last_winner=last)
    assert results.keys() & {"sliced", "search", *LEVELS} == tried


@pytest.mark.parametrize(
    "last",
    [
        {"name": "gone", "steps": [{"recipe": "int4-blocks", "settings": {}}], "session": {}},
        {"name": "gone", "steps": [], "session": {"optimization": "basic"}},
        {"choices": [{"recipe": "int4-blocks", "label": "gone", "rewrites": True}]},
    ],
)
def test_a_last_winner_from_an_older_release_is_searched_afresh(tmp_path, last):
    job = Job(tmp_path, FIRST_ROW, speeds={"sliced": 2})
    results = job.optimize(last_winner=last)
    assert job.winner.variant == "sliced" and not results.keys() & {"gone", "search"}


def assert_only_timed(job, results, speeds):
    assert [results[name].speedup for name in LEVELS] == speeds
    for name in LEVELS:
        assert results[name].status == "skipped" and "timed only" in results[name].reason
    assert not list(job.folder.glob("work/**/level-*"))
    # Losers are deleted, so the disk alone cannot show that no level was saved.
    saved = [request.folder for request in job.requests if isinstance(request, m.Trial)]
    assert saved and not any("level-" in folder for folder in saved)


def test_levels_are_timed_although_the_time_is_spent(tmp_path, monkeypatch):
    monkeypatch.setitem(EFFORTS, "standard", replace(EFFORTS["standard"], search=1e-9))
    job = Job(tmp_path, FIRST_ROW, speeds={"level-basic": 2, "level-disabled": 0.5})
    assert_only_timed(job, job.optimize(), [1, 2, 0.5])
    timed = [request for request in job.requests if isinstance(request, m.Benchmark)]
    levels = [request.candidates[0].session.optimization for request in timed]
    assert levels == ["extended", "basic", "disabled"] and job.winner.variant == "baseline"
    assert job.work(replace(timed[0], seconds=0.01)).timings[0].speedup


def test_levels_are_timed_although_int8_is_far_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxd.search.search._SMALL_MODEL_BYTES", 0)
    job = Job(tmp_path, perceptron(), confident_samples(perceptron(), 130), {"int8": 2})
    assert_only_timed(job, job.optimize(), [1, 1, 1])
    assert job.winner.variant == "int8+recheck"


def test_a_build_may_add_a_graph_and_settings(tmp_path, monkeypatch):
    def add_graph(model, request):
        session = m.SessionChanges(config={"session.disable_prepacking": "1"})
        return model, {}, Additions({"extra.onnx": onnx_ir.from_proto(CONVOLUTION)}, session)

    monkeypatch.setattr("onnxd.worker.recipes.slicing.push_slices", add_graph)
    job = Job(tmp_path, FIRST_ROW, speeds={"sliced": 2})
    job.optimize()
    artifact = job.optimized.artifacts["cpu"]
    assert artifact.graphs == ("model.onnx", "extra.onnx")
    assert artifact.session.config["session.disable_prepacking"] == "1"
    assert (job.folder / m.VERSION / "cpu/extra.onnx").exists()


@pytest.mark.parametrize(
    "change", [{"companions": ("../run.py",)}, {"folder": "other"}, {"libraries": ("a.so",)}]
)
def test_a_build_that_names_other_files_fails(tmp_path, change):
    job = Job(tmp_path, FIRST_ROW, speeds={"sliced": 2})
    work = job.work

    def with_changed_bundle(request):
        outcome = work(request)
        if isinstance(outcome, m.Built):
            return replace(outcome, bundle=replace(outcome.bundle, **change))
        return outcome

    job.work = with_changed_bundle
    assert job.optimize()["sliced"].status == "failed" and job.winner.variant == "baseline"


def test_a_float_tolerance_that_equals_the_quantized_one_is_not_taken_for_it():
    probe = Probe({"x": normal(1)}, {"y": np.array([False])})
    reference = Reference([], Rules(), missing=[probe])

    def gives_nan(feeds):
        return {"y": np.array([np.nan])}

    assert reference.verify(gives_nan, m.Tolerance(m.QUANTIZED_TOLERANCE.limit)) == {}
    with pytest.raises(MismatchError, match="NaN"):
        reference.verify(gives_nan, m.QUANTIZED_TOLERANCE)


def test_the_last_winners_int8_is_not_published_without_samples(tmp_path):
    first = Job(tmp_path / "a", perceptron(), confident_samples(perceptron(), 130), {"int8": 2})
    first.optimize()
    second = Job(tmp_path / "b", perceptron(), speeds={"int8": 2})
    assert second.optimize(last_winner=first.winner.recipe)["int8"].status == "skipped"
    assert (first.winner.variant, second.winner.variant) == ("int8+recheck", "baseline")


BRANCHES = parse(
    """(float[n, 64] x, bool flag) => (float[n, 64] y) { y = If(flag) <
    then_branch = first () => (float[n, 64] p) { p = MatMul(x, a) },
    else_branch = second () => (float[n, 64] q) { q = MatMul(x, b) }> }""",
    a=normal(64, 64),
    b=normal(64, 64, seed=1),
)
QUANTIZED = parse(
    """(float[n, 32] x) => (float[n, 16] y) <float step = {0.02}, uint8 zero = {128}> {
    q = QuantizeLinear(x, step, zero)  d = DequantizeLinear(q, step, zero)
    w = DequantizeLinear(whole, step)  y = MatMul(d, w) }""",
    whole=(normal(32, 16) * 40).astype(np.int8),
)


@pytest.mark.parametrize(
    ("model", "samples", "options", "reasons"),
    [
        (BRANCHES, {"x": normal(130, 64), "flag": True}, {}, {"int8": "outside control flow"}),
        (perceptron(kind="float16"), None, {}, dict.fromkeys(["fp16", "int8"], "half precision")),
        (QUANTIZED, None, {}, {"int8": "already quantized"}),
        (
            perceptron(),
            {"x": np.tile(normal(20, 32), (10, 1))},
            {},
            {"int8": "20 distinct samples"},
        ),
        (perceptron(), {"x": normal(130, 32)}, {"int8": False}, {"int8": "int8 = false"}),
    ],
)
def test_lower_precision_is_withheld_where_it_cannot_help(
    tmp_path, model, samples, options, reasons
):
    results = Job(tmp_path, model, samples, {"int8": 2, "fp16": 2}, **options).optimize()
    lower = {name: row for name, row in results.items() if "int8" in name or "fp16" in name}
    assert statuses(lower) == dict.fromkeys(reasons, "skipped")
    assert all(words in results[name].reason for name, words in reasons.items())


def test_the_cpu_gets_no_fp16_although_it_would_hide_an_overflow(tmp_path):
    job = Job(tmp_path, perceptron(), speeds={"fp16": 2}, keep="passed")
    job.optimize()
    variants = sorted(artifact.variant for artifact in job.optimized.artifacts.values())
    assert variants == sorted(["baseline", *LEVELS])


def test_int8_that_is_slower_is_not_even_judged(tmp_path):
    job = Job(tmp_path, CONVOLUTION, {"x": normal(130, 4, 8, 8)}, {"int8": 0.5}, task="regress")
    assert "too slow to win" in job.optimize()["int8+recheck-range"].reason
    assert job.winner.variant == "baseline"


def test_no_recheck_is_built_if_plain_int8_is_too_slow(tmp_path):
    job = Job(tmp_path, perceptron(), {"features": normal(500, 32)}, {"int8": 0.5}, task="classify")
    results = job.optimize()
    assert "too slow to win" in results["int8"].reason and job.winner.variant == "baseline"
    assert not any("recheck" in name for name in results)


def test_int8_does_not_saturate(tmp_path):
    model = parse(
        "(float[n, 256] x) => (float[n, 16] totals) { g = Sigmoid(x)  totals = MatMul(g, w) }",
        w=np.random.default_rng(0).uniform(0.5, 1, (256, 16)).astype("f"),
    )
    job = Job(tmp_path, model, {"x": normal(130, 256) + 3}, {"int8": 2}, task="embed")
    assert job.optimize()["int8"].status == "published"
    published = onnxd.load(job.folder / m.VERSION, "cpu")
    for x in (normal(1, 256) + 5, normal(8, 256)):
        assert_close(published.run({"x": x})["totals"], run(model, x=x)[0], 0.01)


def test_cuda_keeps_each_setting_that_gains(tmp_path, monkeypatch):
    """The plan for CUDA, with every session opened on the CPU."""
    opened = sessions.open_model

    def on_cpu(path, session, options=None):
        return opened(path, replace(session, provider_options={}, pinned=False), options)

    monkeypatch.setattr(sessions, "open_model", on_cpu)
    monkeypatch.setattr("onnxd.worker.verify.trial._misplaced", lambda *_: None)
    monkeypatch.setitem(PROVIDERS, "cpu", replace(PROVIDERS["cuda"], name=m.CPU, on_gpu=False))
    job = Job(tmp_path, CONVOLUTION, speeds={"fp16": 2, "nhwc": 1.5, "conv-bias": 0.9})
    job.run = lambda request, invocation, run=job.run: (
        m.Proof({}, (job._timing(job.stages.place.variant),))
        if isinstance(request, m.Prove)
        else run(request, invocation)
    )
    tried = [
        f"fp16+{options}cuda-graph"
        for options in ("", "nhwc+", "nhwc+conv-bias+", "nhwc+conv-heuristic+")
    ]
    assert list(job.optimize()) == ["baseline", "fused", *tried, *LEVELS]
    session = job.optimized.artifacts["cpu"].session
    assert session.pinned and session.provider_options.keys() >= {
        "enable_cuda_graph",
        "prefer_nhwc",
    }
