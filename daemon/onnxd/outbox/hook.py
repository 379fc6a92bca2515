"""Run the administrator's command, with an event as JSON on its standard input."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from typing import Any

from onnxd.config import Config
from onnxd.messages import StageError

_HINT = "Check [hook] in config.toml. It is not run again for this event."


def run_hook(config: Config, event: dict[str, Any], heartbeat: Callable[[], object]) -> None:
    command, end = config.hook.command, time.monotonic() + config.hook.seconds
    environment = {name: value for name, value in os.environ.items() if name != "NOTIFY_SOCKET"}
    # Files, not pipes: a command that reads nothing, or leaves a child behind, blocks nobody.
    with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as output:
        given.write(json.dumps(event).encode() + b"\n")
        given.seek(0)
        try:
            process = subprocess.Popen(
                command,
                stdin=given,
                stdout=output,
                stderr=output,
                cwd=config.file.parent if config.file else None,
                env=environment,
                start_new_session=True,
            )
        except OSError as error:
            message = f"The hook {command[0]} does not start: {error.strerror}."
            raise StageError("hook", message, _HINT) from error
        try:
            while process.poll() is None:
                if time.monotonic() > end:
                    message = f"The hook did not end within {config.hook.seconds:g} s."
                    raise StageError("hook", message, _HINT)
                heartbeat()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(0.25)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            raise
        if process.returncode:
            output.seek(max(output.seek(0, os.SEEK_END) - 300, 0))
            last_words = " ".join(output.read(300).decode(errors="replace").split())
            message = f"The hook exited with status {process.returncode}. {last_words}".strip()
            raise StageError("hook", message, _HINT)
