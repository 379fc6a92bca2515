"""Which providers really work here. Each is proven once, by running a graph on it."""

import contextlib
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxd.config import Config
from onnxd.executors import Invocation
from onnxd.executors.local import LocalExecutor
from onnxd.files import digest
from onnxd.messages import CheckProvider, Failure, ProviderFacts, StageError

# By provider, the facts of each machine on which it works.
Offered = dict[str, list[dict[str, Any]]]
_RECHECK_SECONDS = 120
_CHECK_TIMEOUT_SECONDS = 120


def installation(config: Config) -> str:
    """A digest of everything that could change a provider's facts. It takes milliseconds."""
    folders = [Path(folder) for folder in sys.path[1:] if folder]
    for provider in config.providers.values():
        if provider.python:
            folders += provider.python.parent.parent.glob("lib/*/site-packages")
    packages = {
        path.name
        for folder in folders
        for path in folder.glob("*.dist-info")
        if path.name.startswith(("onnxruntime", "openvino", "tensorrt", "nvidia"))
    }
    nvidia, lines = Path("/proc/driver/nvidia"), set[str]()
    for path in (Path("/proc/cpuinfo"), nvidia / "version", *nvidia.glob("gpus/*/information")):
        with contextlib.suppress(OSError):
            lines |= set(
                re.findall(r"(?m)^(?:model name|flags|Features|NVRM|Model).*", path.read_text())
            )
    tables = {name: provider.model_dump() for name, provider in config.providers.items()}
    return digest([sorted(packages), sorted(lines), os.cpu_count(), tables])


class Providers:
    def __init__(self, config: Config, executor: LocalExecutor) -> None:
        self._config, self._executor = config, executor
        self._known: dict[str, ProviderFacts | Failure] = {}
        self._installation, self._recheck_at = installation(config), 0.0

    def notice_upgrade(self) -> None:
        """After an upgrade, drop the old checks and the fork servers that hold the old runtime."""
        if (now := installation(self._config)) != self._installation:
            self._installation, self._known = now, {}
            self._executor.close()

    def check(self, name: str, heartbeat: Callable[[], object] = int) -> ProviderFacts | Failure:
        known = self._known.get(name)
        # A failure is checked again, since a driver may come up after the daemon.
        if not isinstance(known, ProviderFacts):
            request = CheckProvider(replace(self._config.session(name), cache_option=""))
            with tempfile.TemporaryDirectory() as scratch:
                log = Path(scratch, "check.log")
                invocation = Invocation(
                    None,
                    log,
                    _CHECK_TIMEOUT_SECONDS,
                    name,
                    tick=lambda _: heartbeat(),
                    waiting=lambda _: heartbeat(),
                )
                try:
                    known = self._executor.run(request, invocation)
                except StageError as error:
                    known = _explain(error.failure, invocation.log)
            self._known[name] = known
        return known

    def survey(self, heartbeat: Callable[[], object] = int) -> dict[str, ProviderFacts | Failure]:
        """Every provider, as it was last found. Failures are checked again now and then."""
        self.notice_upgrade()
        if time.monotonic() > self._recheck_at:
            self._recheck_at = time.monotonic() + _RECHECK_SECONDS
            self._known = {
                name: facts
                for name, facts in self._known.items()
                if isinstance(facts, ProviderFacts)
            }
        return {
            name: self._known.get(name) or self.check(name, heartbeat)
            for name in self._config.providers
        }

    def offered(self, heartbeat: Callable[[], object] = int) -> Offered:
        return as_offered(self.survey(heartbeat))


def as_offered(survey: dict[str, ProviderFacts | Failure]) -> Offered:
    return {
        name: [facts.environment]
        for name, facts in survey.items()
        if isinstance(facts, ProviderFacts)
    }


def survey_aside(config: Config) -> dict[str, ProviderFacts | Failure]:
    """Survey in a temporary folder, as a command may be unable to write to the state."""
    with (
        tempfile.TemporaryDirectory() as sandboxes,
        contextlib.closing(LocalExecutor(config, Path(sandboxes))) as executor,
    ):
        return Providers(config, executor).survey()


def _explain(failure: Failure, log: Path) -> Failure:
    """Reword a timeout or a crash, which the executor describes as if it were a job's stage."""
    if failure.kind == "timeout":
        message = f"its check timed out after {_CHECK_TIMEOUT_SECONDS:g} s"
        hint = (
            "The check only starts the runtime and runs a tiny model. "
            "Look for a hung driver or an overloaded machine, then run `onnxd doctor`."
        )
        return Failure(failure.kind, message, hint)
    if failure.kind != "crash":
        return failure
    last = log.read_text(errors="replace").strip().rpartition("\n")[2]
    hint = "Its environment needs Python 3.11 or later, numpy, onnx and its runtime."
    return Failure(failure.kind, f"its worker does not start: {last or failure.message}", hint)
