"""Import the slow libraries once, then fork a worker for each order on standard input.

An order is a JSON line of folder, request and outcome; the answer is a line with the exit status.
The server itself never reads a drop, so every fork is a fresh process.
"""

import contextlib
import ctypes
import gc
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

from onnxd.messages import IN_SANDBOX
from onnxd.worker.process.handlers import handle

_WORKER_MODULES = ("verify.prove", "providers.probe", "export.portable", "export.sources.onnx_file")
_EXPORTER_MODULES = (
    *("torch._dynamo", "torch.onnx._internal.exporter._compat"),
    "onnxscript.function_libs.torch_lib.ops",
)
_MODULES_BY_DROP_KIND = {
    "": (),
    "file": _EXPORTER_MODULES,
    "pretrained": (*_EXPORTER_MODULES, "transformers.modeling_utils", "sentence_transformers"),
}
_PR_SET_DUMPABLE = 4
# At Python's default, collecting takes a fifth of the time to import PyTorch and export with it.
_OBJECTS_PER_COLLECTION = 10_000


def serve(drop_kind: str) -> None:
    """With a `drop_kind`, also import what exporting such a drop from PyTorch needs."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Libraries print, and that must not reach the daemon as an answer.
    confined = IN_SANDBOX in os.environ and os.getpid() == 1
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    for module in (
        *(f"onnxd.worker.{name}" for name in _WORKER_MODULES),
        *_MODULES_BY_DROP_KIND[drop_kind],
    ):
        with contextlib.suppress(Exception):  # A request that needs the module reports the error.
            importlib.import_module(module)
    onnx.defs.has("Abs")  # The first lookup builds every schema, which takes half a second.
    if confined:
        # Later jobs fork from this process, so no worker may trace it, open its files or end it.
        if ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0):
            sys.exit("The fork server cannot shield itself from its workers.")
        signal.signal(signal.SIGINT, signal.SIG_IGN)
    exits, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while order := sys.stdin.readline():
        child = os.fork()
        if child == 0:
            signal.set_wakeup_fd(-1)
            answers.close()
            os.close(exits)
            os.close(wakeup)
            if confined:
                ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 1, 0, 0, 0)  # For its own /proc files.
            _work(*json.loads(order))
        while True:
            exited, wait_status = os.waitpid(child, os.WNOHANG)
            if exited:
                break
            # The daemon sends nothing while a worker runs, so input means that the daemon has died.
            if sys.stdin in select.select([sys.stdin, exits], [], [])[0]:
                _end_everything()
            os.read(exits, 64)
        if confined:
            _end_strays()
        print(os.waitstatus_to_exitcode(wait_status), file=answers)
    _end_everything()


def _end_strays() -> None:
    """Kill what a worker has left running, which must not see the next job.

    This signals every process, so only process 1 of a sandbox may call it.
    """
    with contextlib.suppress(ProcessLookupError, ChildProcessError):
        while True:
            os.kill(-1, signal.SIGKILL)
            os.wait()


def _end_everything() -> NoReturn:
    os.killpg(0, signal.SIGKILL)
    os._exit(1)  # Process 1 of a sandbox ignores that signal, but its exit kills the rest.


def _work(folder: str, request: str, outcome: str) -> NoReturn:
    status = 1
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.chdir(folder)
        handle(Path(request), Path(outcome).absolute())
        status = 0
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
