"""Switch a transformers model to another attention function for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def attending_with(model: Any, name: str) -> Iterator[None]:
    """Each part gets its own function back, since an encoder's may differ from its decoder's."""
    parts = [part for part in model.modules() if hasattr(part, "set_attn_implementation")]
    implementations = [part.config._attn_implementation for part in parts]
    try:
        for part in parts:
            part.set_attn_implementation(name)
        yield
    finally:
        for part, implementation in zip(parts, implementations, strict=True):
            part.set_attn_implementation(implementation)
