"""Drop a model into a folder; get back the fastest artifact that gives the same answers."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxd.runtime.session import Model

__version__ = "0.3.0.dev0"

# Here, so that it is set before any module of ours can import the runtime.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def load(folder: str | os.PathLike[str], provider: str | None = None) -> Model:
    """Load a published version, as `load(provider)` in its run.py does."""
    from onnxd import runtime

    return runtime.load(provider, folder=folder)
