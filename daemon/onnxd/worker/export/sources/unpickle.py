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
from typing import Any, BinaryIO

import torch


class Inert(dict[Any, Any]):
    """Stands in for any pickled object, and stores that object's attributes as items."""

    # The module and the name of the class that the pickle asked for.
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


def _rebuild_tensor(storage: Any, offset: int, size: Any, stride: Any, *rest: Any) -> torch.Tensor:
    dtype = next((item for item in rest if isinstance(item, torch.dtype)), storage.dtype)
    return torch.empty(0, dtype=dtype).set_(storage._untyped_storage, offset, size, stride)


def _rebuild_subclass(rebuild: Any, _subclass: Any, arguments: Any, _state: Any) -> Any:
    """An instance of a tensor's subclass becomes a plain tensor."""
    return rebuild(*arguments)


_REBUILDERS: dict[tuple[str, str], Callable[..., Any]] = {
    **{
        ("torch._utils", f"_rebuild_tensor{version}"): _rebuild_tensor
        for version in ("", "_v2", "_v3")
    },
    ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
    ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
    ("torch._utils", "_rebuild_device_tensor_from_cpu_tensor"): lambda data, *_: data,
    ("torch._tensor", "_rebuild_from_type_v2"): _rebuild_subclass,
    ("torch", "Size"): tuple,
    ("collections", "OrderedDict"): OrderedDict,
}


def _load(path: Path | BinaryIO, unpickler: type[pickle.Unpickler]) -> Any:
    module = types.SimpleNamespace(
        __name__="pickle",
        Unpickler=unpickler,
        load=lambda file, **options: unpickler(file, **options).load(),
    )
    can_mmap = isinstance(path, Path) and zipfile.is_zipfile(path)
    return torch.load(path, "cpu", pickle_module=module, weights_only=False, mmap=can_mmap)


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if rebuild := _REBUILDERS.get((module, name)):
            # Return a new wrapper, so that the pickle cannot alter the shared function.
            return lambda *arguments: rebuild(*arguments)
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return types.SimpleNamespace(dtype=torch.uint8)  # torch.load reads only its dtype.
        return type("Inert", (Inert,), {"origin": (module, name)})


def load_inert(path: Path | BinaryIO) -> Any:
    return _load(path, _InertUnpickler)


def load_inert_pickle(path: Path) -> Any:
    """A plain pickle, which torch.save did not write."""
    with path.open("rb") as file:
        return _InertUnpickler(file).load()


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
