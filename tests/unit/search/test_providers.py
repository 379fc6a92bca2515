"""How a provider's search depends on the processor, the model and the other providers."""

from dataclasses import replace

import pytest

from jobs import FACTS, Job, processor
from models import confident_samples, parse, perceptron
from onnxd import messages as m
from onnxd.catalog.providers import PROVIDERS
from onnxd.jobs import standings
from onnxd.search.target import Leader
from sites import normal

# The baseline of a `Job` takes 100 ms.
SAMPLES = confident_samples(perceptron(), 130)


def built(job):
    return {request.recipe for request in job.requests if isinstance(request, m.Build)}


@pytest.mark.parametrize(
    ("leader_ms", "features", "skipped"),
    [(20, (), "search"), (35, (), "int8"), (50, (), None), (25, ("avx512_vnni",), None)],
)
def test_a_search_ends_once_int8_could_not_catch_the_leader(tmp_path, leader_ms, features, skipped):
    job = Job(tmp_path, perceptron(), SAMPLES)
    results = job.optimize("openvino", facts=processor(*features), leader=Leader("cpu", leader_ms))
    assert ("int8" in built(job)) == (skipped is None) and job.winner.variant == "baseline"
    if skipped:
        assert "× as long as the winner on cpu" in results[skipped].reason


@pytest.mark.parametrize(("tokens", "is_searched"), [(25, False), (128, True), (0, True)])
def test_openvino_is_not_searched_behind_a_leader_on_short_texts(tmp_path, tokens, is_searched):
    job = Job(tmp_path, perceptron(), SAMPLES)
    assert job.prepared.exported.sample_size == next(iter(SAMPLES.values()))[0].size
    with_export(job, attention_blocks=1, sample_size=tokens)
    job.optimize("openvino", facts=processor("avx512_vnni"), leader=Leader("cpu", 40))
    assert ("int8" in built(job)) == is_searched


def test_a_thorough_search_goes_on_behind_a_leader(tmp_path):
    job = Job(tmp_path, perceptron(), SAMPLES, effort="thorough")
    job.optimize("openvino", leader=Leader("cpu", 1))
    assert "int8" in built(job)


@pytest.mark.parametrize(("leader_ms", "winner"), [(75, "baseline"), (95, "sliced")])
def test_only_a_contender_may_add_a_copy_of_the_weights(tmp_path, leader_ms, winner):
    first_row = parse(
        """(float[n, 2, 800] x) => (float[n, 800] y) <int64 zero = {0}> {
        wide = MatMul(x, w)  y = Gather<axis = 1>(wide, zero) }""",
        w=normal(800, 800),
    )
    job = Job(tmp_path, first_row, speeds={"sliced": 1.15})
    results = job.optimize("openvino", leader=Leader("cpu", leader_ms))
    assert job.winner.variant == winner
    assert ("third copy" in results["sliced"].reason) == (winner == "baseline")


def test_bfloat16_needs_the_processor_and_the_samples(tmp_path):
    job = Job(tmp_path / "samples", perceptron(), SAMPLES, int8=False)
    assert "bf16" not in job.optimize("openvino", facts=processor("avx512_vnni"))
    job = Job(tmp_path / "more", perceptron(), SAMPLES, int8=False)
    job.optimize("openvino", facts=processor("avx512_bf16"))
    *_, trial = (request for request in job.requests if isinstance(request, m.Trial))
    assert trial.model.session.provider_options["INFERENCE_PRECISION_HINT"] == "bf16"
    assert trial.model.session.requires == {"cpu_features": {"avx512_bf16": True}}
    assert trial.tolerance.limit == job.options.tolerance.float16
    results = Job(tmp_path / "none", perceptron()).optimize(
        "openvino", facts=processor("avx512_bf16")
    )
    assert results["bf16"].status == "skipped" and "real samples" in results["bf16"].reason


def test_a_graph_is_lowered_for_an_older_runtime(tmp_path):
    job = Job(tmp_path, perceptron(opset=26, ir=13), effort="quick")
    job.optimize(facts=replace(FACTS, opset=21, ir_version=10))
    assert built(job) == {"lowered"} and job.winner


def with_export(job, **changes):
    exported = replace(job.prepared.exported, **changes)
    job.prepared, job.requests = replace(job.prepared, exported=exported), []


@pytest.mark.parametrize("provider", ["tensorrt", "openvino"])
@pytest.mark.parametrize("task", ["generate", "transcribe"])
def test_a_generator_is_skipped_before_any_work(tmp_path, provider, task):
    job = Job(tmp_path, perceptron())
    with_export(job, task=m.ChosenTask(task, ""))
    (result,) = job.optimize(provider).values()
    assert result.status == "skipped" and "generator" in result.reason and not job.requests


def test_float32_attention_on_the_cpu_is_never_silent_on_a_gpu(tmp_path, monkeypatch):
    monkeypatch.setitem(PROVIDERS, "cpu", replace(PROVIDERS["cpu"], on_gpu=True))
    monkeypatch.setattr("onnxd.worker.sessions.gpu_of", lambda session: None)
    job = Job(tmp_path, perceptron(), effort="quick")
    with_export(job, operators={"GroupQueryAttention": 1})
    job.optimize()
    assert job.winner.reason.endswith("this artifact attends on the CPU")


@pytest.mark.parametrize(("speed", "expected_ms"), [(2, 50), (1.02, 100), (0.5, 200)])
def test_a_later_winner_passes_the_first_only_by_more_than_noise(tmp_path, speed, expected_ms):
    job, winners = Job(tmp_path, perceptron(), effort="quick"), []
    for provider in ("cpu", "openvino"):
        job.optimize(provider, facts=processor())
        winners.append(job.optimized)
    winners[1] = replace(winners[1], p50_ms=1)  # As if the machine had been idle only then.
    assert standings.leader(winners, processor()) == Leader("openvino", 1)
    assert standings.leader(winners, replace(FACTS, hardware={"name": "a GPU"})) is None
    job.speeds = {"openvino": speed}
    (placed,) = standings.race(job.stages, job.options, job.prepared.exported, winners)
    assert (placed.provider, placed.p50_ms) == ("openvino", expected_ms)
    winners[1] = replace(winners[1], p50_ms=250)
    assert not list(standings.race(job.stages, job.options, job.prepared.exported, winners))


@pytest.mark.parametrize("provider", ["cpu", "openvino"])
@pytest.mark.parametrize(
    ("plain_gain", "gain", "piece"), [(1, 1.2, 32), (1, 0.99, 32), (1, 0.9, 0), (0.5, 1.2, 0)]
)
def test_streams_are_used_only_where_they_are_no_slower(
    tmp_path, monkeypatch, provider, plain_gain, gain, piece
):
    monkeypatch.setattr("onnxd.search.streams._STREAMED_MODEL_BYTES", range(1 << 30))
    job = Job(tmp_path, perceptron())
    job.options, run = job.options.model_copy(update={"threads": 2}), job.run

    def with_gain(request, invocation):
        if not (isinstance(request, m.Benchmark) and request.rows_per_core):
            return run(request, invocation)
        (timing,) = job.work(replace(request, seconds=0.01)).timings
        return m.Benchmarked(
            (replace(timing, speedup=gain if job.stages.place.variant else plain_gain),)
        )

    job.run = with_gain
    job.optimize(provider)
    assert job.optimized.artifacts[provider].session.piece == piece
    # Slow streams would make every candidate lose to the baseline, which is timed without them.
    trials = (request for request in job.requests if isinstance(request, m.Trial))
    assert {trial.model.session.piece for trial in trials} == {32 if plain_gain == 1 else 0}


@pytest.mark.parametrize(("leader_ms", "is_timed"), [(20, False), (100, True)])
def test_a_baseline_far_behind_keeps_its_leaders_streams(
    tmp_path, monkeypatch, leader_ms, is_timed
):
    monkeypatch.setattr("onnxd.search.streams._STREAMED_MODEL_BYTES", range(1 << 30))
    job = Job(tmp_path, perceptron())
    job.options = job.options.model_copy(update={"threads": 2})
    job.optimize("openvino", leader=Leader("cpu", leader_ms, has_streams=True))
    assert job.optimized.artifacts["openvino"].session.piece == 32
    assert any(getattr(request, "rows_per_core", 0) for request in job.requests) == is_timed
    assert job.winner.baseline_operators == job.winner.operators != []


@pytest.mark.parametrize(("alone", "expected_ms"), [(1, 80), (0.5, 200)])
def test_batches_decide_a_close_race(tmp_path, alone, expected_ms):
    job, winners = Job(tmp_path, perceptron(), SAMPLES, effort="quick"), []
    for provider in ("cpu", "openvino"):
        job.optimize(provider, facts=processor())
        winners.append(job.optimized)
    run = job.run

    def faster_in_batches(request, invocation):
        (timing,) = job.work(request).timings
        job.speeds = {"openvino": {1: alone, 4: 1.25**2}[timing.batch]}
        return run(request, invocation)

    job.run = faster_in_batches
    (placed,) = standings.race(job.stages, job.options, job.prepared.exported, winners)
    assert placed.p50_ms == pytest.approx(expected_ms)


@pytest.mark.parametrize(("shares", "expected_ms"), [((0.05, 0.05), 50), ((0, 0.5), 75)])
def test_a_race_counts_rechecks_by_their_known_share(tmp_path, shares, expected_ms):
    job, winners = Job(tmp_path, perceptron(), effort="quick"), []
    for provider, share in zip(("cpu", "openvino"), shares, strict=True):
        job.optimize(provider, facts=processor())
        row = replace(job.winner, metrics=(m.Measurement("recheck_share", 500, share),))
        winners.append(replace(job.optimized, results=(row,)))
    job.speeds, run = {"openvino": 2}, job.run

    def slow_in_total(request, invocation):
        """As if the few rows of the race had held many of OpenVINO's rechecks."""
        (timing,) = run(request, invocation).timings
        return m.Benchmarked((replace(timing, speedup=0.5),))

    job.run = slow_in_total
    (placed,) = standings.race(job.stages, job.options, job.prepared.exported, winners)
    assert placed.p50_ms == pytest.approx(expected_ms)
