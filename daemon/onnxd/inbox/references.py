"""Read from a dropped file what grouping needs to know, without loading any model library."""

import functools
import hashlib
import json
import re
import tomllib
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from onnxd.config import MAX_OPTIONS_BYTES
from onnxd.inbox.listing import Listing, Stamp
from onnxd.messages import booster_format, is_model_config, is_torch_pickle

T = TypeVar("T")
_MAX_TEXT_BYTES = 16 << 20
_HEAD_BYTES = 128

# The fields of onnx.proto that lead from a model to a tensor's external-data entries.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {13: "entry"},
}


class _LimitedReader:
    """A dropped file, of which the daemon reads only so much: it may be made to waste time."""

    def __init__(self, file: BinaryIO, name: str, size: int) -> None:
        self._file, self.name, self.size, self._left = file, name, size, _MAX_TEXT_BYTES * 2
        self.seek, self.tell = file.seek, file.tell

    def read(self, count: int = -1) -> bytes:
        count = min(self.size if count < 0 else count, self.size - self.tell())
        self._left -= max(count, 8)
        if self._left < 0:
            raise ValueError("too much to read")
        return self._file.read(max(count, 0))


def _once_per_change(
    default: T,
) -> Callable[[Callable[[_LimitedReader], T]], Callable[[Listing, str], T]]:
    """Cache a reader by the file's stamp. A broken file gives `default`; its job will say why."""

    def decorate(reader: Callable[[_LimitedReader], T]) -> Callable[[Listing, str], T]:
        @functools.lru_cache(maxsize=20_000)
        def cached(root: Path, targets: tuple[Path, ...], path: str, stamp: Stamp) -> T:
            try:
                with Listing(root, targets, {path: stamp}).open(path) as file:
                    return reader(_LimitedReader(file, path, stamp.size))
            except Exception:
                return default

        def read(listing: Listing, path: str) -> T:
            stamp = listing.files.get(path)
            if stamp is None or not stamp.size:
                return default
            return cached(listing.root, tuple(listing.link_targets), path, stamp)

        return read

    return decorate


def _varint(file: _LimitedReader) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a protobuf")


def _messages(file: _LimitedReader, end: int) -> Iterator[tuple[int, int]]:
    """Yield the number and length of each length-prefixed field, positioned at its start."""
    while file.tell() < end:
        number, wire_type = divmod(_varint(file), 8)
        if not number:
            raise ValueError("not a protobuf")
        if wire_type == 0:
            _varint(file)
            continue
        length = _varint(file) if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        following = file.tell() + length
        if following > end:
            raise ValueError("cut short")
        if wire_type == 2:
            yield number, length
        file.seek(following)


def _locations(file: _LimitedReader, end: int, kind: str) -> Iterator[str]:
    if kind == "entry":
        entry = {number: file.read(min(length, 4096)) for number, length in _messages(file, end)}
        if entry.get(1) == b"location":
            yield entry[2].decode()
        return
    for number, length in _messages(file, end):
        if inner := _FIELDS[kind].get(number):
            yield from _locations(file, file.tell() + length, inner)


def _text(file: _LimitedReader, limit: int = _MAX_TEXT_BYTES) -> str:
    return file.read(limit).decode("utf-8-sig", errors="replace")


def _json_object(file: _LimitedReader) -> dict[str, Any]:
    data = json.loads(_text(file))
    return data if isinstance(data, dict) else {}


def _members(file: _LimitedReader) -> list[zipfile.ZipInfo] | None:
    """The members of a zip archive, such as a checkpoint or an .npz. None for other files."""
    if file.read(4) != b"PK\x03\x04":
        return None
    return zipfile.ZipFile(cast(BinaryIO, file)).infolist()


@_once_per_change(frozenset[str]())
def referred_files(file: _LimitedReader) -> frozenset[str]:
    """A model's external data or shards, relative to its folder."""
    if file.name.endswith(".index.json"):
        shards = _json_object(file)["weight_map"]
        return frozenset(map(str, shards.values() if isinstance(shards, dict) else ()))
    return frozenset(_locations(file, file.size, "model"))


@_once_per_change(0)
def unpacked_size(file: _LimitedReader) -> int:
    return sum(member.file_size for member in _members(file) or ())


@_once_per_change(False)
def needs_definition(file: _LimitedReader) -> bool:
    """Whether this looks like bare weights, and not like a program or an ONNX graph."""
    if members := _members(file):
        names = {member.filename.rpartition("/")[2] for member in members}
        return "data.pkl" in names and not names & {"constants.pkl", "archive_format"}
    file.seek(0)
    head = file.read(_HEAD_BYTES)
    if booster_format(head):
        return False
    return is_torch_pickle(head) or b"{" in (head[:1], head[8:9])


@_once_per_change(False)
def is_booster(file: _LimitedReader) -> bool:
    return bool(booster_format(file.read(_HEAD_BYTES)))


@_once_per_change(False)
def trains(file: _LimitedReader) -> bool:
    lines = (line[:300] for line in _text(file, 1 << 20).splitlines())
    return any(re.match(r"(def +|from \S+ import .*\b)train_and_export\b", line) for line in lines)


@_once_per_change(False)
def mentions_build_model(file: _LimitedReader) -> bool:
    """As a function, and not as a method."""
    return bool(re.search(r"(?<![.\w])build_model\b(?!\(\s{0,99}(self|cls)\b)", _text(file)))


@_once_per_change(frozenset[str]())
def star_imports(file: _LimitedReader) -> frozenset[str]:
    return frozenset(re.findall(r"(?m)^from +([\w.]+) +import +\*", _text(file, 200_000)))


@_once_per_change(frozenset[str]())
def quoted_names(file: _LimitedReader) -> frozenset[str]:
    """File names that a script mentions, such as the configuration that it reads."""
    quoted = re.findall(r"""["'/]([\w .-]{1,255})(?=["'])""", _text(file, 200_000))
    return frozenset(name for name in quoted if "." in name)


@_once_per_change(False)
def describes_model(file: _LimitedReader) -> bool:
    return is_model_config(_json_object(file))


@_once_per_change(False)
def names_labels(file: _LimitedReader) -> bool:
    return not _json_object(file).keys().isdisjoint(("id2label", "label_names"))


@_once_per_change("")
def trained_on(file: _LimitedReader) -> str:
    """The name or path of an adapter's base."""
    return str(_json_object(file)["base_model_name_or_path"])


@_once_per_change(frozenset[str]())
def imported_packages(file: _LimitedReader) -> frozenset[str]:
    return frozenset(re.findall(r"(?m)^[ \t]*(?:from|import) +(\w+)", _text(file, 200_000)))


@_once_per_change(b"")
def digest(file: _LimitedReader) -> bytes:
    return hashlib.sha256(file.read(_MAX_TEXT_BYTES)).digest()


@_once_per_change(dict[str, Any]())
def options(file: _LimitedReader) -> dict[str, Any]:
    given = tomllib.loads(_text(file, MAX_OPTIONS_BYTES))
    return {key: given[key] for key in ("architecture", "custom_ops", "base") if key in given}


@_once_per_change(frozenset[str]())
def words(file: _LimitedReader) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", _text(file)))
