"""int8 convolutions, against the float32 graph."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from models import on_patches, parse, run
from onnxd.messages import Build, Bundle
from onnxd.worker.recipes import build
from rewrites import INT8_SETTINGS, rewritten, tune_on
from sites import assert_close, normal

pytestmark = pytest.mark.usefixtures("job_folder")


def residual_network(seed):
    uneven = np.exp(normal(16, 1, 1, 1, seed=seed))
    return parse(
        """(float[n, 3, 12, 12] x) => (float[n, 16, 6, 6] y) {
        a = Conv<pads = [1, 1, 1, 1]>(x, k1, b1)  ar = Relu(a)
        p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(ar)
        b = Conv<pads = [1, 1, 1, 1]>(p, k2)  br = Relu(b)  c = Conv(br, k3, b1)
        s = Add(c, p)  sr = Relu(s)  y = Conv<group = 16, pads = [1, 1, 1, 1]>(sr, k4) }""",
        k1=normal(16, 3, 3, 3, seed=seed) / 5,
        k2=normal(16, 16, 3, 3, seed=seed + 1) / 12 * uneven,
        k3=normal(16, 16, 1, 1, seed=seed + 2) / 4 / uneven.reshape(1, 16, 1, 1),
        k4=normal(16, 1, 3, 3, seed=seed + 3),
        b1=normal(16, seed=seed + 4) / 4,
    )


@pytest.mark.parametrize("calibration", ["mse", "minmax"])
@pytest.mark.parametrize("seed", range(3))
def test_int8_convolutions_are_close_and_closer_with_layers_in_float(seed, calibration):
    model, x = residual_network(seed), normal(8, 3, 12, 12, seed=9)
    tune_on(normal(64, 3, 12, 12))
    errors = []
    for kept in ([], [0, 1, 3]):
        settings = INT8_SETTINGS | {"calibration": calibration, "float_layers": kept}
        quantized, facts = rewritten(model, "int8", **settings)
        assert facts["int8_layers"] == 4 - len(kept)
        (actual,), (expected,) = run(quantized, x=x), run(model, x=x)
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    assert errors[1] < errors[0] < 0.05


def two_convolutions(sizes):
    """The first passes each channel on at its size, and the second undoes that size."""
    return parse(
        """(float[n, 32, h, w] x) => (float[] y) {
        a = Conv(x, first)  r = Relu(a)  y = Conv(r, second) }""",
        first=np.diag(sizes).astype("f")[..., None, None],
        second=(normal(8, 32) / sizes).astype("f")[..., None, None],
    )


@pytest.mark.parametrize("seed", range(3))
def test_a_channel_that_is_always_small_gets_the_whole_scale(seed):
    model = two_convolutions(np.r_[30, np.ones(31)])
    tune_on(normal(32, 32, 12, 12, seed=seed))
    int8, x = rewritten(model, "int8", **INT8_SETTINGS)[0], normal(8, 32, 12, 12, seed=9)
    assert_close(run(int8, x=x)[0], run(model, x=x)[0], 0.04)


@pytest.mark.parametrize("seed", range(3))
def test_a_channel_that_no_sample_has_excited_does_not_clip(seed):
    """As in a classifier's last layer, where each photo excites a few channels of its own."""
    model, x = two_convolutions(np.ones(32)), np.abs(normal(32, 32, 2, 2, seed=seed)) / 4
    x[np.arange(32), np.arange(32)] += 8
    tune_on(x[:16])
    int8, _ = rewritten(model, "int8", **INT8_SETTINGS | {"calibration": "minmax"})
    x = x[16:] * 0.8  # So that the outputs stay in their range.
    assert_close(run(int8, x=x)[0], run(model, x=x)[0], 0.1)


@pytest.mark.parametrize("seed", range(3))
def test_an_addend_far_below_zero_does_not_coarsen_the_sum(seed):
    """One channel of the shortcut is switched off by a large negative bias."""
    model = parse(
        """(float[n, 16, 8, 8] x) => (float[] y) {
        a = Conv(x, main)  b = Conv(x, shortcut, off)  s = Add(a, b)  y = Relu(s) }""",
        main=normal(16, 16, 1, 1, seed=seed) / 4,
        shortcut=normal(16, 16, 1, 1, seed=seed + 1) / 4,
        off=np.r_[-200, np.zeros(15)].astype("f"),
    )
    tune_on(normal(32, 16, 8, 8))
    int8, x = rewritten(model, "int8", **INT8_SETTINGS)[0], normal(8, 16, 8, 8, seed=9)
    assert_close(run(int8, x=x)[0], run(model, x=x)[0], 0.03)


@pytest.mark.parametrize("seed", range(3))
def test_an_engine_that_fuses_a_residual_sum_gets_one_addend_unrounded(seed):
    model, x = residual_network(seed), normal(8, 3, 12, 12, seed=9)
    tune_on(normal(64, 3, 12, 12))
    _, apart = rewritten(model, "int8", **INT8_SETTINGS)
    fused, facts = rewritten(model, "int8", **INT8_SETTINGS, static=True)
    assert facts["static_scales"] == apart["static_scales"] - 1
    assert_close(run(fused, x=x)[0], run(model, x=x)[0], 0.05)


@pytest.mark.parametrize(("width", "int8_layers"), [(32, 2), (1024, 1)])
def test_convolutions_with_little_of_the_work_stay_in_float(width, int8_layers):
    model = on_patches("y = MatMul(patches, w)", w=normal(32, width, seed=1))
    tune_on(normal(64, 1, 16, 16))
    int8, facts = rewritten(model, "int8", **INT8_SETTINGS)
    assert facts["int8_layers"] == int8_layers
    dark = normal(4, 1, 16, 16, seed=9) / 100
    (actual,), (expected,) = run(int8, x=dark), run(model, x=dark)
    assert (np.linalg.norm(actual - expected) < 0.03 * np.linalg.norm(expected)) == (width > 32)


@pytest.mark.parametrize("seed", range(2))
def test_an_engine_that_writes_floats_leaves_patches_unrounded(seed):
    model = on_patches("", "float[n, 16, 32] patches", channels=3, seed=seed)
    tune_on(normal(64, 3, 16, 16))
    x = normal(4, 3, 16, 16, seed=9)
    for static, static_scales in ((False, 2), (True, 1)):
        int8, facts = rewritten(model, "int8", **INT8_SETTINGS, static=static)
        assert facts["static_scales"] == static_scales
        assert_close(run(int8, x=x)[0], run(model, x=x)[0], 0.03)


@pytest.mark.parametrize("positions", [(40,), (6, 6)])
@pytest.mark.parametrize(("groups", "filters"), [(1, 8), (4, 8), (16, 16), (16, 32)])
@pytest.mark.parametrize("activation", ["Relu", "HardSwish"])
def test_small_channels_keep_their_detail_for_any_reader(activation, groups, filters, positions):
    """As in a MobileNet, whose depthwise filters make up for the sizes of their channels."""
    sizes, ones = np.tile(np.array([60, 1, 2, 1], "f"), 4), [1] * len(positions)
    read = sizes.reshape(groups, -1).repeat(filters // groups, axis=0)
    model = parse(
        f"""(float[n, 16, {", ".join(map(str, positions))}] x) => (float[] y) {{
        a = Conv(x, first)  h = {activation}(a)  y = Conv<group = {groups}>(h, second) }}""",
        first=np.diag(sizes).reshape(16, 16, *ones),
        second=(normal(*read.shape, seed=groups) / read).reshape(*read.shape, *ones),
    )
    tune_on(normal(128, 16, *positions))
    int8, _ = rewritten(model, "int8", **INT8_SETTINGS, static=True)
    x = normal(8, 16, *positions, seed=9)
    assert_close(run(int8, x=x)[0], run(model, x=x)[0], 0.04)


def with_few_positions(activation):
    """Tuned on samples that each excite one channel, as a classifier's photos do."""
    identity = np.eye(32, dtype="f")[..., None, None]
    model = parse(
        f"""(float[n, 32, 2, 2] x) => (float[] y) <float low = {{0}}, float high = {{6}}> {{
        a = Conv(x, first)  r = {activation}  y = Conv(r, second) }}""",
        first=np.concatenate([identity[:-1], np.ones((1, 32, 1, 1), "f")]),
        second=identity,
    )
    x = np.zeros((32, 32, 2, 2), "f")
    x[np.arange(32), np.arange(32)] = 8
    tune_on(x)
    return model, rewritten(model, "int8", **INT8_SETTINGS, static=True)[0], x


def test_a_late_layer_does_not_clip_a_little_past_its_highest_sample():
    model, int8, x = with_few_positions("Relu(a)")
    both = x[:8] * 0.7 + x[8:16] * 0.7
    assert run(model, x=both)[0].max() > 1.3 * run(model, x=x)[0].max()
    assert_close(run(int8, x=both)[0], run(model, x=both)[0], 0.02)


def test_a_scale_ends_where_its_clip_does():
    """Or ONNX Runtime would leave the convolution in float32, which makes a MobileNet 6× slower."""
    _, int8, _ = with_few_positions("Clip(a, low, high)")
    (scale,) = (node.input[1] for node in int8.graph.node if node.input[0] == "r")
    weights = {w.name: onnx.numpy_helper.to_array(w) for w in int8.graph.initializer}
    assert 255 * weights[scale] == pytest.approx(6)


def test_an_engine_that_writes_floats_leaves_the_last_sum_unrounded():
    model = parse(
        """(float[n, 16, 4, 4] x) => (float[] y) {
        a = Conv(x, k)  s = Add(a, x)  r = Relu(s)  y = GlobalAveragePool(r) }""",
        k=normal(16, 16, 1, 1) / 4,
    )
    tune_on(normal(64, 16, 4, 4))
    int8, _ = rewritten(model, "int8", **INT8_SETTINGS, static=True)
    assert [node.input[0] for node in int8.graph.node if node.op_type == "QuantizeLinear"] == ["x"]


def test_a_quiet_channel_of_the_input_does_not_clip_when_it_turns_loud():
    """The guard reads the range of the whole input, and would not notice."""
    sizes = np.array([4, 1, 1, 1], "f")
    model = parse(
        """(float[n, 50, 4] x) => (float[] y) {
        t = Transpose<perm = [0, 2, 1]>(x)  a = Conv(t, first)  y = Tanh(a) }""",
        first=normal(16, 4, 3) / sizes[:, None] / 30,
    )
    tune_on(normal(64, 50, 4) * sizes)
    int8, _ = rewritten(model, "int8", **INT8_SETTINGS, static=True)
    x = normal(4, 50, 4, seed=3) * 4
    assert_close(run(int8, x=x)[0], run(model, x=x)[0], 0.03)


@pytest.mark.parametrize("has_vnni", [False, True])
def test_static_weights_use_their_full_range_only_where_they_require_vnni(has_vnni):
    tune_on(normal(64, 3, 12, 12))
    Path("net").mkdir()
    onnx.save(residual_network(0), "net/model.onnx")
    built = build(Build(Bundle("net"), "out", "int8", INT8_SETTINGS | {"has_vnni": has_vnni}))
    weights = map(onnx.numpy_helper.to_array, onnx.load("out/model.onnx").graph.initializer)
    filters = [weight.astype(int) for weight in weights if weight.shape == (16, 16, 1, 1)]
    assert (np.abs(filters[0][:, 1:] + filters[0][:, :-1]).max() > 128) == has_vnni
    assert built.session.requires == ({"cpu_features": {"vnni": True}} if has_vnni else {})
