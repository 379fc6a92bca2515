"""Prometheus metrics, as a file for the node exporter's textfile collector."""

import time
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, Gauge, generate_latest

from onnxd.files import replace_text

_ARTIFACT_GAUGES = {
    "latency_seconds": ("p50_ms", 1e-3, "The median latency at the opt shape."),
    "speedup_ratio": ("speedup", 1, "The speed over the baseline."),
    "agreement_ratio": ("agreement", 1, "The share of answers equal to the source's."),
    "accuracy_ratio": ("accuracy", 1, "The accuracy on the drop's labelled samples."),
    "size_bytes": ("size_bytes", 1, "The size of model.onnx with its data."),
}


def write_metrics(path: Path, state: dict[str, Any]) -> None:
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"onnxd_{name}", meaning, labels, registry=registry)

    gauge("written_timestamp_seconds", "When the daemon wrote this file.").set(time.time())
    gauge("paused", "1 while the queue is paused.").set(bool(state["paused"]))
    jobs = gauge("jobs", "The jobs on record.", "state")
    for name, count in state["counts"].items():
        jobs.labels(name).set(count)
    version = gauge("latest_version", "The version that latest names.", "model")
    regression = gauge("regression", "1 if latest or the newest version has regressed.", "model")
    stale = gauge(
        "stale", "1 if the runtime or the hardware has changed since latest was built.", "model"
    )
    regressed_models = {row["model"] for row in state["regressions"]}
    stale_models = {row["model"] for row in state["stale"]}
    for row in state["best"]:
        version.labels(row["model"]).set(row["version"])
        regression.labels(row["model"]).set(row["model"] in regressed_models)
        stale.labels(row["model"]).set(row["model"] in stale_models)
    for name, (column, scale, meaning) in _ARTIFACT_GAUGES.items():
        artifact_gauge = gauge(name, meaning, "model", "provider")
        for row in state["best"]:
            if row[column] is not None:
                artifact_gauge.labels(row["model"], row["provider"]).set(row[column] * scale)
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_text(path, generate_latest(registry).decode())
