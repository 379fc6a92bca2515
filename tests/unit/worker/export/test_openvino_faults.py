"""Graphs that OpenVINO may compute wrongly are found, and their harmless neighbours are not."""

import pytest

from models import parse
from onnxd.worker.export.openvino_faults import centres_an_input, openvino_fault
from onnxd.worker.graph.facts import GraphFacts

SIZES = "shape = Shape(x)  sizes = Cast<to = 1>(shape)"


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("n = Cast<to = 6>(ids)  y = GRU(x, w, w, w, n)", "packed RNN"),
        ('y = GRU(x, w, w, w, "", w)', ""),
        ("a = Mul(ids, k)  b = Add(k, a)  y = Mod(b, k)", "7 digits"),
        ("a = Cast<to = 6>(ids)  y = ReduceMax(a)", "7 digits"),
        ("a = Mul(ids, ids)  y = Cast<to = 1>(a)", "32 bits"),
        ("y = CumSum(ids, k)", "32 bits"),
        ("a = CumSum(attention_mask, k)  y = Mul(a, attention_mask)", ""),
        ("a = Cast<to = 1>(ids)  y = Div(a, w)", ""),
        ("a = Gather(w, ids)  y = ReduceSum(a)", ""),
        ("a = Equal(ids, k)  b = Cast<to = 7>(a)  y = ReduceSum(b)", ""),
        ("a = ReduceSum(attention_mask)  y = Div(a, k)", ""),
        ("a = Shape(ids)  b = Div(a, k)  y = Cast<to = 7>(b)", ""),
        (f"{SIZES}  a = Div(w, sizes)  b = Mul(w, a)  y = Cast<to = 7>(b)", "off by one"),
        (f"{SIZES}  a = Cast<to = 11>(sizes)  b = Mul(a, a)  y = Floor(b)", "off by one"),
        ("a = Sub(x, w)  b = Div(a, w)  y = Floor(b)", "off by one"),
        ("a = MatMul(x, w)  b = Div(a, w)  y = Floor(b)", ""),
        (f"{SIZES}  a = Div(x, sizes)  y = MatMul(a, w)", ""),
    ],
)
def test_a_fault_is_found_only_where_the_values_can_meet_it(nodes, words):
    inputs = "float[n, s, 2] x, int64[n, s] ids, int64[n, s] attention_mask"
    model = parse(f"({inputs}) => (float y) {{ {nodes} }}", w=1.5, k=7)
    fault = openvino_fault(GraphFacts(model))
    assert words in fault and bool(fault) == bool(words)


@pytest.mark.parametrize(
    ("nodes", "is_centred"),
    [
        ("m = ReduceMean(x)  y = Sub(x, m)", True),
        ("a = Transpose(x)  y = InstanceNormalization(a, w, w)", True),
        ("y = Sub(x, w)", False),
        ("a = MatMul(x, w)  y = Sub(a, x)", False),
        ("a = Conv(x, w)  y = LayerNormalization(a, w)", False),
    ],
)
def test_a_model_that_takes_any_offset_is_found(nodes, is_centred):
    model = parse(f"(float[n, s, 2] x) => (float y) {{ {nodes} }}", w=1.5)
    assert centres_an_input(GraphFacts(model)) == is_centred
