"""Import the slow libraries once, then fork a worker for each order on standard input.

An order is a JSON line of folder, request and log; the answer is a line with the exit status.
The server itself never reads a drop, so every fork is a fresh process.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import select
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import onnx

from onnxd.worker.dispatch import handle

_PRELOAD = ("prove", "quality", "providers", "export", "formats.onnx_file")


def serve() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print, and that must not reach the daemon as an answer.
    for module in _PRELOAD:
        with contextlib.suppress(ImportError):  # The request that needs it will report it.
            importlib.import_module(f"onnxd.worker.{module}")
    onnx.defs.has("Abs")  # The first question builds every schema, which takes half a second.
    exits, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while order := sys.stdin.readline():
        if not (child := os.fork()):
            answers.close()
            _work(*json.loads(order))
        while not (done := os.waitpid(child, os.WNOHANG))[0]:
            # The daemon sends nothing while a worker runs, so input here means that it has died.
            if sys.stdin in select.select([sys.stdin, exits], [], [])[0]:
                os.killpg(0, signal.SIGKILL)
            os.read(exits, 64)
        print(os.waitstatus_to_exitcode(done[1]), file=answers)
    os.killpg(0, signal.SIGKILL)


def _work(folder: str, request: str, log: str) -> NoReturn:
    status = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), 1)
        os.dup2(1, 2)
        os.chdir(folder)
        handle(Path(request))
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
