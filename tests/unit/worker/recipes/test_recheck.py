"""A rechecked graph gives the float answer on doubtful rows, and the int8 answer on the rest."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from models import on_patches, parse, run
from onnxd.messages import Build, Bundle, Evaluate, Rehearse, Runnable, Session
from onnxd.worker.evaluate import rehearsal
from onnxd.worker.providers.compile import save_optimized
from onnxd.worker.recipes import build
from onnxd.worker.reference.probes import Reference
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch, write_batch
from rewrites import INT8_SETTINGS, tune_on
from sites import normal

pytestmark = pytest.mark.usefixtures("job_folder")


def top_lead(scores):
    return np.diff(np.sort(scores)[..., -2:])[..., 0]


def logit(chances):
    return np.log(chances / (1 - chances))


# The task, the shape of a row of x, the outputs of the product, the last node, and a row's margin.
KINDS = {
    "classes": ("classify", (64,), 20, "Identity(z)", lambda y, _: top_lead(y)),
    "softmax": ("classify", (64,), 20, "Softmax(z)", lambda y, _: top_lead(np.log(y))),
    "lone": ("classify", (64,), 20, "ReduceMean(z, last)", lambda y, _: abs(y[:, 0])),
    "tags": ("tag", (64,), 20, "Sigmoid(z)", lambda y, _: abs(logit(y)).min(1)),
    "entities": (
        *("tokens", (6, 64), 20, "Identity(z)"),
        lambda y, mask: np.where(mask, top_lead(y), np.inf).min(1),
    ),
    "answer": (
        *("tokens", (6, 64), 20, "ReduceMean<keepdims = 0>(z, last)"),
        lambda y, mask: top_lead(np.where(mask, y, -np.inf)),
    ),
    "passages": ("rank", (64,), 20, "ReduceMean(z, last)", lambda y, _: -y[:, 0]),
}


def feeds(rows, shape, seed):
    lengths = np.random.default_rng(seed).integers(2, 7, (rows, 1))
    return {"x": normal(rows, *shape, seed=seed), "mask": (np.arange(6) < lengths).astype(np.int64)}


def build_graphs(model, by_row, **int8_settings):
    """The int8 graph and the rechecked one, and the rehearsal.

    With no judging samples, that takes the widest margin.
    """
    Path("float").mkdir()
    onnx.save(model, "float/model.onnx")
    exact = Bundle("float")
    int8 = build(Build(exact, "int8", "int8", INT8_SETTINGS | int8_settings)).bundle
    watched = build(Build(int8, "watched", "watched", {"by_row": by_row})).bundle
    judging = Evaluate(Runnable(watched, Session()), Runnable(exact, Session()))
    tuning = replace(judging, split="tune")
    rehearsed = rehearsal.rehearse(Rehearse(tuning, (judging,), may_pass_alone=False))
    settings = {"by_row": by_row, **rehearsed.settings()}
    both = build(Build(int8, "out", "recheck", settings, exact)).bundle
    return onnx.load(int8.main), onnx.load(both.main), rehearsed


def stored_type(model):
    """The type of the float branch's largest weight."""
    (choice,) = (node for node in model.graph.node if node.op_type == "If")
    branch = next(attribute.g for attribute in choice.attribute if attribute.name == "then_branch")
    return max(map(onnx.numpy_helper.to_array, branch.initializer), key=np.size).dtype


def rechecked(kind, seed, by_row=True, scale=1):
    task, shape, width, last_node, _ = KINDS[kind]
    model = parse(
        f"""(float[n, {", ".join(map(str, shape))}] x, int64[n, 6] mask) => (float[] y)
        <int64[1] last = {{-1}}> {{ z = MatMul(x, w)  y = {last_node} }}""",
        w=normal(64, width, seed=seed) / 8 * scale,
    )
    rules = Rules(task, decisive=["y"], masks={"y": "mask"} if task == "tokens" else {})
    rules.probabilities = ["y"] if kind in ("softmax", "tags") else []
    Reference([], rules).save()
    for index in range(12):
        write_batch("tune", index, Batch(feeds(8, shape, 50 + index), None, 8, np.zeros(8, int)))
    return model, *build_graphs(model, by_row)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", KINDS)
def test_just_the_close_rows_get_the_float_answer(kind, seed):
    exact, int8, both, rehearsed = rechecked(kind, seed)
    unseen = feeds(300, KINDS[kind][1], seed=7)
    expected, rounded, actual = (run(model, **unseen)[0] for model in (exact, int8, both))
    is_close = KINDS[kind][4](rounded, unseen["mask"]) < rehearsed.margin
    assert 0 < is_close.sum() < 300 and stored_type(both) == "float16"
    np.testing.assert_array_equal(actual[~is_close], rounded[~is_close])
    errors = [np.abs(y[is_close] - expected[is_close]).mean() for y in (actual, rounded)]
    assert errors[0] < errors[1] / 10
    alone = run(both, **{name: value[:1] for name, value in unseen.items()})[0]
    np.testing.assert_allclose(alone, actual[:1], atol=1e-5)


def test_the_float_branch_is_not_counted_among_the_operators():
    """Or a report would say that 24 of 12 attention blocks are fused."""
    rechecked("classes", 0)
    _, operators = save_optimized(Runnable(Bundle("out"), Session()), Bundle("saved"))
    assert operators["If"] == 1 and not operators.keys() & {"MatMul", "ScatterND"}


def test_a_batch_whose_rows_cannot_be_parted_runs_again_whole():
    exact, _, both, _ = rechecked("classes", 0, by_row=False)
    unseen = feeds(300, (64,), seed=7)
    np.testing.assert_allclose(run(both, **unseen)[0], run(exact, **unseen)[0], atol=3e-3)


@pytest.mark.parametrize(("scale", "stored"), [(1, "float16"), (1e6, "float32"), (1e-7, "float32")])
def test_the_float_weights_take_16_bits_if_they_fit(scale, stored):
    assert stored_type(rechecked("classes", 0, scale=scale)[2]) == stored


@pytest.mark.parametrize("by_row", [True, False])
def test_a_row_that_clips_inside_the_graph_gets_the_float_answer(by_row):
    """Its inputs stay in their range, but they all agree, so their sums are larger than any."""
    model = parse(
        """(float[n, 16, 6, 6] x) => (float[] y) {
        a = Conv(x, first)  r = Relu(a)  y = Conv(r, second) }""",
        first=np.abs(normal(16, 16, 1, 1)),
        second=normal(16, 16, 1, 1, seed=1),
    )
    tune_on(normal(64, 16, 6, 6))
    graphs = model, *build_graphs(model, by_row)[:2]
    x = normal(2, 16, 6, 6, seed=3).clip(-3, 3)
    x[1] = 2
    expected, rounded, actual = (run(graph, x=x)[0] for graph in graphs)
    assert np.abs(rounded[1] - expected[1]).max() > 1
    np.testing.assert_allclose(actual, [(rounded if by_row else expected)[0], expected[1]], 1e-4)


@pytest.mark.parametrize(
    "before",
    ["c = Identity(x)", "m = ReduceMean(x, last)  c = Sub(x, m)", "c = Concat<axis = 2>(x, x)"],
)
def test_a_spike_in_a_channel_of_small_units_gets_the_float_answer(before):
    units = np.array([[100], [5], [1], [0.05]], np.float32)
    model = parse(
        f"""(float[n, 4, 256] x) => (float[] y) <int64[1] last = {{-1}}> {{ {before}
        z = Div(c, units)  a = Conv(z, first)  r = Relu(a)  y = Conv(r, second) }}""",
        units=units,
        first=normal(32, 4, 5),
        second=normal(8, 32, 1, seed=1),
    )
    tune_on(normal(64, 4, 256) * units)
    graphs = model, *build_graphs(model, True, static=True)[:2]
    x = normal(2, 4, 256, seed=3).clip(-3, 3) * units
    x[1, 3, 100] = 50
    expected, rounded, actual = (run(graph, x=x)[0] for graph in graphs)
    assert np.abs(rounded[1] - expected[1]).max() > 100
    np.testing.assert_allclose(actual, [rounded[0], expected[1]], 1e-3, 1e-2)


def test_a_spike_in_integer_counts_gets_the_float_answer():
    model = parse(
        """(int32[n, 256] x) => (float[] y) <int64[1] one = {1}> { u = Unsqueeze(x, one)
        c = Cast<to = 1>(u)  a = Conv(c, first)  r = Relu(a)  y = Conv(r, second) }""",
        first=normal(32, 1, 5),
        second=normal(8, 32, 1, seed=1),
    )
    tune_on((normal(64, 256) * 300).astype(np.int32))
    graphs = model, *build_graphs(model, True, static=True)[:2]
    x = (normal(2, 256, seed=3).clip(-3, 3) * 300).astype(np.int32)
    x[1, 100] = 30_000
    expected, rounded, actual = (run(graph, x=x)[0] for graph in graphs)
    assert np.abs(rounded[1] - expected[1]).max() > 1000
    np.testing.assert_allclose(actual, [rounded[0], expected[1]], 1e-3, 1)


def test_the_margin_widens_for_rows_that_near_a_limit():
    """The rehearsal must count the very rows that the graph runs again."""
    model = parse(
        """(float[n, 16, 6, 6] x) => (float[] y) {
        a = Conv(x, first)  r = Relu(a)  b = Conv(r, second)  y = Flatten(b) }""",
        first=normal(16, 16, 1, 1),
        second=normal(20, 16, 6, 6, seed=1),
    )
    tune_on(normal(64, 16, 6, 6))
    Reference([], Rules("classify", decisive=["y"])).save()
    usual = normal(300, 16, 6, 6, seed=3).clip(-3, 3)
    dim = usual * np.float32(0.81)
    write_batch("judge", 0, Batch({"x": dim}, None, 300))
    int8, both, rehearsed = build_graphs(model, by_row=True)

    def run_both(x):
        """Whether each row runs again, and its lead as a multiple of the margin."""
        rounded, actual = (run(graph, x=x)[0] for graph in (int8, both))
        return (rounded != actual).any(1), top_lead(rounded) / rehearsed.margin

    runs_again, leads = run_both(usual)
    assert runs_again[leads < 1].all() and runs_again[leads > 1].mean() < 0.05
    runs_again, leads = run_both(dim)
    # A few dim rows are past the limit, and run again whatever their lead.
    assert runs_again[(leads > 1) & (leads < 2)].mean() > 3 * runs_again[leads > 4].mean()
    assert runs_again.mean() == pytest.approx(rehearsed.share, abs=0.01)


@pytest.mark.parametrize("by_row", [True, False])
@pytest.mark.parametrize("positions", [(2000,), (40, 50)])
def test_noise_that_clips_in_a_single_channel_gets_the_float_answer(positions, by_row):
    """One filter takes the difference of neighbours, which is small in every smooth sample."""
    filters = np.abs(normal(32, 1, 2)) * np.resize([1, -1], 32)[:, None, None].astype("f")
    filters[0] = [1, -1]
    ones = [1] * (len(positions) - 1)
    model = parse(
        f"""(float[n, 1, {", ".join(map(str, positions))}] x) => (float[] y) {{
        a = Conv(x, first)  r = Relu(a)  y = Conv(r, second) }}""",
        first=filters.reshape(32, 1, *ones, 2),
        second=normal(8, 32, *ones, 1, seed=1)
        * np.r_[20, np.ones(31)].astype("f").reshape(32, *ones, 1),
    )
    waves = np.sin(np.arange(2000) / 8 + normal(66, 1)).astype("f").reshape(66, 1, *positions)
    tune_on(waves[2:])
    graphs = model, *build_graphs(model, by_row, static=True)[:2]
    np.testing.assert_array_equal(*(run(graph, x=waves[:2])[0] for graph in graphs[1:]))
    noisy = (waves[:2] * 0.6 + normal(2, 1, *positions, seed=3) * 0.4).clip(-1, 1)
    expected, rounded, actual = (run(graph, x=noisy)[0] for graph in graphs)
    assert np.linalg.norm(rounded - expected) > 0.1 * np.linalg.norm(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("by_row", [True, False])
@pytest.mark.parametrize("between", ["Relu", "Identity"])
def test_a_row_too_faint_for_the_scales_gets_the_float_answer(between, by_row):
    model = parse(
        f"""(float[n, 16, 6, 6] x) => (float[] y) {{
        a = Conv(x, first)  r = {between}(a)  y = Conv(r, second) }}""",
        first=normal(16, 16, 1, 1),
        second=normal(16, 16, 1, 1, seed=1),
    )
    tune_on(normal(64, 16, 6, 6))
    graphs = model, *build_graphs(model, by_row)[:2]
    usual = normal(2, 16, 6, 6, seed=3).clip(-3, 3)
    np.testing.assert_array_equal(*(run(graph, x=usual)[0] for graph in graphs[1:]))
    expected, rounded, actual = (run(graph, x=usual / 50)[0] for graph in graphs)
    assert np.linalg.norm(rounded - expected) > 0.2 * np.linalg.norm(expected)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


@pytest.mark.parametrize("by_row", [True, False])
@pytest.mark.parametrize("width", [32, 1024], ids=["int8 patches", "float patches"])
def test_faint_patches_get_the_float_answer_though_they_are_not_rounded(width, by_row):
    """A layer norm brings them back to size, so no later activation is faint."""
    model = on_patches(
        "normed = LayerNormalization(patches, gain)  y = MatMul(normed, w)",
        gain=np.ones(32, "f"),
        w=normal(32, width, seed=1),
    )
    tune_on(normal(64, 1, 16, 16))
    graphs = model, *build_graphs(model, by_row, static=True)[:2]
    usual = normal(2, 1, 16, 16, seed=3).clip(-3, 3)
    np.testing.assert_array_equal(*(run(graph, x=usual)[0] for graph in graphs[1:]))
    expected, rounded, actual = (run(graph, x=usual / 5)[0] for graph in graphs)
    assert np.abs(actual - expected).max() < np.abs(rounded - expected).max() / 10
