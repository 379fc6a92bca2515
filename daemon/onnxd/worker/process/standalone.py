"""Start the worker in any Python: only this package is borrowed, and none of its neighbours."""

import importlib.util
import runpy
import sys
from pathlib import Path

if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location(
        "onnxd", Path(__file__).parents[2] / "__init__.py"
    )
    assert spec and spec.loader
    sys.modules["onnxd"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
    runpy.run_module("onnxd.worker", run_name="__main__")
