"""Typed records of the manifest. `from_dict` reads the stored form, and `to_dict` gives it back."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

# A field's metadata. An `optional` field has no key while it is None, a `record` is stored as a
# dict of its own, and `records` as a list of those.
OPTIONAL = {"optional": True}


@dataclass(frozen=True, kw_only=True)
class Record:
    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Keys that are not the record's are ignored."""
        return cls(**cls._read_fields(stored))

    @classmethod
    def _read_fields(cls, stored: Mapping[str, Any]) -> dict[str, Any]:
        values = {}
        for member in fields(cls):
            if member.name not in stored:
                continue
            value = stored[member.name]
            if "record" in member.metadata:
                value = member.metadata["record"].from_dict(value)
            elif "records" in member.metadata:
                value = [member.metadata["records"].from_dict(entry) for entry in value]
            values[member.name] = tuple(value) if isinstance(value, list) else value
        return values

    def to_dict(self) -> dict[str, Any]:
        stored: dict[str, Any] = {}
        for member in fields(self):
            value = getattr(self, member.name)
            if isinstance(value, Record):
                stored[member.name] = value.to_dict()
            elif "records" in member.metadata:
                stored[member.name] = [entry.to_dict() for entry in value]
            elif isinstance(value, tuple):
                stored[member.name] = list(value)
            elif value is not None or not member.metadata.get("optional"):
                stored[member.name] = value
        return stored
