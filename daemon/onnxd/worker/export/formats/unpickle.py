"""Read a checkpoint without running anything that its pickle names.

`weights_only=True` refuses a whole file for one numpy scalar or Namespace. Here only tensors and
dictionaries are rebuilt; every other object becomes an inert record of its name and state.
"""

from __future__ import annotations

import pickle
import types
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


class Inert(dict[Any, Any]):
    """Accepts whatever a pickle does to an object. Its attributes become its items."""

    origin = ("", "")

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __call__(self, *_: Any, **__: Any) -> Inert:
        return self

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            self.update(state)

    def extend(self, _: Any) -> None:
        pass

    append = add = extend


def _tensor(storage: Any, offset: int, size: Any, stride: Any, *rest: Any) -> torch.Tensor:
    dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage.dtype)
    return torch.empty(0, dtype=dtype).set_(storage._untyped_storage, offset, size, stride)


_REBUILT: dict[tuple[str, str], Callable[..., Any]] = {
    **{("torch._utils", f"_rebuild_tensor{version}"): _tensor for version in ("", "_v2", "_v3")},
    ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
    ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor"): lambda data, *_: data,
    ("torch._tensor", "_rebuild_from_type_v2"): lambda rebuild, _, arguments, __: rebuild(
        *arguments
    ),
    ("torch", "Size"): tuple,
    ("collections", "OrderedDict"): OrderedDict,
}


def _load(path: Path, unpickler: type[pickle.Unpickler]) -> Any:
    module = types.SimpleNamespace(
        __name__="pickle",
        Unpickler=unpickler,
        load=lambda file, **how: unpickler(file, **how).load(),
    )
    mapped = zipfile.is_zipfile(path)
    return torch.load(path, "cpu", pickle_module=module, weights_only=False, mmap=mapped)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if rebuild := _REBUILT.get((module, name)):
            # A wrapper each time, so that the pickle cannot alter the function that we keep.
            return lambda *arguments: rebuild(*arguments)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return types.SimpleNamespace(dtype=torch.uint8)  # All that torch.load asks of it.
        return type("Inert", (Inert,), {"origin": (module, name)})


def load_inert(path: Path) -> Any:
    return _load(path, _InertUnpickler)


def load_trusted(path: Path, definition: types.ModuleType | None) -> Any:
    """Unpickle in full. Classes that cannot be imported come from the definition."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            try:
                return super().find_class(module, name)
            except (ImportError, AttributeError):
                if not hasattr(definition, name):
                    raise
                return getattr(definition, name)

    return _load(path, Unpickler)
