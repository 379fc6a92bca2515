"""Load a version by its own code, check it and warm it; and give its memory back."""

import contextlib
import ctypes
import gc
import inspect
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from PIL import Image

import onnxd
from onnxd.files import file_digest
from onnxd.messages import Manifest
from onnxd.server.versions import Version

# A runtime packs the weights again, widens those in 16 bits, and copies them for large batches.
_BYTES_PER_FILE_BYTE = 4
_BYTES_PER_VERSION = 50_000_000
# Enough to open the sessions that only large batches use.
_WARMING_TEXTS = ["The quick brown fox jumps over the lazy dog, and runs on."] * 64


def default_budget() -> float:
    """Half of the machine's memory, or of its container's."""
    total: int = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # No such file, or "max".
        total = min(total, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return total / 2


def estimate_bytes(version: Version, manifest: Manifest, artifact: str) -> int:
    files = manifest.files_of(manifest.bundle(artifact))
    size = sum((version.folder / name).stat().st_size for name in files)
    return _BYTES_PER_FILE_BYTE * size + _BYTES_PER_VERSION


def load_warm(version: Version, manifest: Manifest) -> Any:
    model = onnxd.load(version.folder)
    # Damaged weights may load, and then answer wrongly.
    for name, digest in manifest.files_of(manifest.bundle(model.provider)).items():
        if file_digest(version.folder / name) != digest:
            raise ValueError(f"{name} is not the file that was published")
    if manifest.task and manifest.task.serving:
        _warm(model, manifest.task.serving)
    return model


def _warm(model: Any, serving: Mapping[str, Any]) -> None:
    """The first call imports packages, and reads the tokenizer. No row is valid for every model."""
    method, kind = getattr(model, serving["method"]), serving["input"]
    if kind == "text":
        for texts in (_WARMING_TEXTS[:1], _WARMING_TEXTS):
            if serving["method"] == "rank":
                method("Who jumps?", texts)
            elif len(serving["outputs"]) == 2:  # It answers questions.
                method([("Who jumps?", texts[0])])
            else:
                method(texts)
    elif kind == "image":
        Image.new("RGB", (256, 256)).save(file := io.BytesIO(), "PNG")
        method([file])
    elif kind == "sound":
        method(np.zeros(16_000, np.float32))
    elif kind == "audio" and takes(method, "max_new_tokens"):
        method(np.zeros(16_000, np.float32), max_new_tokens=2)
    elif kind in ("prompt", "ids"):
        method("Hello" if kind == "prompt" else [0], max_new_tokens=2)


def takes(method: Any, keyword: str) -> bool:
    return keyword in inspect.signature(method).parameters


def release_memory() -> None:
    """A version's modules refer to each other, and glibc keeps freed memory until it is asked."""
    gc.collect()
    with contextlib.suppress(AttributeError):  # Another C library.
        ctypes.CDLL(None).malloc_trim(0)
