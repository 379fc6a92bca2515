"""Import a drop's own Python: a model's definition, or a training script."""

import contextlib
import importlib.util
import os
import shutil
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


def builds_model(name: str) -> bool:
    """Told from the script's text, so that none of it runs."""
    return b"build_model" in Path(SNAPSHOT, name).read_bytes()


class Script:
    def __init__(
        self,
        name: str,
        policy: CodePolicy,
        writable: Path | None = None,
        root: Path = Path(SNAPSHOT),
    ) -> None:
        """It runs in its own folder, or in `writable`, which gets links to the files there."""
        require_trust(policy, name)
        self.name, path = name, (root / name).absolute()
        self.folder = writable or path.parent
        if writable:
            shutil.rmtree(writable, ignore_errors=True)
            shutil.copytree(path.parent, writable, copy_function=os.symlink)
        # Last, so that a file called timm.py cannot stand in for the library.
        folders = Path(name).parents[:-1] or [Path()]  # Its own, and those above it in the drop.
        sys.path += [str((root / folder).absolute()) for folder in folders]
        sys.dont_write_bytecode = True
        sys.argv = [str(path)]
        spec = importlib.util.spec_from_file_location("dropped", path)
        assert spec and spec.loader
        self.module: ModuleType = importlib.util.module_from_spec(spec)
        sys.modules["dropped"] = self.module
        guard = ' What only training needs belongs under `if __name__ == "__main__":`.'
        with self._running("does not import", guard, reads_data=writable is not None):
            spec.loader.exec_module(self.module)

    def has(self, function: str) -> bool:
        return callable(getattr(self.module, function, None))

    def call(self, function: str, *arguments: Any) -> Any:
        if not self.has(function):
            raise StageError(
                "definition", f"{self.name} has no {function}().", f"Define {TEMPLATE}."
            )
        with self._running(f"failed in {function}()", reads_data=function == "train_and_export"):
            return getattr(self.module, function)(*arguments)

    @contextlib.contextmanager
    def _running(self, what: str, advice: str = "", reads_data: bool = False) -> Iterator[None]:
        hint = f"Correct the script; the log has its output and the traceback.{advice}"
        # Scripts open the files beside them by relative paths.
        with (
            explained("script", f"{self.name} {what}", hint, reads_data),
            contextlib.chdir(self.folder),
        ):
            yield
