"""Read from a dropped file what grouping needs to know, without loading any model library."""

from __future__ import annotations

import functools
import json
import re
import tomllib
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from onnxd.inbox.listing import Listing, Stamp

T = TypeVar("T")
_MOST_TEXT = 16 << 20

# The fields of onnx.proto that lead from a model to a tensor's external-data entries.
_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
    "tensor": {13: "entry"},
}


def _once_per_change(default: T) -> Callable[[Callable[[Path], T]], Callable[[Listing, str], T]]:
    """Cache a reader by the file's stamp. A broken file gives `default`; its job will say why."""

    def decorate(reader: Callable[[Path], T]) -> Callable[[Listing, str], T]:
        @functools.lru_cache(maxsize=20_000)
        def cached(root: Path, path: str, _: Stamp) -> T:
            try:
                return reader(root / path)
            except (OSError, ValueError, LookupError, RecursionError, zipfile.BadZipFile):
                return default

        def read(listing: Listing, path: str) -> T:
            stamp = listing.files.get(path)
            return cached(listing.root, path, stamp) if stamp else default

        return read

    return decorate


def _varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("not a protobuf")


def _messages(file: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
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


def _locations(file: BinaryIO, end: int, kind: str) -> Iterator[str]:
    if kind == "entry":
        entry = {number: file.read(min(length, 4096)) for number, length in _messages(file, end)}
        if entry.get(1) == b"location":
            yield entry[2].decode()
        return
    for number, length in _messages(file, end):
        if inner := _FIELDS[kind].get(number):
            yield from _locations(file, file.tell() + length, inner)


def _text(path: Path) -> str:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_MOST_TEXT)


def _json_object(path: Path) -> dict[str, Any]:
    data = json.loads(_text(path))
    return data if isinstance(data, dict) else {}


@_once_per_change(frozenset[str]())
def referred_files(path: Path) -> frozenset[str]:
    """A model's external data or shards, relative to its folder."""
    if path.name.endswith(".index.json"):
        shards = _json_object(path)["weight_map"]
        return frozenset(map(str, shards.values() if isinstance(shards, dict) else ()))
    with path.open("rb") as file:
        return frozenset(_locations(file, path.stat().st_size, "model"))


@_once_per_change(False)
def needs_definition(path: Path) -> bool:
    """Whether this looks like bare weights, and not like a program or an ONNX graph."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
        return "data.pkl" in names and not names & {"constants.pkl", "archive_format"}
    with path.open("rb") as file:
        head = file.read(9)
    return head[:1] in (b"\x80", b"{") or head[8:] == b"{"


@_once_per_change(False)
def trains(path: Path) -> bool:
    return re.search(r"^(def|from .* import .*) *train_and_export\b", _text(path), re.M) is not None


@_once_per_change(frozenset[str]())
def quoted_names(path: Path) -> frozenset[str]:
    """File names that a script mentions, such as the configuration that it reads."""
    return frozenset(re.findall(r"""([\w .-]+\.\w+)["']""", _text(path)[:200_000]))


@_once_per_change(False)
def describes_model(path: Path) -> bool:
    """Whether a config.json is that of a Hugging Face or timm model."""
    return bool(_json_object(path).keys() & {"model_type", "architectures", "pretrained_cfg"})


@_once_per_change(dict[str, Any]())
def options(path: Path) -> dict[str, Any]:
    return tomllib.loads(_text(path))
