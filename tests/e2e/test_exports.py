"""Modules that exporters get wrong or refuse. Each is compared with PyTorch on unseen inputs."""

import dataclasses
import itertools
import shutil

import numpy as np
import pytest

from sites import assert_close, normal
from torch_models import bert, build, definition, drop, torch

HEAD = "self.head = nn.Linear(4, 2)"
# By name: the parts of a definition, and inputs of other sizes than its example's.
PUBLISHED = {
    "float64": (
        (f"{HEAD}.double()", "return self.head(x - 2e9)", "(2e9 + torch.rand(2, 4).double(),)"),
        {"x": 2e9 + normal(5, 4).astype(float)},
    ),
    "time-first": (
        ("self.gru = nn.GRU(4, 3)", "return self.gru(x)[0]", "(torch.randn(6, 2, 4),)"),
        {"x": normal(9, 5, 4)},
    ),
    "packed": (
        (
            "self.gru = nn.GRU(4, 3, batch_first=True)",
            "return self.gru(nn.utils.rnn.pack_padded_sequence(x, n, True, False))[1][0]",
            "(torch.randn(3, 6, 4), torch.tensor([4, 6, 2]))",
            "x, n",
        ),
        {"x": normal(4, 9, 4), "n": np.array([1, 9, 3, 7])},
    ),
    "unpacked": (
        (
            "self.gru = nn.GRU(4, 3, batch_first=True)",
            "steps, _ = self.gru(nn.utils.rnn.pack_padded_sequence(x, n, True, False))\n"
            "return nn.utils.rnn.pad_packed_sequence(steps, True, -1e4)[0].amax(1)",
            "(torch.randn(3, 6, 4), torch.tensor([4, 6, 2]))",
            "x, n",
        ),
        {"x": normal(4, 9, 4), "n": np.array([1, 8, 3, 7])},
    ),
    "pooled": (
        (HEAD, "return self.head(nn.AdaptiveAvgPool1d(4)(x))", "(torch.randn(2, 3, 12),)"),
        {"x": normal(5, 3, 17)},
    ),
    "peaks": (
        (HEAD, "return self.head(x.amax(1))", "(torch.randn(2, 9, 4),)"),
        {"x": normal(5, 17, 4)},
    ),
    # As in Swin, a small input turns the shift off for good.
    "shifted": (
        (
            f"{HEAD}; self.shift = 2",
            "if x.shape[1] < 5: self.shift = 0\nreturn self.head(x.roll(self.shift, 1))",
            "(torch.randn(2, 9, 4),)",
        ),
        {"x": normal(5, 9, 4)},
    ),
    "number": (
        (HEAD, "return self.head(x) / heat", "(torch.randn(2, 4), 0.5)", "x, heat=0.5"),
        {"x": normal(3, 4)},
    ),
}
REFUSED = {
    "stateful": (
        ('self.register_buffer("total", torch.zeros(16))', "return self.total.add_(x[0]) * x"),
        "changes total",
    ),
    "gradient": (
        (
            HEAD,
            "with torch.enable_grad():\n"
            "    x = x.requires_grad_()\n"
            "    return torch.autograd.grad(self.head(x).sum(), x)[0]",
            "(torch.randn(2, 4),)",
        ),
        "calls autograd",
    ),
}
LONG = definition(
    HEAD, "return self.head(x) * (2 if x.shape[1] > 700 else 1)", "(torch.randn(2, 9, 4),)"
)
# As BART's classifier does, it demands as many end tokens in every row.
ENDED = definition(
    "self.table = nn.Embedding(9, 4)",
    """
    counts = (x == 2).sum(1)
    torch._check(((counts == counts[0]) & (counts > 0)).all().item())
    return self.table(x).cumsum(1)[x == 2].view(x.shape[0], -1, 4)[:, -1]""",
    "(torch.tensor([[5, 2, 2, 7, 4, 6, 8, 2], [6, 7, 3, 2, 2, 5, 4, 2]]).repeat(1, 9),)",
)
POOLED_STEPS = definition(
    "self.gru = nn.GRU(4, 3, batch_first=True)",
    """
    steps, _ = self.gru(nn.utils.rnn.pack_padded_sequence(x, lengths, True, False))
    return nn.utils.rnn.pad_packed_sequence(steps, True)[0].mean(1)""",
    arguments="x, lengths",
)
DETECTOR = """
import torch
from torchvision.models import detection
def build_model():
    body = torch.nn.Conv2d(3, 4, 16, 16)
    body.out_channels = 4
    anchors = detection.anchor_utils.AnchorGenerator(((24,),), ((1.0,),))
    model = detection.RetinaNet(body, 2, 64, 128, anchor_generator=anchors, score_thresh=0.0)
    for weight in model.head.classification_head.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    return model
def example_inputs():
    return ([torch.rand(3, 64, 80)],)
"""


BAKES = """def load_state_dict(self, *given, **how):
        found = super().load_state_dict(*given, **how)
        self.gain = self.layers[0].weight.sum().item()
        return found
    def forward"""


def trained(state):
    """With a pruning mask, a loss's weights and a profiler's counter."""
    weight = state.pop("layers.0.weight")
    mask = (torch.rand_like(weight) > 0.5).float()
    weight *= mask
    pruned = {"layers.0.weight_orig": weight + 1 - mask, "layers.0.weight_mask": mask}
    return state | pruned | {"criterion.weight": torch.ones(4), "total_ops": torch.zeros(1)}


@pytest.fixture(scope="module")
def done(shared_site):
    import peft

    site, inbox = shared_site, shared_site.inbox
    site.models = models = {
        name: drop(inbox / f"{name}.pt", definition(*parts))
        for name, (parts, _) in (PUBLISHED | REFUSED).items()
    }
    models["long"] = drop(inbox / "long.pt", LONG)
    drop(inbox / "ranged.pt", LONG.replace("700", "12"))
    (inbox / "ranged.toml").write_text("[shapes]\nx = {min=[1,2,4], opt=[1,9,4], max=[2,20,4]}")
    models["ended"] = drop(inbox / "ended.pt", ENDED)
    example = torch.randn(2, 6, 4), torch.tensor([6, 4])
    torch.jit.trace(build(POOLED_STEPS), example).save(inbox / "steps.pt")
    np.savez(inbox / "steps.npz", x=normal(9, 6, 4), lengths=np.full(9, 6))
    models["detector"] = drop(inbox / "detector.pt", DETECTOR)
    models["trained"] = drop(inbox / "trained.pt", definition(), trained)
    drop(inbox / "extra.pt", definition(), lambda state: state | {"gate.weight": torch.ones(4)})

    lora = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["value"], init_lora_weights=False)
    models["tuned"] = peft.get_peft_model(bert(inbox / "tuned/plain"), lora).eval()
    models["tuned"].save_pretrained(inbox / "tuned")
    with_table = dataclasses.replace(lora, modules_to_save=["word_embeddings"])
    for name, config in {"grown": lora, "grown-and-saved": with_table}.items():
        base = bert(inbox / name / "base")
        base.resize_token_embeddings(base.config.vocab_size + 2)  # As for added tokens.
        models[name] = peft.get_peft_model(base, config).eval()
        models[name].save_pretrained(inbox / name, save_embedding_layers=True)
    (inbox / "tuned/onnxd.toml").write_text('base = "plain"')
    shutil.copytree(inbox / "tuned", inbox / "alone", ignore=lambda *_: ["plain", "onnxd.toml"])
    site.run_once()
    return site


def assert_answers(done, name, **inputs):
    with torch.no_grad():
        expected = done.models[name](*map(torch.from_numpy, inputs.values()))
    assert_close(next(iter(done.answer(name, **inputs).values())), expected)


@pytest.mark.parametrize("name", PUBLISHED)
def test_it_gives_pytorchs_answers(done, name):
    assert_answers(done, name, **PUBLISHED[name][1])


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_exported_fails_with_its_cause(done, name):
    assert REFUSED[name][1] in done.failure(name)


def test_the_batch_is_the_axis_of_independent_rows(done):
    assert done.manifest("time-first")["inputs"][0]["shape"][:2] == ["sequence", "batch"]


@pytest.mark.parametrize("artifact", ["cpu", "portable"])
def test_a_maximum_does_not_hide_a_gap(done, artifact):
    x = normal(12, 6, 4)
    x[range(0, 12, 2), range(6), 1] = np.nan
    (answer,) = done.load("peaks", artifact).run({"x": x}).values()
    expected = done.models["peaks"](torch.from_numpy(x)).detach()
    assert expected[::2].isnan().all()
    np.testing.assert_allclose(answer, expected, atol=1e-5)


def test_a_frozen_number_is_noted(done):
    assert "heat=0.5" in done.notes("number")


def test_the_far_side_of_a_branch_on_a_size_is_never_answered_wrongly(done):
    assert_answers(done, "long", x=normal(3, 9, 4))
    assert "only the example's" in done.notes("long")
    with pytest.raises(Exception, match="701"):
        done.answer("long", x=normal(1, 701, 4))


def test_a_size_that_must_be_fixed_is_not_blamed_on_the_shapes_that_vary_it(done):
    assert "is off by" in done.failure("ranged")
    assert "which [shapes] varies" in done.failure("ranged")


def test_a_model_that_demands_an_end_token_is_verified_in_batches(done):
    assert_answers(done, "ended", x=np.array([[5, 6, 2], [7, 2, 1]]))
    assert "Only batch 1" not in done.notes("ended")


def test_a_negative_id_is_refused_as_in_pytorch(done):
    for artifact in ("cpu", "portable"):
        with pytest.raises(ValueError, match="negative id"):
            done.load("ended", artifact).run({"x": np.array([[5, -1, 2]])})


def test_torchscript_that_pools_a_packed_batch_is_refused(done):
    assert "with padding past the longest row" in done.failure("steps")


def test_what_training_leaves_is_applied_or_noted_and_the_rest_refused(done):
    assert_answers(done, "trained", x=normal(3, 16))
    assert all(name in done.notes("trained") for name in ("masks", "criterion.weight", "total_ops"))
    assert "gate.weight" in done.failure("extra")


def test_an_adapter_is_merged_into_its_base(done):
    ids = np.array([[2, 5, 7, 9, 3]])
    expected = done.models["tuned"](torch.from_numpy(ids)).logits.detach()
    found = done.answer("tuned", input_ids=ids, attention_mask=0 * ids + 1, token_type_ids=0 * ids)
    assert_close(found["logits"], expected)
    assert 'base = "NAME"' in done.failure("alone")


@pytest.mark.parametrize("name", ["grown", "grown-and-saved"])
def test_an_adapter_brings_its_added_tokens(done, name):
    ids = np.array([[2, 5, 12, 9, 3]])
    expected = done.models[name](torch.from_numpy(ids)).logits.detach()
    found = done.answer(name, input_ids=ids, attention_mask=0 * ids + 1, token_type_ids=0 * ids)
    assert_close(found["logits"], expected)


def test_a_detector_takes_any_image_size(done):
    assert done.manifest("detector")["task"]["name"] == "detect"
    image = np.random.default_rng(0).random((3, 412, 80), np.float32)
    with torch.no_grad():
        (expected,) = done.models["detector"]([torch.from_numpy(image)])
    assert_close(done.answer("detector", images_0=image)["output_0_boxes"], expected["boxes"], 1e-3)


def test_the_next_checkpoint_fills_the_last_graph_unless_another_constant_differs(site):
    scaled = definition(forward="return self.layers(x) * getattr(self, 'gain', 1)")
    sources, models = {"plain": definition(), "baked": scaled.replace("def forward", BAKES)}, {}
    for (name, source), epoch in itertools.product(sources.items(), (1, 2)):
        (site.inbox / name).mkdir(exist_ok=True)
        (site.inbox / name / "model.py").write_text(source)
        models[name] = build(source, epoch)
        models[name].load_state_dict(models[name].state_dict())
        torch.save(models[name].state_dict(), site.inbox / name / f"epoch-{epoch}.pt")
    assert site.run_once().returncode == 0
    site.models = models
    for name in sources:
        manifest = site.manifest(name)
        log = (site.state / f"jobs/{manifest['job']['id']}/logs/01-export.log").read_text()
        assert ("earlier checkpoint" in log) == (name == "plain") and "failed" not in log
        assert manifest["export"]["strategy"] == "torch.export"
        assert_answers(site, name, x=normal(3, 16))
