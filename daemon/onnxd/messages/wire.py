"""Messages as JSON. Decoding checks every type, since a worker may have run users' code.

A key that the type does not have is left out, so a message may hold more than its reader needs.
"""

import dataclasses
import functools
import json
import types
from pathlib import Path
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")
_MAX_CHARACTERS = 100_000
_hints = functools.cache(get_type_hints)


def dumps(message: Any) -> str:
    body = {"type": type(message).__name__, "body": dataclasses.asdict(message)}
    return json.dumps(body, indent=1)


def loads(text: str | bytes, *expected: type[T]) -> T:
    """Read a message that has one of the expected types, or raise ValueError."""
    data = json.loads(text)
    for kind in expected:
        if isinstance(data, dict) and data.get("type") == kind.__name__:
            return decode(kind, data.get("body"))
    raise ValueError("it holds an unexpected message")


def write(path: Path, message: Any) -> None:
    path.write_text(dumps(message), encoding="utf-8")


def read(path: Path, *expected: type[T]) -> T:
    return loads(path.read_bytes(), *expected)


def decode(kind: type[T], value: Any) -> T:
    return cast(T, _decode(kind, value))


def _decode(kind: Any, value: Any) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any or (origin is Literal and value in arguments):
        return value
    if origin in (Union, types.UnionType):
        for option in arguments:
            try:
                return _decode(option, value)
            except ValueError:
                continue
    elif origin is tuple and isinstance(value, list | tuple):
        return tuple(_decode(arguments[0], item) for item in value)
    elif origin is dict and isinstance(value, dict):
        return {key: _decode(arguments[1], item) for key, item in value.items()}
    elif isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = _hints(kind)
        try:
            return kind(
                **{key: _decode(hints[key], item) for key, item in value.items() if key in hints}
            )
        except TypeError as error:
            raise ValueError(f"not a {kind.__name__}: {error}") from error
    elif kind is str and type(value) is str:
        return value[:_MAX_CHARACTERS].encode(errors="replace").decode()  # No lone surrogates.
    elif type(value) is int:
        if kind in (int, float) and abs(value) < 2**63:  # SQLite holds no more.
            return value
    elif type(value) is kind:
        return value
    raise ValueError(f"expected {kind}, got {value!r:.80}")
