"""The loop that applies a recipe to a bundle's graphs."""

from pathlib import Path

import onnx
import pytest

from models import parse, run
from onnxd.messages import Build, Bundle, MeasureSensitivity, StageError
from onnxd.worker.recipes import build
from onnxd.worker.recipes.sensitivity import measure
from rewrites import attention_block
from sites import assert_close, normal

pytestmark = pytest.mark.usefixtures("job_folder")


def test_a_recipe_rewrites_each_graph_of_a_bundle_and_copies_those_it_cannot():
    Path("in").mkdir()
    plain, x = parse("(float[n] x) => (float[n] y) { y = Neg(x) }"), normal(2, 5, 32)
    onnx.save(plain, "in/model.onnx")
    onnx.save(attention_block(0), "in/encoder.onnx")
    bundle = Bundle("in", companions=("encoder.onnx",))
    assert build(Build(bundle, "out", "unpacked", {})).bundle == bundle.at("out")
    main, encoder = map(onnx.load, bundle.at("out").paths)
    assert main == plain and "Attention" not in {node.op_type for node in encoder.graph.node}
    assert_close(run(encoder, x=x)[0], run(attention_block(0), x=x)[0])


def test_a_stored_request_for_a_deleted_recipe_is_refused_by_name():
    with pytest.raises(StageError, match='no recipe "int4-blocks"'):
        build(Build(Bundle("in"), "out", "int4-blocks", {}))
    with pytest.raises(StageError, match='no recipe "int4-blocks"'):
        measure(MeasureSensitivity(Bundle("in"), "int4-blocks", {}, 5, {}))


def test_a_carried_graph_is_copied_unchanged():
    Path("in").mkdir()
    for name in ("first.onnx", "model.onnx"):
        onnx.save(attention_block(0), f"in/{name}")
    build(Build(Bundle("in", "first.onnx", carried=("model.onnx",)), "out", "unpacked", {}))
    assert onnx.load("out/model.onnx") == attention_block(0) != onnx.load("out/first.onnx")
