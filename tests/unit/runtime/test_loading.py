"""run.py by itself."""

import json
import platform
import runpy
from dataclasses import asdict

import pytest

import onnxd
from models import publish
from onnxd import runtime
from onnxd.messages import Session
from sites import normal


@pytest.mark.parametrize(
    "foreign",
    [
        Session(requires={"machine": platform.machine() + "x"}),
        Session(requires={"cpu_features": {"avx512f": "avx512f" not in runtime.cpu_features()}}),
        Session("CUDAExecutionProvider", {"device_id": "999"}),
    ],
)
def test_missing_hardware_raises_or_warns_and_is_never_silent(tmp_path, foreign):
    publish(tmp_path, fast=foreign, portable=Session())
    run = runpy.run_path(str(tmp_path / "run.py"))
    with pytest.raises(run["UnavailableError"]):
        run["load"]("fast")
    with pytest.warns(RuntimeWarning, match='Not using "fast"'):
        assert onnxd.load(tmp_path).provider == "portable"


@pytest.mark.parametrize(("second", "chosen"), [(None, "cpu-ours"), ("a third", "cpu-theirs")])
def test_among_classes_of_one_provider_load_takes_this_hardwares(tmp_path, second, chosen):
    publish(tmp_path, **{"cpu-theirs": Session(), "cpu-ours": Session(), "portable": Session()})
    names = {
        "cpu-theirs": "another",
        "cpu-ours": second or runtime.hardware_name(asdict(Session())),
    }
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    manifest["hardware"] = {artifact: {"name": name} for artifact, name in names.items()}
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    assert onnxd.load(tmp_path).provider == chosen


def test_device_outputs_need_a_gpu(tmp_path):
    publish(tmp_path, cpu=Session())
    with pytest.raises(RuntimeError, match="GPU"):
        onnxd.load(tmp_path).run({"features": normal(1, 32)}, device_outputs=True)
