"""Measuring which layers quantization harms most."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from models import parse
from onnxd.messages import DECODER, ENCODER, MAIN, WORK, Build, Bundle, MeasureSensitivity
from onnxd.search.layer_choice import float_layers
from onnxd.worker.recipes import build
from onnxd.worker.recipes.sensitivity import measure
from onnxd.worker.reference.probes import Reference
from onnxd.worker.reference.tolerance import Rules
from onnxd.worker.samples.batches import Batch, write_batch
from rewrites import INT8_SETTINGS, tune_on
from sites import normal

pytestmark = pytest.mark.usefixtures("job_folder")


def test_the_most_harmful_layer_goes_back_to_float_first():
    # The second layer takes a small difference of two large numbers.
    twin = normal(64, 32)
    model = parse(
        """(float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w1)  b = Add(a, offset)
        c = MatMul(b, w2)  y = MatMul(c, w3) }""",
        w1=normal(64, 64, seed=1) / 8,
        offset=np.full(64, 30, "f"),
        w2=np.tile(twin - twin.mean(0), 2),
        w3=normal(64, 64, seed=2),
    )
    tune_on(normal(64, 64))
    Path("g").mkdir()
    onnx.save(model, "g/model.onnx")
    found = measure(MeasureSensitivity(Bundle("g"), "int8", INT8_SETTINGS, 5, {"cosine": 0.995}))
    assert found.shares == pytest.approx([1 / 3] * 3)
    assert float_layers(found, 0.5, at_least=1) == [1]


@pytest.fixture
def generator():
    """A tiny BART, whose layers lie in a decoder and an encoder."""
    import onnx_ir
    import transformers

    from onnxd.worker.export.generation import cached_graphs, mobius_graphs
    from onnxd.worker.export.generation.language_model import LanguageModel
    from onnxd.worker.graph.weights import save_together
    from torch_models import torch

    torch.manual_seed(0)
    sizes = {"vocab_size": 300, "d_model": 32, "init_std": 0.3, "max_position_embeddings": 50}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    source = transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes)).eval()
    Path(WORK).mkdir(exist_ok=True)
    graphs = mobius_graphs.build(LanguageModel(source, "generate"), is_plain=False)
    cached_graphs.finish(graphs, is_plain=False)
    forward = onnx_ir.from_proto(parse("(float[n] x) => (float[n] y) { y = Abs(x) }"))
    save_together(graphs | {MAIN: forward}, Path("bart"))
    Reference([], Rules(task="generate")).save()
    for index, ids in enumerate(np.random.default_rng(0).integers(4, 300, (3, 1, 20))):
        feeds = {"prompt": ids[:, :8], "start": np.array([[2]]), "answer": ids[:, 8 + index :]}
        write_batch("tune", index, Batch(feeds, None, 1))
    return Bundle("bart", DECODER, (ENCODER,), (MAIN,), shares_weights=True)


def test_a_generators_layers_are_numbered_through_its_decoder_and_then_its_encoder(generator):
    rotated, blocks = (
        measure(MeasureSensitivity(generator, recipe, {}, 600, {"kl": 0.01}))
        for recipe in ("int8-rotated", "int8-blocks")
    )
    assert min(blocks.errors) > 0 and sum(blocks.errors) < sum(rotated.errors)
    assert sum(blocks.shares) == pytest.approx(1)

    def quantized_counts(float_layers):
        built = build(Build(generator, "out", "int8-blocks", {"float_layers": float_layers}))
        assert built.facts == {"layers": len(blocks.errors)}
        graphs = [onnx.load(path).graph for path in generator.at("out").paths[:2]]
        return [sum(node.op_type == "MatMulNBits" for node in graph.node) for graph in graphs]

    in_decoder, in_encoder = quantized_counts([])
    assert in_decoder + in_encoder == len(blocks.errors) == blocks.first_convolution
    assert quantized_counts([0]) == [in_decoder - 1, in_encoder]
    assert quantized_counts([in_decoder]) == [in_decoder, in_encoder - 1]
