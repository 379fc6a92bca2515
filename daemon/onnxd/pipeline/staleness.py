"""Which versions were built with a runtime, a driver or hardware that has since changed."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from onnxd.config import Config
from onnxd.outbox.publish import replace_text
from onnxd.pipeline.finished import digest

# By provider, the facts of each machine on which it works.
Offered = dict[str, list[dict[str, Any]]]
_FILE = "providers.json"
_LABELS = {
    "onnxruntime": "ONNX Runtime",
    "tensorrt": "TensorRT",
    "name": "hardware",
    "driver_cuda_version": "driver for CUDA",
}


def installation(config: Config) -> str:
    """Changes with whatever could change a provider's facts, and takes milliseconds to tell."""
    folders = [Path(folder) for folder in sys.path[1:] if folder]
    for provider in config.providers.values():
        folders += (
            provider.python.parent.parent.glob("lib/*/site-packages") if provider.python else ()
        )
    packages = {
        path.name
        for folder in folders
        for path in folder.glob("*.dist-info")
        if path.name.startswith(("onnxruntime", "tensorrt", "nvidia"))
    }
    nvidia, lines = Path("/proc/driver/nvidia"), set[str]()
    for path in (Path("/proc/cpuinfo"), nvidia / "version", *nvidia.glob("gpus/*/information")):
        with contextlib.suppress(OSError):
            lines |= set(
                re.findall(r"(?m)^(?:model name|flags|Features|NVRM|Model).*", path.read_text())
            )
    tables = {name: provider.model_dump() for name, provider in config.providers.items()}
    return digest([sorted(packages), sorted(lines), os.cpu_count(), tables])


def _subject(config: Config) -> str:
    """A fleet's providers are its workers', whatever is installed here."""
    return config.fleet.scheduler or installation(config)


def record(config: Config, offered: Offered) -> None:
    if offered != recorded(config):
        body = {"installation": _subject(config), "offered": offered}
        replace_text(config.paths.state / _FILE, json.dumps(body))


def recorded(config: Config) -> Offered | None:
    """What the daemon last found, unless something has been installed or replaced since."""
    try:
        body = json.loads((config.paths.state / _FILE).read_bytes())
    except (OSError, ValueError):
        return None
    offered: Offered = body["offered"]
    return offered if body["installation"] == _subject(config) else None


def _telling(facts: dict[str, Any]) -> dict[str, Any]:
    versions = {key: facts["versions"].get(key) for key in ("onnxruntime", "tensorrt")}
    return versions | dict(facts["hardware"])


def _reasons(built: dict[str, Any], offered: Offered) -> Iterator[str]:
    for name, facts in built.items():
        # Where a provider has stopped working, building again would only lose its artifact.
        if not (machines := [_telling(own) for own in offered.get(name, ())]):
            continue
        if facts is None:
            yield f"{name} works now"
        elif (old := _telling(facts)) not in machines:
            for key, new in machines[0].items():
                if new != old.get(key):
                    yield f"{name}: {_LABELS.get(key, key)} {old.get(key)} is now {new}"


def stale(latest: Iterable[dict[str, Any]], offered: Offered) -> list[dict[str, Any]]:
    """Those of the `latest` jobs that would be built differently today, each with its `reason`."""
    return [
        {key: job[key] for key in ("id", "model", "version")} | {"reason": reason}
        for job in latest
        if (reason := "; ".join(_reasons(job["environment"], offered)))
    ]
