"""Seeded property tests: slicing, unpacking and joining change no output."""

import numpy as np
import onnx
import pytest

from models import parse, run
from rewrites import attention_block, masked_attention, masked_feeds, rewritten
from sites import assert_close, normal

pytestmark = pytest.mark.usefixtures("job_folder")


UNFUSED_ATTENTION = """{y}_p = MatMul({x}, w)  {y}_h = Reshape({y}_p, heads)
    {y}_q = Transpose<perm = [0, 2, 1, 3]>({y}_h)  {y}_e = Reshape({earlier}, heads)
    {y}_k = Transpose<perm = [0, 2, 3, 1]>({y}_e)  {y}_v = Transpose<perm = [0, 2, 1, 3]>({y}_e)
    {y}_s = MatMul({y}_q, {y}_k)  {y}_b = Add({y}_s, bias)  {y}_a = Softmax({y}_b)
    {y}_c = MatMul({y}_a, {y}_v)  {y}_t = Transpose<perm = [0, 2, 1, 3]>({y}_c)
    {y} = Reshape({y}_t, merged)"""
# Each takes a value of shape [b, s, 8] to another. The last seven mix rows, so a slice must stop.
LAYERS = [
    "{y} = MatMul({x}, w)",
    "{y} = Add({x}, gain)",
    "{y} = Add({x}, {earlier})",
    "{y} = Mul({x}, per_sample)",
    "{y} = Tanh({x})",
    "{y} = LayerNormalization({x}, gain, gain)",
    "{y} = Softmax({x})",
    "{y} = com.microsoft.MultiHeadAttention<num_heads = 2>({x}, {earlier}, {x}, , , bias)",
    UNFUSED_ATTENTION,
    "{y}_t = Transpose({x})  {y}_r = Tanh({y}_t)  {y} = Transpose({y}_r)",
    "{y}_t = Transpose<perm = [0, 2, 1]>({x})  {y}_s = MatMul({x}, {y}_t)  {y} = "
    "MatMul({y}_s, {earlier})",
    "{y} = com.microsoft.MultiHeadAttention<num_heads = 2, unidirectional = 1>({x}, {x}, {x})",
    "{y} = Softmax<axis = 1>({x})",
    "{y} = CumSum({x}, one)",
    "{y}_t = Transpose({x})  {y}_r = Softmax<axis = 1>({y}_t)  {y} = Transpose({y}_r)",
    "{y}_r = Reshape({x}, across)  {y}_s = Softmax({y}_r)  {y}_d = Shape({earlier})  "
    "{y} = Reshape({y}_s, {y}_d)",
    "{y}_m = ReduceMean({x}, ones)  {y} = Sub({x}, {y}_m)",
    "{y} = LayerNormalization<axis = 1>({x}, gain)",
]


TAKES = [
    "y = Gather<axis = 1>(last, zero)",
    "y = Gather<axis = -2>(last, minus)",
    "y = Gather<axis = 1>(last, ones)",
    "y = Slice(last, ones, threes, ones)",
    "y = Slice(last, minuses, far, ones)",
    "y = Gather<axis = 0>(last, zero)",
    "y = Gather<axis = 2>(last, one)",
    "p = Gather<axis = 1>(last, zero)  q = Gather<axis = 1>(last, one)  y = Add(p, q)",
]


def random_network(seed):
    rng = np.random.default_rng(seed)
    layers = [LAYERS[rng.integers(len(LAYERS) if rng.random() < 0.5 else 10)] for _ in range(6)]
    return network(layers, seed)


def network(layers, seed):
    rng, lines = np.random.default_rng(seed), ["v0 = Identity(x)"]
    for number, layer in enumerate(layers, 1):
        lines.append(
            layer.format(y=f"v{number}", x=f"v{number - 1}", earlier=f"v{rng.integers(number)}")
        )
    lines += ["last = MatMul(v6, w)", TAKES[seed % len(TAKES)]]
    shapes = ", ".join(f"float[b, s, 8] v{number}" for number in range(7))
    model = parse(
        f"""(float[b, s, 8] x, float[b, 1, 8] per_sample, float[b, 1, s, s] bias) => (y)
        <{shapes}, int64 zero = {{0}}, int64 one = {{1}}, int64 minus = {{-1}},
        int64[1] ones = {{1}}, int64[4] heads = {{0, 0, 2, 4}}, int64[3] merged = {{0, 0, 8}},
        int64[3] across = {{0, 8, -1}},
        int64[1] threes = {{3}}, int64[1] minuses = {{-1}}, int64[1] far = {{9223372036854775807}}>
        {{ {"  ".join(lines)} }}""",
        w=normal(8, 8, seed=seed) / 3,
        gain=normal(8, seed=seed + 1),
    )
    if seed % 5 == 0:  # Then every row of this one is read.
        model.graph.output.append(onnx.ValueInfoProto(name="v5"))
    return model


def test_pushing_slices_changes_no_output():
    changed = 0
    for seed in range(160):
        model = random_network(seed)
        sliced, _ = rewritten(model, "sliced")
        if sliced is None:
            continue
        changed += 1
        for b, s in ((1, 4), (3, 7)):
            inputs = {
                "x": normal(b, s, 8),
                "per_sample": normal(b, 1, 8),
                "bias": normal(b, 1, s, s),
            }
            for actual, expected in zip(run(sliced, **inputs), run(model, **inputs), strict=True):
                assert_close(actual, expected, 1e-3)
    assert 100 <= changed <= 120


def test_a_slice_reaches_the_query_of_unfused_attention():
    model = network([*["{y} = Tanh({x})"] * 5, UNFUSED_ATTENTION], seed=1)
    _, facts = rewritten(model, "sliced")
    # The query's projection, the scores, their weighted values, and the last product.
    assert facts["narrowed_products"] == 4


@pytest.mark.parametrize("seed", range(4))
def test_unpacking_then_slicing_reaches_the_query_and_is_exact(seed):
    model, x = attention_block(seed), normal(3, 9, 32)
    unpacked, _ = rewritten(model, "unpacked")
    sliced, facts = rewritten(unpacked, "sliced")
    assert facts["narrowed_products"] == 3
    assert_close(run(sliced, x=x)[0], run(model, x=x)[0])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("options", "keeps_bias"),
    [
        ({}, False),
        ({"fill": -1e4}, False),
        ({"fill": -1}, True),
        ({"seen": "LessOrEqual(keys, queries)"}, True),
        ({"seen": "Less(gaps, width)"}, True),
    ],
    ids=["padding", "small fill", "soft", "causal", "window"],
)
def test_only_a_bias_for_padding_becomes_a_mask_of_keys(options, keeps_bias, seed):
    model = masked_attention(seed, **options)
    unpacked, _ = rewritten(model, "unpacked")
    assert ("Where" in {node.op_type for node in unpacked.graph.node}) == keeps_bias
    for rows, length in ((1, 1), (3, 9), (2, 70)):
        feeds = masked_feeds(rows, length, seed)
        assert_close(run(unpacked, **feeds)[0], run(model, **feeds)[0])


@pytest.mark.parametrize("seed", range(3))
def test_joining_gives_the_same_scores_with_one_transpose_and_one_scale(seed):
    model = parse(
        """(float[b, 2, s, 8] q, float[b, 2, t, 8] k) => (float[] y)
        <float[b, 2, 8, t] parted, int64[1] any = {-1}> {
        front = Shape<end = 2>(k)  back = Shape<start = 2>(k)
        keys = Shape<start = 2, end = 3>(k)  width = Shape<start = 3>(k)
        flat = Concat<axis = 0>(any, back)  full = Concat<axis = 0>(front, width, keys)
        merged = Reshape(k, flat)  turned = Transpose<perm = [0, 2, 1]>(merged)
        parted = Reshape(turned, full)  left = Mul(q, first)  right = Mul(parted, second)
        y = MatMul(left, right) }""",
        first=np.array(0.3 + seed, "f"),
        second=np.array(0.7, "f"),
    )
    joined, _ = rewritten(model, "joined")
    assert [node.op_type for node in joined.graph.node] == ["Transpose", "MatMul", "Mul"]
    feeds = {"q": normal(3, 2, 5, 8, seed=seed), "k": normal(3, 2, 4 + seed, 8, seed=9)}
    assert_close(run(joined, **feeds)[0], run(model, **feeds)[0])


@pytest.mark.parametrize("masked", [-1e30, -np.inf])
def test_a_softmax_keeps_its_answers_without_is_nan(masked):
    model = parse(
        """(float[n, 4] x, bool[n, 4] keep) => (float[n, 4] y) <float zero = {0}> {
        a = Where(keep, x, masked)  p = Softmax(a)  bad = IsNaN(p)  y = Where(bad, zero, p) }""",
        masked=np.array(masked, "f"),
    )
    joined, _ = rewritten(model, "joined")
    assert "IsNaN" not in {node.op_type for node in joined.graph.node}
    inputs = {"x": normal(3, 4), "keep": np.tri(3, 4, -1, bool)}
    assert_close(run(joined, **inputs)[0], run(model, **inputs)[0])


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("recipe", ["fused", "joined"])
def test_attention_with_a_position_bias_and_a_mask_gets_one_bias(recipe, seed):
    model = parse(
        """(float[b, s, 8] x, float[1, 2, s, s] positions, float[b, 1, 1, s] mask)
        => (float[b, s, 8] y)
        <int64[4] heads = {0, 0, 2, 4}, int64[3] merged = {0, 0, 8}, float root = {2},
        float[b, s, 2, 4] parts, float[b, 2, s, 4] q, float[b, 2, 4, s] k> {
        projected = MatMul(x, w)  parts = Reshape(projected, heads)
        q = Transpose<perm = [0, 2, 1, 3]>(parts)  k = Transpose<perm = [0, 2, 3, 1]>(parts)
        scores = MatMul(q, k)  scaled = Div(scores, root)
        placed = Add(scaled, positions)  masked = Add(placed, mask)
        shares = Softmax<axis = -1>(masked)  mixed = MatMul(shares, q)
        rows = Transpose<perm = [0, 2, 1, 3]>(mixed)  y = Reshape(rows, merged) }""",
        w=normal(8, 8, seed=seed),
    )
    changed, facts = rewritten(model, recipe)
    assert facts[recipe] in (1, {"MultiHeadAttention": 1})
    assert ["positions", "mask"] in [node.input for node in changed.graph.node]
    mask = np.where(np.tri(3, 5, 2), 0, np.finfo("f").min).astype("f")[:, None, None]
    feeds = {"x": normal(3, 5, 8), "positions": normal(1, 2, 5, 5, seed=seed), "mask": mask}
    assert_close(run(changed, **feeds)[0], run(model, **feeds)[0])
