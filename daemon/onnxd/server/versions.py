"""Find the version that a request names, without ever leaving the outbox."""

import contextlib
import re
from pathlib import Path
from typing import NamedTuple

from onnxd.outbox import manifest
from onnxd.outbox.publish import ModelFolder
from onnxd.server.errors import RequestError

_NAME = re.compile(r"([^./\0][^/\0]*)(?:/(?:latest|([0-9]{1,9})))?")


class Version(NamedTuple):
    model: str
    number: int
    folder: Path
    # Of its manifest. It tells a version from an earlier one that had the same number.
    written_ns: int


def _not_found(name: str) -> RequestError:
    message = f"There is no model {name!r:.100}. GET /v1/models lists them."
    return RequestError(404, message, "model", "model_not_found")


def split_name(name: str) -> tuple[str, int | None]:
    """The model and its version's number, which is None for `latest`."""
    if not (match := _NAME.fullmatch(name)):
        raise _not_found(name)
    return match[1], int(match[2]) if match[2] else None


def find_version(outbox: Path, model: str, number: int | None = None) -> Version:
    name = model if number is None else f"{model}/{number}"
    with contextlib.suppress(OSError, ValueError, RuntimeError):  # The last is a loop of links.
        folder = ModelFolder(outbox, model)
        if number is None:
            number = folder.latest()
        root = (folder.path / str(number)).resolve()
        if number is not None and root.is_relative_to(outbox):
            return Version(model, number, root, (root / manifest.FILE).stat().st_mtime_ns)
    raise _not_found(name)


def latest_versions(outbox: Path) -> list[Version]:
    found = []
    for link in sorted(outbox.glob("*/latest")):
        with contextlib.suppress(RequestError):
            found.append(find_version(outbox, link.parent.name))
    return found


def is_removed(outbox: Path, model: str) -> bool:
    """An outbox that is missing or empty may only be a disk that is not mounted."""
    try:
        names = [entry.name for entry in outbox.iterdir()]
    except OSError:
        return False
    return bool(names) and model not in names
