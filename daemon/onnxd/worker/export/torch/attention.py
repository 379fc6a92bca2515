"""Switch a transformers model to another attention function for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any


def _implementations(config: Any) -> dict[str, str]:
    """By sub-config. A lone name would spread to all of them, and a backbone may refuse it."""
    configs = {"": config} | {key: getattr(config, key, None) for key in config.sub_configs}
    names = {key: getattr(part, "_attn_implementation", None) for key, part in configs.items()}
    return {key: name for key, name in names.items() if name}


@contextlib.contextmanager
def attending_with(model: Any, name: str) -> Iterator[None]:
    """Each part gets its own function back, since an encoder's may differ from its decoder's."""
    parts = [part for part in model.modules() if hasattr(part, "set_attn_implementation")]
    implementations = [_implementations(part.config) for part in parts]
    try:
        for part in parts:
            part.set_attn_implementation(name)
        yield
    finally:
        for part, implementation in zip(parts, implementations, strict=True):
            part.set_attn_implementation(implementation)
