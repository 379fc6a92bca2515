"""A job's drop, its folders and its failures."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from onnxd.messages.privacy import private

# Set in the environment of a worker that is confined.
IN_SANDBOX = "ONNXD_SANDBOX"
SNAPSHOT = "snapshot"
WORK = "work"
TIMING_CACHE = f"{WORK}/timing-cache"
TEMPLATE = f"{WORK}/template.onnx"
VERSION = f"{WORK}/version"
PREVIOUS = f"{WORK}/previous"
PORTABLE = f"{VERSION}/portable"

# In a version: the tokenizer that run.py uses, and the winner in a form for other tools.
TOKENIZER, SHARED = "portable/tokenizer.json", "onnx"
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")

CodePolicy = Literal["sandbox", "trust", "refuse"]


@dataclass(frozen=True)
class Drop:
    """The files of one model by role, relative to the inbox and to the snapshot alike."""

    model: str
    source: str
    kind: Literal["file", "pretrained", "script"]
    definition: str | None = None
    options: str | None = None
    samples: str | None = None
    assets: tuple[str, ...] = ()
    # From `submit`: options that override the options file, and the hub's "org/name@commit".
    task: str | None = None
    effort: str | None = None
    hub: str | None = None
    # The folder of the model that an adapter tunes.
    base: str | None = None
    # Files around the model that look meant for onnxd, and are no part of any drop.
    unused: tuple[str, ...] = ()


def printable(text: object, keep: str = "") -> str:
    """Names and messages come from drops, and must not steer a terminal or turn a line round."""
    plain = _COLOURS.sub("", str(text))
    return "".join(char if char.isprintable() or char in keep else " " for char in plain)


@dataclass(frozen=True)
class Failure:
    """What went wrong (`message`) and what to do next (`hint`), in the user's terms."""

    kind: str
    message: str
    hint: str
    # The command that runs the request again, for as long as the job's files are kept.
    command: str = ""
    blames_disk: bool = False

    def __post_init__(self) -> None:
        for name in ("message", "hint"):
            object.__setattr__(self, name, printable(getattr(self, name), "\n"))


class StageError(Exception):
    def __init__(self, kind: str, message: str, hint: str, **more: Any) -> None:
        super().__init__(message)
        self.failure = Failure(kind, message, hint, **more)


def own_fault(error: BaseException, log_name: str) -> Failure:
    """For an error that onnxd did not foresee. Its text may quote a sample."""
    cause = f"{type(error).__name__}: {private(str(error)[:400])}"
    return Failure(
        "unexpected",
        f"This is a fault in onnxd, not in the drop: {cause}",
        f"{log_name} has the traceback, for a bug report.",
    )
