"""Drop a model into a folder; get back the fastest artifact that gives the same answers."""

import os
import uuid
from pathlib import Path
from typing import Any

__version__ = "0.3.0"

# Here, so that it is set before any module of ours can import the runtime.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"


def load(folder: str | os.PathLike[str], provider: str | None = None) -> Any:
    """Load a published version by its own code, as `load(provider)` in its run.py does."""
    # Resolved once, so that a `latest` link that moves meanwhile cannot mix two versions.
    script = Path(folder).resolve() / "run.py"
    # Not runpy, which swaps sys.argv and a module while it works, unsafely among threads.
    names: dict[str, Any] = {"__name__": f"onnxd_run_{uuid.uuid4().hex}", "__file__": str(script)}
    exec(compile(script.read_bytes(), script, "exec"), names)
    return names["load"](provider)
