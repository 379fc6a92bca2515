"""Which versions were built with a runtime, a driver or hardware that has since changed."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from onnxd.config import Config
from onnxd.executors.providers import Offered, as_offered, installation, survey_aside
from onnxd.files import replace_text

_FILE = "providers.json"
_surveys: dict[str, Offered] = {}
_LABELS = {
    "onnxruntime": "ONNX Runtime",
    "openvino": "OpenVINO",
    "tensorrt": "TensorRT",
    "name": "hardware",
    "driver_cuda_version": "driver for CUDA",
}


def _installation_key(config: Config) -> str:
    """A fleet's providers are its workers', whatever is installed here."""
    return config.fleet.scheduler or installation(config)


def record(config: Config, offered: Offered) -> None:
    if offered != recorded(config):
        body = {"installation": _installation_key(config), "offered": offered}
        replace_text(config.paths.state / _FILE, json.dumps(body))


def recorded(config: Config) -> Offered | None:
    """What the daemon last found, unless something has been installed or replaced since."""
    try:
        body = json.loads((config.paths.state / _FILE).read_bytes())
    except (OSError, ValueError):
        return None
    offered: Offered = body["offered"]
    return offered if body["installation"] == _installation_key(config) else None


def offered_now(config: Config) -> Offered:
    """The providers that work now.

    After an upgrade that the daemon has not seen yet, the first call takes a few seconds.
    """
    offered = recorded(config)
    if offered is not None:
        return offered
    if config.fleet.scheduler:
        return {}
    if (key := installation(config)) not in _surveys:
        _surveys[key] = as_offered(survey_aside(config))
    return _surveys[key]


def _relevant(facts: dict[str, Any]) -> dict[str, Any]:
    versions = {key: facts["versions"].get(key) for key in ("openvino", "onnxruntime", "tensorrt")}
    return versions | dict(facts["hardware"])


def _reasons(built: dict[str, Any], offered: Offered) -> Iterator[str]:
    for name, facts in built.items():
        # Where a provider has stopped working, building again would only lose its artifact.
        machines = [_relevant(machine) for machine in offered.get(name, ())]
        if not machines:
            continue
        if facts is None:
            yield f"{name} works now"
        elif (old := _relevant(facts)) not in machines:
            for key, new in machines[0].items():
                if key == "openvino" and new and not old[key]:
                    yield f"{name} runs on OpenVINO's own runtime now"
                    break
                if new != old.get(key):
                    yield f"{name}: {_LABELS.get(key, key)} {old.get(key)} is now {new}"


def stale(latest: Iterable[dict[str, Any]], offered: Offered) -> list[dict[str, Any]]:
    """Those of the `latest` jobs that would be built differently today, each with its `reason`."""
    stale_jobs = []
    for job in latest:
        if reason := "; ".join(_reasons(job["environment"], offered)):
            stale_jobs.append(
                {
                    "id": job["id"],
                    "model": job["model"],
                    "version": job["version"],
                    "reason": reason,
                }
            )
    return stale_jobs
