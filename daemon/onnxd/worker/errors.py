"""Turn libraries' exceptions into words for the user."""

import errno
import os
import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from onnxd.messages import IN_SANDBOX, SNAPSHOT, CodePolicy, StageError, printable, private

_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.h:\d+: \w+: Assertion `.*?` failed: "
    r"|\S+\.(?:cc|h|cpp):\d+ (?:\S+ )?[\w:<>]+::~?\w+(?:\(.*?\)(?: const)?)?(?: \[with.*?\])? "
)

_PROGRAMMING_ERRORS = (AssertionError, AttributeError, LookupError, NameError, TypeError)
_PACKAGE = Path(__file__).parents[1]
_NUMPY, _STANDARD_LIBRARY = Path(np.__file__).parent, Path(os.__file__).parent
_SANDBOX_ERRNOS = (errno.EROFS, errno.ENOENT, errno.ENETUNREACH, None)
_FAILED_NODE = re.compile(r"Non-zero status code .*? running (\w+) node\. .*? Status Message: ")


def brief(error: BaseException, limit: int = 400) -> str:
    """One line, with no traceback and none of the runtime's source locations."""
    text = _NOISE.sub("", printable(error, "\n"))
    text = text.partition("Traceback (most")[0].strip().partition("\n\n")[0]
    text = _FAILED_NODE.sub(r"\1: ", text)
    text = " ".join(text.replace(f"{Path.cwd() / SNAPSHOT}/", "").split())
    if not type(error).__module__.startswith(("onnxruntime", "onnxd")):
        text = f"{type(error).__name__}: {text}".rstrip(": ")
    return text if len(text) <= limit else text[: limit - 1] + "…"


def blames_disk(error: BaseException | None) -> bool:
    """The runtime and PyTorch tell of a full disk only in the system's words."""
    if error is None:
        return False
    phrases = (os.strerror(code) for code in (errno.ENOSPC, errno.EDQUOT))
    return any(phrase in str(error) for phrase in phrases) or blames_disk(error.__cause__)


def is_own_fault(error: BaseException) -> bool:
    """Whether onnxd's code has tripped by itself, and neither a library nor a check has refused."""
    if not isinstance(error, _PROGRAMMING_ERRORS):
        return False
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        file = Path(frame.filename)
        if file.is_relative_to(_PACKAGE):
            return not (frame.line or "").startswith("raise")
        if not file.is_relative_to(_NUMPY) and file.parent != _STANDARD_LIBRARY:
            return False
    return False


def reason_to_withhold(error: Exception) -> str:
    """Why a method or a graph is left out of a version, as the end of a sentence."""
    if is_own_fault(error):
        return f"a fault in onnxd, not in the drop ({brief(error, 200)})"
    text = error.failure.message if isinstance(error, StageError) else brief(error, 200)
    return text.removeprefix("ValueError: ").rstrip(".")


def listed(names: list[str], limit: int = 6) -> str:
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def user_line(error: BaseException) -> str:
    """Where in the dropped code this was raised, as " (net.py, line 3)", or nothing."""
    root = Path(SNAPSHOT).absolute()
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if Path(frame.filename).is_relative_to(root):
            return f" ({Path(frame.filename).relative_to(root)}, line {frame.lineno})"
    return ""


@contextmanager
def explained(kind: str, problem: str, hint: str, reads_samples: bool = False) -> Iterator[None]:
    """Report any exception of the block as `problem`, followed by the library's own words.

    Where the block `reads_samples`, those words may quote one.
    """
    try:
        yield
    except StageError:
        raise
    except (Exception, SystemExit) as error:
        line = user_line(error)
        if isinstance(error, ModuleNotFoundError):
            hint = _to_install((error.name or "").partition(".")[0], bool(line))
        elif line and re.search("CUDA|NVIDIA", str(error)):
            hint = "Keep the model and its inputs on the CPU, where they are exported."
        elif (
            isinstance(error, OSError)
            and error.errno in _SANDBOX_ERRNOS
            and line
            and IN_SANDBOX in os.environ
        ):
            hint += (
                " The sandbox has no network, so build a model without its pretrained weights. It "
                "shows only the drop and security.readable, and lets a script write only to its "
                "working folder and those that it is given."
            )
        cause = private(brief(error)) if reads_samples else brief(error)
        raise StageError(kind, f"{problem}{line}: {cause}", hint) from error


_EXTRAS = {
    "transformers": "huggingface",
    "peft": "huggingface",
    "sentence_transformers": "huggingface",
    "mobius": "huggingface",
    "soundfile": "huggingface",
    "joblib": "tables",
    "lightgbm": "tables",
    "openpyxl": "tables",
    "pandas": "tables",
    "pyarrow": "tables",
    "skl2onnx": "tables",
    "sklearn": "tables",
    "treelite": "tables",
    "xgboost": "tables",
    "PIL": "vision",
    "torchvision": "vision",
    "timm": "vision",
}


def _to_install(module: str, imported_by_drop: bool) -> str:
    if module in _EXTRAS:
        return f'Install onnxd\'s "{_EXTRAS[module]}" extra into its environment.'
    hint = f"Install the package that has {module} into onnxd's environment."
    if imported_by_drop:
        hint += f" If {module} is your own code, drop a folder with it, model.py and the weights."
    return hint


def require_trust(policy: CodePolicy, subject: str) -> None:
    """Stop unless this worker may run a drop's code. `subject` names the code in the message."""
    if policy == "trust" or (policy == "sandbox" and IN_SANDBOX in os.environ):
        return
    if policy == "sandbox":
        raise StageError(
            "no-sandbox",
            f"{subject} can run code, and there is no sandbox to run it in.",
            "Install bubblewrap (`onnxd doctor` says if it works). Or, if "
            'you trust everyone who can write to the inbox, set code = "trust" under [security] '
            "in config.toml.",
        )
    raise StageError(
        "code-refused",
        f'{subject} can run code, but security.code is "refuse".',
        'Set code = "sandbox" or "trust" under [security] in config.toml. Or drop an ONNX file, a '
        'Hugging Face folder, or plain weights with architecture = "torchvision:NAME" or '
        '"timm:NAME".',
    )
