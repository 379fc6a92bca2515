"""Join a version's run.py from the modules under runtime/ that it needs."""

import ast
import itertools
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from onnxd.catalog.providers import provider_of
from onnxd.catalog.tasks import TASKS
from onnxd.messages import ChosenTask, Session

_HEAD = """from __future__ import annotations

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
"""

# By what a method takes: the modules that read it.
READERS: dict[str, tuple[str, ...]] = {
    "rows": (),
    "text": ("text",),
    "image": ("images",),
    "ids": (),
    "prompt": ("chat",),
    "audio": (),
}


def write_run_py(folder: Path, task: ChosenTask, sessions: Sequence[Session]) -> None:
    providers, row = [*map(provider_of, sessions)], TASKS[task.name]
    needed = [name for provider in providers for name in provider.runtime]
    needed += ["streams"] * any(own.piece for own in sessions)
    readers = READERS[task.serving.get("input", "rows")]
    needed += [*row.runtime, *readers] if task.serving or not row.method else []
    needed += ["cuda_cache"] * ({"cache", "cuda"} <= {*needed})
    imports, bodies = set[str](), []
    for name in dict.fromkeys(["session", *needed, "loading"]):
        text = resources.files("onnxd").joinpath(f"runtime/{name}.py").read_text(encoding="utf-8")
        docstring, *nodes = ast.parse(text).body
        head = list(
            itertools.takewhile(lambda n: isinstance(n, ast.Import | ast.ImportFrom), nodes)
        )
        imports |= {
            ast.unparse(node)
            for node in head
            if not getattr(node, "module", "").startswith(("onnxd", "__future__"))
        }
        bodies.append("\n".join(text.splitlines()[head[-1].end_lineno :]).strip())
    top = [ast.get_source_segment(text, docstring) or "", _HEAD, *sorted(imports)]
    (folder / "run.py").write_text(
        "\n\n\n".join(["\n".join(top), *bodies]) + "\n", encoding="utf-8"
    )
