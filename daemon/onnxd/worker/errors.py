"""Turn libraries' exceptions into words for the user."""

from __future__ import annotations

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from onnxd.messages import SNAPSHOT, CodePolicy, StageError

_NOISE = re.compile(
    r"\x1b\[[0-9;]*m|\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(?:cc|h|cpp):\d+ (?:\S+ )?[\w:<>]+::~?\w+(?:\(.*?\)(?: const)?)?(?: \[with.*?\])? "
)

_FAILED_NODE = re.compile(r"Non-zero status code .*? running (\w+) node\. .*? Status Message: ")


def brief(error: BaseException, most: int = 400) -> str:
    """One line, with no traceback and none of the runtime's source locations."""
    text = _NOISE.sub("", str(error)).partition("Traceback (most")[0].strip().split("\n\n")[0]
    text = _FAILED_NODE.sub(r"\1: ", text)
    text = " ".join(text.replace(f"{Path.cwd() / SNAPSHOT}/", "").split())
    if not type(error).__module__.startswith(("onnxruntime", "onnxd")):
        text = f"{type(error).__name__}: {text}".rstrip(": ")
    return text if len(text) <= most else text[: most - 1] + "…"


def listed(names: list[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def user_line(error: BaseException) -> str:
    """Where in the dropped code this was raised, as " (net.py, line 3)", or nothing."""
    root = Path(SNAPSHOT).absolute()
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).is_relative_to(root):
            return f" ({Path(frame.filename).relative_to(root)}, line {frame.lineno})"
    return ""


@contextmanager
def explained(kind: str, what: str, hint: str) -> Iterator[None]:
    """Report any exception of the block as `what`, followed by the library's own words."""
    try:
        yield
    except StageError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError):
            extra = _EXTRAS.get(error.name or "")
            what_to_add = f'onnxd\'s "{extra}" extra' if extra else f"the package {error.name}"
            hint = f"Install {what_to_add} into onnxd's environment."
        raise StageError(kind, f"{what}{user_line(error)}: {brief(error)}", hint) from error


_EXTRAS = {
    "transformers": "huggingface",
    "PIL": "vision",
    "torchvision": "vision",
    "timm": "vision",
}


def require_trust(policy: CodePolicy, what: str) -> None:
    """Stop unless the administrator lets drops run code. `what` is the subject of the message."""
    if policy != "trust":
        why = ", and this version has no sandbox" if policy == "sandbox" else ""
        raise StageError(
            "code-refused",
            f'{what} can run code, but security.code is "{policy}"{why}.',
            'If you trust everyone who can write to the inbox, set code = "trust" under [security] '
            "in config.toml and restart onnxd. Otherwise drop an ONNX file, a Hugging Face "
            'folder, or plain weights with architecture = "torchvision:NAME" or "timm:NAME".',
        )
