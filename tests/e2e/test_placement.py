"""CUDA's plans on the real provider, over a GPU that computes nothing: no answers, and no speed."""

import functools
import importlib.util
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from models import parse
from onnxd.messages import DECODER, MAIN, Build, Bundle
from onnxd.worker.recipes import build
from onnxd.worker.reference.probes import Probe, Reference
from onnxd.worker.reference.tolerance import Rules
from sites import normal
from torch_models import bert, torch

PROVIDER = Path(ort.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
pytestmark = pytest.mark.skipif(not PROVIDER.exists(), reason="this runtime has no CUDA provider")
IDS = np.array([[2, 5, 6, 3]] * 2)
TEXT = {"input_ids": IDS, "attention_mask": IDS * 0 + 1}
# A session refuses enable_cuda_graph if any copy between the devices is left.
OPEN = """
import ctypes, json, sys, threading
from onnxd import runtime
from onnxd.messages import Session
from onnxd.runtime.cache import open_cache
from onnxd.runtime.cuda import CUDA, REPLAY_STEPS
from onnxd.worker import sessions
steps = sys.argv[1].endswith("decoder.onnx")
how = {"config": {REPLAY_STEPS: "1"}} if steps else {}
session = Session(CUDA, {"enable_cuda_graph": "1", "prefer_nhwc": sys.argv[2]}, **how)
model = sessions.open_model(sys.argv[1], session, runtime.OpenOptions(record_placement=True))
def generate():
    cache = open_cache(model, 20, {})
    [cache.feed(ids) for ids in ([1, 2, 3], [4], [5], [6], [7])]
    del cache
    done.release()
    finished.wait()
done, finished = threading.Semaphore(0), threading.Event()
for _ in range(3 * steps):
    threading.Thread(target=generate, daemon=True).start()
    assert done.acquire(timeout=60)
finished.set()
parts = model.engine.session.get_provider_graph_assignment_info()
on_host = [n.op_type for part in parts if part.ep_name == runtime.CPU for n in part.get_nodes()]
counts = [ctypes.c_int.in_dll(ctypes.CDLL(None), name).value for name in ("captures", "replays")]
print(json.dumps([on_host, *counts, model.engine.has_failed_capture()]))
"""


@pytest.fixture(scope="module")
def idle_gpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    (nvidia,) = map(Path, importlib.util.find_spec("nvidia").submodule_search_locations)
    listings = (["-u", PROVIDER], ["--defined-only", nvidia / "cudnn/lib/libcudnn.so.9"])
    symbols = "".join(
        subprocess.check_output(["nm", "-D", *listing], text=True) for listing in listings
    )
    names = set(re.findall(r" (_*cu\w+)", symbols))
    stubs = (f"__attribute__((weak)) long {name}() {{ return 0; }}" for name in names)
    (folder / "stubs.c").write_text("\n".join(stubs))
    (folder / "crt").mkdir()  # The wheels lack this header.
    macros = "__host__ __device__ __device_builtin__ CUDARTAPI __align__(n) __builtin_align__(n)"
    (folder / "crt/host_defines.h").write_text("".join(f"#define {m}\n" for m in macros.split()))
    headers = next(nvidia.glob("*/include/driver_types.h")).parent
    sources = [Path(__file__).with_name("idle_gpu.c"), "stubs.c"]
    flags = ["-shared", "-fPIC", "-w", "-I.", f"-I{headers}", "-Wl,-soname,libcudnn.so.9"]
    subprocess.run(["cc", *flags, *sources, "-o", "libcuda.so.1"], cwd=folder, check=True)
    return os.environ | {"LD_PRELOAD": str(folder / "libcuda.so.1"), "LD_LIBRARY_PATH": str(folder)}


@pytest.fixture
def placed(idle_gpu, job_folder):
    def place(feeds, *recipes, bundle=None, task="tensors", **variables):
        Reference([Probe(feeds, {})], Rules(task)).save()
        bundle = bundle or Bundle(".")
        for recipe in recipes:
            bundle = build(Build(bundle, recipe, recipe, {"opset": 21})).bundle
        command = [sys.executable, "-c", OPEN, bundle.main, str(int("x" in feeds))]
        ran = subprocess.run(command, env=idle_gpu | variables, capture_output=True, text=True)
        return json.loads(ran.stdout.splitlines()[-1]) if not ran.returncode else ran.stderr[-900:]

    return place


def export_bert(**how):
    class Text(torch.nn.Module):
        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask)[0]

    text = Text().eval()
    text.model = bert(Path("bert"), "BertModel")
    example = tuple(map(torch.from_numpy, TEXT.values()))
    torch.onnx.export(text, example, MAIN, input_names=list(TEXT), opset_version=20, **how)


def test_an_encoder_leaves_only_sizes_on_the_host(placed):
    export_bert(dynamic_shapes=[dict.fromkeys((0, 1), torch.export.Dim.AUTO)] * 2)
    assert placed(TEXT, "fused", "lengths", "fp16")[0] == ["Concat"]


def test_a_traced_encoder_gets_a_graph_once_it_counts_on_the_device(placed):
    export_bert(dynamo=False, dynamic_axes={name: {0: "batch", 1: "sequence"} for name in TEXT})
    assert "cannot use the graph capture" in placed(TEXT)
    assert isinstance(placed(TEXT, "counted"), list)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_convolutions_of_a_late_opset_stay_on_the_device(placed, precision):
    graph = """(float[n, 8, 8, 8] x) => (float[n, 8, 5, 5] y) {
        a = Conv(x, k)  twice = Add(a, a)  b = LeakyRelu(twice)
        y = MaxPool<kernel_shape = [2, 2]>(b) }"""
    model = parse(graph, k=normal(8, 8, 3, 3))
    model.opset_import[0].version = 22
    onnx.save(model, MAIN)
    assert placed({"x": normal(1, 8, 8, 8)}, "lowered", precision)[0] == []


@pytest.fixture
def placed_decoder(placed):
    import onnx_ir
    import transformers

    from onnxd.worker.export.generation import cached_graphs, mobius_graphs
    from onnxd.worker.export.generation.language_model import LanguageModel
    from onnxd.worker.graph.weights import save_together

    sizes = {"hidden_size": 128, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    Path("work").mkdir(exist_ok=True)
    source = LanguageModel(transformers.LlamaForCausalLM(config), "generate")
    graphs = mobius_graphs.build(source, is_plain=False)
    cached_graphs.finish(graphs, is_plain=False)
    unused = onnx_ir.from_proto(parse("(float[n] x) => (float[n] y) { y = Abs(x) }"))
    save_together(graphs | {MAIN: unused}, Path())
    bundle = Bundle(".", DECODER, carried=(MAIN,), shares_weights=True)
    feeds = {"prompt": IDS[:1], "answer": IDS[:1]}
    return functools.partial(placed, feeds, bundle=bundle, task="generate")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_decoders_steps_replay_one_graph_from_any_thread(placed_decoder, precision):
    found = placed_decoder(precision)
    assert isinstance(found, list), found
    on_host, captures, replays, has_failed = found
    assert {*on_host} <= {"Gather", "Cast"} and captures == 1 and replays >= 10 and not has_failed


def test_a_decoder_steps_on_after_a_failed_capture(placed_decoder):
    assert placed_decoder("fp16", FAIL_CAPTURE="1")[2:] == [0, True]


@pytest.mark.parametrize(("distance", "converted"), [("0", 1), ("5000", 0)])
def test_lengths_leaves_a_mask_with_a_window_of_any_width(job_folder, distance, converted):
    graph = f"""(float[n, s, 8] x, int64[n, s] attention_mask) => (float[n, s, 8] y)
        <int64 zero = {{0}}, int64 one = {{1}}, int64[1] last = {{-1}}, int64[2] middle = {{1, 2}},
         int64 width = {{{distance}}}, float shown = {{0}}, float hidden = {{-1e30}}> {{
        shape = Shape(x)  s = Gather(shape, one)  keys = Range(zero, s, one)
        queries = Unsqueeze(keys, last)  reach = Add(keys, width)
        near = {"LessOrEqual(queries, reach)" if int(distance) else "LessOrEqual(zero, queries)"}
        real = Cast<to = 9>(attention_mask)  wide = Unsqueeze(real, middle)  seen = And(wide, near)
        bias = Where(seen, shown, hidden)
        y = com.microsoft.MultiHeadAttention<num_heads = 2>(x, x, x, "", "", bias) }}"""
    onnx.save(parse(graph), MAIN)
    built = build(Build(Bundle("."), "built", "lengths", {}))
    assert built.facts.get("masks_as_lengths", 0) == converted
