"""Import a drop's own Python: a model's definition, or a training script."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxd.messages import SNAPSHOT, CodePolicy, StageError
from onnxd.worker.errors import explained, require_trust

TEMPLATE = (
    "build_model(), which returns the torch.nn.Module, and example_inputs(), which returns a "
    "tuple of tensors"
)


class Script:
    def __init__(self, name: str, policy: CodePolicy) -> None:
        require_trust(policy, name)
        self.name, path = name, Path(SNAPSHOT, name).absolute()
        self.folder = path.parent
        # Last, so that a file called timm.py cannot stand in for the library.
        sys.path.append(str(self.folder))
        sys.dont_write_bytecode = True
        sys.argv = [str(path)]
        spec = importlib.util.spec_from_file_location("dropped", path)
        assert spec and spec.loader
        self.module: ModuleType = importlib.util.module_from_spec(spec)
        sys.modules["dropped"] = self.module
        with self._running("does not import"):
            spec.loader.exec_module(self.module)

    def has(self, function: str) -> bool:
        return callable(getattr(self.module, function, None))

    def call(self, function: str, *arguments: Any) -> Any:
        if not self.has(function):
            raise StageError(
                "definition", f"{self.name} has no {function}().", f"Define {TEMPLATE}."
            )
        with self._running(f"failed in {function}()"):
            return getattr(self.module, function)(*arguments)

    @contextlib.contextmanager
    def _running(self, what: str) -> Iterator[None]:
        hint = "Correct the script; the log has its output and the traceback."
        # Scripts open the files beside them by relative paths.
        with explained("script", f"{self.name} {what}", hint), contextlib.chdir(self.folder):
            yield
