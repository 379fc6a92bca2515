"""Keep objects that own threads apart for each process, since threads do not survive a fork."""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class PerProcess(Generic[Value]):
    """A value that each process creates for itself, at its first use.

    Subscript it only in annotations: typing's cache would keep a version's code alive.
    """

    def __init__(self) -> None:
        self._values: dict[int, Value] = {}
        # By process too, since a lock that is held during a fork stays held in the child.
        self._locks: dict[int, threading.Lock] = {}

    def get(self, create: Callable[[], Value]) -> Value:
        pid = os.getpid()
        if (value := self._values.get(pid)) is None:
            with self._locks.setdefault(pid, threading.Lock()):
                if (value := self._values.get(pid)) is None:
                    value = self._values[pid] = create()
        return value

    def discard(self, value: Value) -> None:
        """Have the next `get` create another, unless another thread has seen to that."""
        pid = os.getpid()
        with self._locks[pid]:
            if self._values.get(pid) is value:
                del self._values[pid]

    def is_inherited(self) -> bool:
        """Whether only an ancestor of this process has created the value."""
        return bool(self._values) and os.getpid() not in self._values

    # The defaults are bound early, since this may run while the interpreter clears its modules.
    def __del__(self, getpid: Any = os.getpid, ctypes: Any = ctypes) -> None:
        for pid, value in self._values.items():
            if pid != getpid():
                # Never freed: its destructor would wait for threads that this process lacks.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
