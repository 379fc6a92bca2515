"""Exported graphs against PyTorch, on values and sizes at which the exporters' own graphs err."""

import types
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from models import run
from onnxd.messages import SNAPSHOT, TEMPLATE, Drop, ShapeRange, StageError
from rewrites import rewritten
from sites import assert_close
from torch_models import build, definition, torch

pytestmark = pytest.mark.usefixtures("job_folder")
GRAPH = Path("work/version/model.onnx")
BOTH_EXPORTERS = pytest.mark.parametrize("strategy", ["torch.export", "tracing"])


def assert_exports_alike(model, strategy, example, inputs, axes=None):
    from onnxd.worker.export.torch.example import Example
    from onnxd.worker.export.torch.torch_source import TorchSource

    Path(TEMPLATE).parent.mkdir()
    request = types.SimpleNamespace(drop=Drop("net", "net.pt", "file"), opset=None, shapes={})
    names = ["x", "y"][: len(example)]
    dynamic = dict.fromkeys(names, axes) if axes else None
    arguments = Example(dict(zip(names, example, strict=True)), len(names), dynamic)
    source = TorchSource("state dict", "net.pt", request, model, arguments)
    dict(source.strategies())[strategy](GRAPH)
    session = onnxruntime.InferenceSession(GRAPH)
    for tensors in inputs:
        answers = session.run(None, {n: t.numpy() for n, t in zip(names, tensors, strict=True)})
        with torch.no_grad():
            expected = model(*tensors)
        for index, (answer, wanted) in enumerate(zip(answers, expected, strict=True)):
            where = f"output {index} at {list(tensors[0].shape)}"
            if wanted.is_floating_point():
                np.testing.assert_allclose(answer, wanted, 1e-4, 1e-4, err_msg=where, strict=True)
            else:
                np.testing.assert_array_equal(answer, wanted, where, strict=True)


def returning(*results, arguments="x, y"):
    forward = f"F = nn.functional\nreturn {', '.join(results)},"
    return build("import math\n" + definition("pass", forward, arguments=arguments))


def every_pair(*magnitudes):
    values = torch.tensor([sign * magnitude for sign in (1, -1) for magnitude in magnitudes])
    return [grid.contiguous() for grid in torch.meshgrid(values, values, indexing="ij")]


@BOTH_EXPORTERS
def test_large_floats(strategy):
    model = returning(
        "F.logsigmoid(x)",
        "torch.logaddexp(x, y)",
        "torch.logaddexp2(x, y)",
        "x % y",
        "x // y",
        "torch.div(x, y, rounding_mode='floor')",
    )
    x, y = every_pair(0.1, 0.3, 1, 16, 18, 50, 100, 1000)
    assert_exports_alike(model, strategy, torch.randn(2, *x.shape), [(x, y)])


def test_a_log_likelihood_of_large_logits():
    model = returning("torch.distributions.Bernoulli(logits=x).log_prob((y > 0).float())")
    x, y = every_pair(0.5, 16, 18, 1000)
    assert_exports_alike(model, "torch.export", torch.randn(2, *x.shape), [(x, y)])


@BOTH_EXPORTERS
def test_a_loss_on_large_logits(strategy):
    options = ["reduction='none'", "y.abs(), reduction='sum'", "pos_weight=y[0].abs()"]
    losses = (f"F.binary_cross_entropy_with_logits(x, y.sin().abs(), {more})" for more in options)
    x, y = every_pair(0, 0.5, 16, 18, 1000)
    assert_exports_alike(returning(*losses), strategy, torch.randn(2, *x.shape), [(x, y)])


@BOTH_EXPORTERS
def test_a_roll_past_the_length(strategy):
    model = returning("x.roll(7, 1)", "x.roll((-7, 1), (-2, 2))", arguments="x")
    inputs = [(torch.randn(2, length, 3),) for length in (1, 3, 7, 20)]
    assert_exports_alike(model, strategy, [torch.randn(2, 9, 3)], inputs, {0: "batch", 1: "length"})


@BOTH_EXPORTERS
def test_many_messages_to_few_nodes(strategy):
    model = returning(
        "x.new_zeros(3, 64).index_put((y,), x, accumulate=True)",
        "x.new_ones(2, 3, 64).index_put((y % 2, y - 3), x, accumulate=True)",
    )
    inputs = [(torch.randn(n, 64).round(), torch.randint(3, (n,))) for n in (9, 1, 200_000)]
    assert_exports_alike(model, strategy, inputs[0], inputs, {0: "batch"})


@pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")
def test_torchscript_adds_every_update_to_a_repeated_index():
    model = returning(
        "x.new_ones(3, 4).index_add(0, y, x)", "x.new_ones(4, 3).index_add(-1, y, x.t(), alpha=2)"
    )
    inputs = [(torch.randn(n, 4), torch.arange(n) % 3) for n in (2, 50)]
    compiled = torch.jit.trace(model, inputs[0])
    assert_exports_alike(compiled, "tracing", inputs[0], inputs, {0: "batch"})


@BOTH_EXPORTERS
def test_a_long_axis_of_time_does_not_drift(strategy):
    model = returning("x + torch.arange(1, x.shape[1], 0.1)[: x.shape[1]]", arguments="x")
    inputs = [(torch.zeros(2, length),) for length in (30, 160_000)]
    assert_exports_alike(model, strategy, inputs[0], inputs, {0: "batch", 1: "length"})


@BOTH_EXPORTERS
def test_a_running_sum_in_log_space(strategy):
    model = returning("x.logcumsumexp(1)", "x.logcumsumexp(-1)", arguments="x")
    inputs = [(torch.randn(2, length, 3).cumsum(1) * 99,) for length in (1, 2, 33, 600)]
    inputs[2][0][:, :2] = -torch.inf
    example, axes = [torch.randn(2, 6, 3)], {0: "batch", 1: "length"}
    assert_exports_alike(model, strategy, example, inputs, axes)


@BOTH_EXPORTERS
def test_the_logarithm_of_a_guarded_probability(strategy):
    guarded = ["x.sigmoid() + 1e-9", "1 - x.sigmoid() + 1e-9", "x.sigmoid().clamp(min=1e-12)"]
    model = returning(*(f"({p}).log()" for p in guarded), "x.sigmoid()", arguments="x")
    x = torch.tensor([[-200.0, -25, -19, -17, -14, -3, 0, 3, 30]])
    assert_exports_alike(model, strategy, [torch.randn(2, 9)], [(x,)], {0: "batch"})


@BOTH_EXPORTERS
def test_the_tails_of_a_normal_distribution(strategy):
    model = returning("torch.special.log_ndtr(x)", "torch.special.erfcx(x).log()", arguments="x")
    x = torch.linspace(-9, 40, 990).reshape(-1, 9)
    assert_exports_alike(model, strategy, [torch.randn(2, 9)], [(x,), (-x[:20],)], {0: "batch"})


@BOTH_EXPORTERS
def test_running_products_extremes_and_medians(strategy):
    model = returning(
        *("x.sigmoid().cumprod(1)", "(x > -2).cumprod(-1)", "*x.round().cummax(1)", "*x.cummin(2)"),
        *("*x.median(1)", "*x.median(-1, keepdim=True)", "x.median()", "*x.kthvalue(2, 2)"),
        *("torch.cumprod(x.sigmoid(), axis=0)", "x.median(axis=1, keepdims=True)[0]"),
        arguments="x",
    )
    inputs = [(torch.randn(3, length, 4),) for length in (1, 2, 33, 600, 5)]
    inputs[-1][0][0, 2, 1] = torch.nan
    example, axes = [torch.randn(2, 6, 4)], {0: "batch", 1: "length"}
    assert_exports_alike(model, strategy, example, inputs, axes)


@BOTH_EXPORTERS
def test_signs_gaps_and_members(strategy):
    model = returning(
        *("x.copysign(y)", "x.copysign(-1)", "x.fmax(y)", "x.fmin(y)"),
        *("torch.isin(x, y[0, :2])", "torch.isin(x.round(), torch.tensor([0, 3]), invert=True)"),
    )
    x, y = every_pair(0, 0.4, 3)
    x[0] = y[1, 1] = y[0, 4] = torch.nan
    assert_exports_alike(model, strategy, torch.randn(2, *x.shape), [(x, y)])


@BOTH_EXPORTERS
@pytest.mark.parametrize("points", [5, 40])
def test_distances_to_a_codebook(strategy, points):
    distances = [f"torch.cdist(x, y[0], p={p})" for p in (1, 2, 3, "math.inf")]
    inputs = [(torch.randn(rows, 3, 8), torch.randn(rows, points, 8)) for rows in (2, 1, 30)]
    assert_exports_alike(returning(*distances), strategy, inputs[0], inputs, {0: "batch"})


def test_distances_by_a_product_need_no_translation():
    model = returning("torch.cdist(x, y[0])", "x + x.numpy().ndim")
    inputs = [(torch.randn(rows, 8), torch.randn(rows, 40, 8)) for rows in (2, 1, 30)]
    assert_exports_alike(model, "torch.export", inputs[0], inputs, {0: "batch"})


@BOTH_EXPORTERS
def test_large_integers(strategy):
    model = returning(
        *("x.clamp(min=0)", "x.clamp(-5, 999)", "x.maximum(y)", "x.minimum(y)", "x.sign()"),
        *("y.tril().amax(1)", "y.tril().min(1, True).values", "y[:, :4].max()"),
        *(f"torch.div(x, y, rounding_mode='{mode}')" for mode in ("trunc", "floor")),
    )
    x, y = every_pair(1, 7, 10**9 + 7, 3 * 10**9, 2**31, 2**32 + 5, 2**53 + 1)
    assert_exports_alike(model, strategy, torch.randint(1, 9, (2, *x.shape)), [(x, y)])


@BOTH_EXPORTERS
def test_dividing_by_a_number_or_a_size(strategy):
    divisions = [
        f"torch.div({tensor}, {divisor}, rounding_mode='floor')"
        for tensor in ("x", "x.long()")
        for divisor in ("-3", "x.shape[1]")
    ]
    model = returning(*divisions, "x % 1.5", "x % x.shape[1]", arguments="x")
    inputs = [(torch.randn(3, length) * 50,) for length in (4, 9)]
    assert_exports_alike(model, strategy, [torch.randn(2, 6)], inputs, {0: "batch", 1: "length"})


@pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.int32])
def test_signs_and_zeros_in_a_trace_or_in_torchscript(compiled, dtype):
    results = ["x // y", "x // -3", "x // 1.5", "x % y", "x % -3", "x[:, 1::3].any(1)", "x.all(1)"]
    x, y = every_pair(1, 3, 7, 50)
    if dtype.is_floating_point:
        results += ["torch.atan2(x.round(), (y / 3).round())"]
        x, y = every_pair(0.1, 0.5, 7, 50)
    # Each row of y sums to zero.
    model = returning(*results, "y.any(1)")
    example = list(torch.randint(1, 9, (2, 2, *x.shape[1:])).to(dtype))
    model = torch.jit.trace(model, example) if compiled else model
    assert_exports_alike(model, "tracing", example, [(x.to(dtype), y.to(dtype))], {0: "batch"})


def test_a_window_as_long_as_the_input():
    model = returning(
        "F.max_pool1d(x, x.size(2))",
        "F.avg_pool1d(x, kernel_size=x.shape[-1], stride=1)",
        "F.max_pool2d(x[..., None], (x.size(2), 1))",
        "F.avg_pool2d(x[:, None], x.size()[1:])",
        "F.max_pool1d(x, 3, 1, 1)",
        arguments="x",
    )
    inputs = [(torch.randn(3, 4, length),) for length in (1, 3, 50)]
    example, axes = [torch.randn(2, 4, 9)], {0: "batch", 2: "length"}
    assert_exports_alike(model, "torch.export", example, inputs, axes)


@BOTH_EXPORTERS
def test_resizing_at_every_size(strategy):
    model = returning(
        "F.interpolate(x, size=(5, 100))",
        "F.interpolate(F.max_pool2d(x, (1, 8)), size=x.shape[2:])",
        "F.interpolate(x, scale_factor=(2, 0.7))",
        *(f"F.interpolate(x, scale_factor=(2, {s}), mode='bilinear')" for s in (0.7, 1.3, 1 / 3)),
        "F.interpolate(x, scale_factor=(2, 0.7), mode='bilinear', align_corners=True)",
        arguments="x",
    )
    inputs = [(torch.rand(1, 2, 3, width),) for width in range(8, 200)]
    example, axes = [torch.randn(2, 2, 3, 37)], {0: "batch", 3: "width"}
    assert_exports_alike(model, strategy, example, inputs, axes)


@pytest.mark.filterwarnings("ignore:.*deprecated:FutureWarning")
def test_a_scripted_resize_to_the_inputs_size():
    from torch.nn.functional import interpolate

    class Segmenter(torch.nn.Module):
        def forward(self, x):
            small = x.cpu()[..., ::3, ::2]
            smooth = interpolate(small, size=x.shape[-2:], mode="bilinear")
            return smooth, interpolate(small, size=[x.size(2), x.size(3)])

    inputs = [(torch.rand(1, 2, 7, width),) for width in range(3, 60)]
    example, axes = [torch.randn(2, 2, 7, 12)], {0: "batch", 3: "width"}
    assert_exports_alike(torch.jit.script(Segmenter()), "tracing", example, inputs, axes)


def test_a_share_of_a_size_is_rounded_as_in_python():
    model = returning(
        "F.interpolate(x, scale_factor=0.7, mode='linear')",
        "x[..., : math.ceil(x.shape[2] / 1.4)]",
        arguments="x",
    )
    inputs = [(torch.rand(1, 2, length),) for length in range(8, 200)]
    example, axes = [torch.randn(2, 2, 37)], {0: "batch", 2: "length"}
    assert_exports_alike(model, "torch.export", example, inputs, axes)


@BOTH_EXPORTERS
def test_resizing_at_a_fixed_size(strategy):
    model = returning("F.interpolate(x, size=100)", "F.interpolate(x, size=90)", arguments="x")
    x = torch.randn(2, 2, 45)
    assert_exports_alike(model, strategy, [x], [(x,)], {0: "batch"})


def test_a_packed_batch_is_padded_as_pytorch_pads_it():
    forward = """
        packed = nn.utils.rnn.pack_padded_sequence(x, y, True, enforce_sorted=False)
        steps = self.rnn(packed)[0]
        return (
            unpack(steps, True)[0],
            unpack(steps, padding_value=-9.0)[0],
            nn.utils.rnn.pad_packed_sequence(steps, True, total_length=x.size(1))[0],
            unpack(steps, total_length=20)[0],
        )"""
    layers = "self.rnn = nn.GRU(8, 4, batch_first=True, bidirectional=True)"
    imports = "from torch.nn.utils.rnn import pad_packed_sequence as unpack\n"
    model = build(imports + definition(layers, forward, arguments="x, y"))
    inputs = [
        (torch.randn(3, 9, 8), torch.tensor(rows)) for rows in ([2, 9, 5], [2, 3, 5], [1] * 3)
    ]
    assert_exports_alike(model, "tracing", [torch.randn(2, 6, 8), torch.tensor([6, 4])], inputs)


def test_each_row_reads_its_own_last_end_token():
    forward = "return self.table(x).cumsum(1)[x == 2].view(x.shape[0], -1, 4)[:, -1],"
    model = build(definition("self.table = nn.Embedding(9, 4)", forward))
    pairs = torch.tensor([[5, 2, 2, 7, 2], [2, 2, 6, 2, 1]])
    assert_exports_alike(model, "torch.export", [pairs], [(pairs,)], {0: "batch", 1: "length"})
    session = onnxruntime.InferenceSession(GRAPH)
    mixed = torch.tensor([[5, 6, 2, 1, 1], [5, 2, 2, 7, 2]])
    alone = torch.cat([model(row[None])[0] for row in mixed]).detach()
    np.testing.assert_allclose(session.run(None, {"x": mixed.numpy()})[0], alone, 1e-5)
    with pytest.raises(Exception, match="index"):
        session.run(None, {"x": np.array([[5, 6, 7]])})


@pytest.mark.parametrize(
    ("strategy", "recipe"),
    [("torch.export", "fused"), ("torch.export", "joined"), ("tracing", "joined")],
)
def test_a_row_that_may_attend_to_nothing_gives_zeros(strategy, recipe):
    forward = """
        heads = [layer(x).unflatten(2, (2, 8)).transpose(1, 2) for layer in self.layers]
        mask = y[:, None] + y[:, None].transpose(2, 3)
        mixed = nn.functional.scaled_dot_product_attention(*heads, mask)
        return mixed.transpose(1, 2).flatten(2) + x,"""
    layers = "self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))"
    model = build(definition(layers, forward, arguments="x, y"))
    x, y = torch.randn(2, 5, 16), torch.zeros(2, 5, 1)
    padded = y.index_fill(1, torch.tensor([0, 1]), -torch.inf)
    assert_exports_alike(model, strategy, [x, y], [(x, padded)], {0: "batch", 1: "length"})
    graph, facts = rewritten(onnx.load(GRAPH), recipe)
    assert recipe == "joined" or "Attention" in str(facts)
    assert_close(run(graph, x=x.numpy(), y=padded.numpy())[0], model(x, padded)[0].detach())


def test_a_fused_rotary_embedding_takes_any_positions():
    forward = """
        q, k, v = (layer(x).unflatten(2, (2, 8)).transpose(1, 2) for layer in self.layers)
        angles = (self.rates[None, :, None].expand(x.shape[0], -1, 1) @ y[:, None].float()).mT
        angles = torch.cat([angles, angles], -1)
        cos, sin = angles.cos()[:, None], angles.sin()[:, None]
        q, k = (t * cos + torch.cat([-t[..., 4:], t[..., :4]], -1) * sin for t in (q, k))
        return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2),"""
    layers = (
        "self.layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(3)); "
        "self.register_buffer('rates', 0.3 ** torch.arange(4))"
    )
    model = build(definition(layers, forward, arguments="x, y"))
    x, y = torch.randn(2, 5, 16), torch.arange(5).repeat(2, 1)
    assert_exports_alike(model, "torch.export", [x, y], [], {0: "batch", 1: "length"})
    graph, facts = rewritten(onnx.load(GRAPH), "fused")
    assert "RotaryEmbedding" in facts["fused"]
    for positions in (y, y % 2, y - 1, y + torch.tensor([[0], [700]])):
        answer = run(graph, x=x.numpy(), y=positions.numpy())[0]
        assert_close(answer, model(x, positions)[0].detach())


def test_a_captured_program_divides_large_integers_exactly():
    from onnxd.worker.export.sources.programs import open_program

    model = returning("torch.div(x, 3600, rounding_mode='floor')", arguments="x")
    program = torch.export.export(model, (torch.tensor([5, 9000]),))
    torch.export.save(program, path := Path(SNAPSHOT, "net.pt2"))
    Path(TEMPLATE).parent.mkdir()
    drop = Drop("net", "net.pt2", "file")
    request = types.SimpleNamespace(drop=drop, code="trust", opset=None, shapes={})
    _, write = next(open_program(request, path).strategies())
    write(GRAPH)
    seconds = np.array([1_700_002_799, 1_700_002_800])
    assert run(onnx.load(GRAPH), x=seconds)[0].tolist() == (seconds // 3600).tolist()


def test_a_traced_reshape_to_another_tensors_shape_takes_no_rows():
    """As in torchvision's clip_boxes_to_image."""
    forward = """
    boxes = x[x[:, 0] > 0].flatten(1)
    corners = torch.stack((boxes[..., 0::2], boxes[..., 1::2]), dim=2)
    return (corners.reshape(boxes.shape),)"""
    model, x = build(definition("pass", forward)), torch.rand(3, 4)
    assert_exports_alike(model, "tracing", [x], [[x], [-x]], {0: "batch"})


def source_of(model, *example, **shapes):
    from onnxd.worker.export.torch.example import named
    from onnxd.worker.export.torch.torch_source import TorchSource

    request = types.SimpleNamespace(drop=Drop("net", "net.pt", "file"), opset=None, shapes=shapes)
    return TorchSource("state dict", "net.pt", request, model, named(model, example, {}))


def test_a_setting_that_a_probe_changes_is_not_kept():
    forward = "if x.shape[1] < 5: self.shift = 0\nreturn x.roll(self.shift, 1)"
    source = source_of(build(definition("self.shift = 2", forward)), x := torch.randn(2, 9))
    source.run({"x": x[:, :3].numpy()})
    assert_close(source.run({"x": x.numpy()})["output"], x.roll(2, 1).numpy())


@pytest.mark.parametrize("when", ["True", "x.shape[1] < 5"])
def test_weights_that_a_model_rescales_once_are_not_rescaled_again(when):
    """As RWKV does. If only some inputs cause that, its answers depend on earlier calls."""
    layers = "self.gain, self.is_scaled = nn.Parameter(torch.ones(1)), False"
    forward = f"""
    if not self.is_scaled and {when}:
        self.gain.data.div_(2)
        self.is_scaled = True
    return x * self.gain"""
    source = source_of(build(definition(layers, forward)), x := torch.randn(2, 9))
    if when == "True":
        assert_close(source.run({"x": x.numpy()})["output"], x.numpy() / 2)
        return
    for feed in (x[:, :3], x):
        with pytest.raises(StageError, match="depends on earlier calls"):
            source.run({"x": feed.numpy()})


@pytest.mark.parametrize(
    "forward",
    [
        "if self.mean is None: self.mean = x.mean()\nreturn x - self.mean",
        "if not self.mean: self.gain.data /= x.std(); self.mean = True\nreturn x * self.gain",
        "return x - globals().setdefault('MEAN', x.mean())",
        "if x.shape[1] < 5: self.shift = 0\nreturn x.roll(self.shift, 1)",
    ],
    ids=["attribute", "weight", "global", "setting"],
)
def test_a_model_that_keeps_something_of_its_first_input_is_refused(forward):
    layers = "self.mean, self.shift, self.gain = None, 2, nn.Parameter(torch.ones(1))"
    with pytest.raises(StageError, match="first call changes it"):
        source_of(build(definition(layers, forward)), torch.randn(2, 4))


@pytest.mark.parametrize("kind", ["ids", "pixels", "doubles"])
def test_a_first_input_of_any_kind_is_seen_to_be_kept(kind):
    read, example = {
        "ids": ("x.float()", torch.randint(50, (2, 128))),
        "pixels": ("x.logit()", torch.rand(2, 128)),
        "doubles": ("x.float()", torch.randn(2, 128).double()),
    }[kind]
    forward = f"x = {read}\nif self.mean is None: self.mean = x.mean()\nreturn x - self.mean"
    with pytest.raises(StageError, match="first call changes it"):
        source_of(build(definition("self.mean = None", forward)), example)


def test_a_model_that_cannot_run_after_a_fork_is_noted_as_unchecked():
    forward = "import os\nif os.getpid() != self.pid: os._exit(1)\nreturn x + 1"
    model = build(definition("import os; self.pid = os.getpid()", forward))
    assert any("it is unchecked" in note for note in source_of(model, torch.randn(2, 4)).notes)
    plain = source_of(build(definition("pass", "return x + 1")), torch.randn(2, 4))
    assert not any("unchecked" in note for note in plain.notes)


def test_a_volume_is_tried_at_no_size_past_its_range():
    model, sizes = build(definition("pass", "return x.sum(1)")), []
    model.register_forward_hook(lambda _, inputs, __: sizes.extend(inputs[0].shape))
    cubes = ShapeRange(*((1, 1, side, side, side) for side in (4, 8, 16)))
    source_of(model, torch.randn(1, 1, 8, 8, 8), x=cubes)
    assert max(sizes) == 16


def test_a_table_that_grows_with_the_input_is_not_taken_for_state():
    forward = """
    if len(self.table) < x.shape[1]:
        self.table = torch.arange(x.shape[1]).sin()
    return x + self.table[: x.shape[1]]"""
    source = source_of(build(definition("self.table = ()", forward)), x := torch.randn(2, 4))
    assert_close(source.run({"x": x.numpy()})["output"], (x + torch.arange(4).sin()).numpy())


@pytest.mark.parametrize(
    ("factor", "edge"), [("max(1, math.log(n, 2048))", 2049), ("int(np.ceil(n / 512))", 513)]
)
def test_a_size_that_is_read_as_a_number_is_probed_past_its_step(factor, edge):
    forward = f"import math, numpy as np\nn = x.shape[1]\nreturn x * {factor}"
    source = source_of(build(definition("pass", forward)), torch.randn(2, 6))
    Path(TEMPLATE).parent.mkdir()
    dict(source.strategies())["torch.export"](GRAPH)
    assert edge in [sizes["sequence"] for sizes in source.hints.edges]


def test_a_lazy_layer_still_runs_after_its_first_call():
    model, trained = build(definition("self.layers = nn.LazyLinear(3)")), torch.nn.Linear(4, 3)
    model.layers.load_state_dict(trained.state_dict())
    x = torch.randn(2, 4)
    assert_close(source_of(model, x).run({"x": x.numpy()})["output"], trained(x).detach().numpy())


def test_block_sparse_attention_is_refused_inside_any_model():
    layers = """
    from transformers import BigBirdConfig, BigBirdModel
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    self.layers = BigBirdModel(BigBirdConfig(vocab_size=9, intermediate_size=8, **sizes))"""
    with pytest.raises(StageError, match="block-sparse attention"):
        source_of(build(definition(layers)), torch.ones(2, 5, dtype=torch.int64))
