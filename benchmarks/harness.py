"""What the benchmarks share: a scratch site, the daemon on it, and its memory."""

import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx
import psutil

from onnxd.runtime.hardware import cpu_features, cpu_name

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
PEERS = Path(__file__).parent / "peers"


def peer_python(name):
    """The interpreter of a peer's own environment, which is made on first use."""
    python = PEERS.with_name(".peers") / name / "bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
        subprocess.run([python, "-m", "pip", "install", "-qr", PEERS / f"{name}.txt"], check=True)
    return python


def processor():
    flags = sorted(
        cpu_features() & {"avx2", "avx512f", "avx512_vnni", "avx_vnni", "amx_int8", "asimddp"}
    )
    return f"{cpu_name()}, {psutil.cpu_count()} cores, {' '.join(flags)}"


class Site:
    def __init__(self, root, config):
        self.root, self.inbox, self.outbox = root, root / "inbox", root / "outbox"
        self.inbox.mkdir(parents=True, exist_ok=True)
        (root / "config.toml").write_text(config)

    def start(self, *flags):
        with (self.root / "log").open("a") as log:
            command = [sys.executable, "-m", "onnxd", "run", *flags]
            return psutil.Popen(command, cwd=self.root, stderr=log)

    def run_once(self):
        """Handle the inbox, and return the peak resident bytes of the daemon with its workers."""
        daemon, peak = self.start("--once"), 0
        while True:
            with suppress(psutil.Error):
                family = [daemon, *daemon.children(recursive=True)]
                peak = max(peak, sum(process.memory_info().rss for process in family))
            with suppress(psutil.TimeoutExpired):
                daemon.wait(0.25)
                return peak

    def rows(self, sql, *parameters):
        with closing(sqlite3.connect(f"file:{self.root}/state/onnxd.db?mode=ro", uri=True)) as db:
            db.row_factory = sqlite3.Row
            return [dict(row) for row in db.execute(sql, parameters)]

    def job(self, model):
        seconds = "(julianday(finished_at) - julianday(started_at)) * 86400 AS seconds"
        return self.rows(f"SELECT *, {seconds} FROM jobs WHERE model = ? ORDER BY id", model)[-1]

    def failure(self, model):
        return self.rows("SELECT message FROM failures WHERE model = ?", model)[-1]["message"]

    def manifest(self, model):
        return json.loads((self.outbox / model / "latest/manifest.json").read_bytes())


@contextmanager
def scratch_site(config=""):
    with tempfile.TemporaryDirectory(prefix="onnxd-benchmark-") as root:
        yield Site(Path(root), config)


def wait_for(condition, seconds=900, step=0.02):
    end = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > end:
            sys.exit("Timed out.")
        time.sleep(step)


def small_model(seed):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 18]> g (float[n, 64] x) => (float[n, 64] y) {
        hidden = MatMul(x, w)  active = Relu(hidden)  y = MatMul(active, w) }"""
    )
    weight = np.random.default_rng(seed).normal(size=(64, 64)).astype("f")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return model


def write_large_model(folder, width=4096, layers=38):
    """Write large.onnx with 2.5 GB of data. Return its size, an input and numpy's answer."""
    nodes = "".join(f"p{i} = MatMul(v{i}, w{i})  v{i + 1} = Tanh(p{i})  " for i in range(layers))
    ports = f"(float[n, {width}] v0) => (float[n, {width}] v{layers})"
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 18]> g {ports} {{{nodes}}}'
    )
    rng = np.random.default_rng(0)
    x = expected = rng.standard_normal((2, width), "f")
    with (folder / "large.data").open("wb") as data:
        for index in range(layers):
            weight = (rng.random((width, width), "f") - 0.5) * np.float32((12 / width) ** 0.5)
            expected = np.tanh(expected @ weight)
            tensor = model.graph.initializer.add(name=f"w{index}", dims=weight.shape, data_type=1)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": "large.data", "offset": data.tell(), "length": weight.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            weight.tofile(data)
        size = data.tell()
    (folder / "large.onnx").write_bytes(model.SerializeToString())
    return size, x, expected


def fetch(model, folder):
    """Put a Hugging Face model into `folder`, as a saved folder of plain files."""
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "*.txt", "*.model", "model.safetensors"]
    cached = snapshot_download(model, allow_patterns=patterns, ignore_patterns=["[!0-9]*/*"])
    subprocess.run(["cp", "-rL", cached, folder], check=True)
