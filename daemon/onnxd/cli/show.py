"""`onnxd show`, on a terminal of 80 columns."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Annotated

from rich.table import Table

from onnxd.cli.common import JOB_NAME, AsJson, ConfigFile, configured, find_job
from onnxd.cli.output import console, grid
from onnxd.outbox.phrases import (
    comparable,
    kind,
    mean_ms,
    ms,
    over_library,
    pace,
    quality,
    sample_use,
    size,
    times,
    verdict,
)
from onnxd.store import reading, reports
from onnxd.store.reports import Row


def show(
    name: Annotated[str, JOB_NAME], config: ConfigFile = None, as_json: AsJson = False
) -> None:
    """Show one job's stages, candidates and reasons."""

    with configured(config) as settings:
        job = find_job(settings, name)
        with closing(reading.open_for_reading(settings.paths.state)) as db:
            report = reports.details(db, job)
        if as_json:
            print(json.dumps(report, indent=2))
        else:
            _print_job(report)


def _summary(job: Row) -> Iterator[tuple[str, str]]:
    yield "source", job["source"]
    if export := job["export"]:
        yield "export", f"{export['format']}, {export['strategy']}, opset {export['opset']}"
        if task := export.get("task"):
            yield "task", f"{task['name']}: {task['grounds']}"
            if task.get("serving"):
                yield "method", f"compared with {task.get('compared_with') or 'no library'}"
        for index, speed in enumerate(export.get("library_speeds", ())):
            yield "speed" if index == 0 else "", over_library(speed)
        for side in ("inputs", "outputs"):
            for index, port in enumerate(export[side][:8]):
                yield side if index == 0 else "", f"{port['name']}: {kind(port)}"
        evidence = export["evidence"]
        if export["judge_samples"]:
            evidence += f"; {export['tune_samples']} samples tune, {export['judge_samples']} judge"
        yield "evidence", evidence
        shapes = ", ".join(export["shapes"])
        yield "verified", f"at {shapes}; the export is off by {export['error']:.1e}"
        yield from (("note", note) for note in export["notes"])
    for change in job["changes"]:
        yield "change", f"{change['provider']}: {change['summary']}"
    if job["regression"]:
        yield "REGRESSION", job["regression"]
    if job["path"]:
        yield "report", f"{job['path']}/report.html"
    seconds: Counter[str] = Counter()
    for stage in job["stages"]:
        seconds[stage["stage"]] += stage["seconds"]
    if seconds:
        yield "stages", ", ".join(f"{stage} {spent:.1f} s" for stage, spent in seconds.items())


def _winner(rows: list[Row], path: str | None, export: Row) -> Iterator[tuple[str, str]]:
    best = rows[0]
    yield "published", f"{best['variant']}, {size(best['size_bytes'])}"
    for index, row in enumerate(rows):
        text = (
            f"{row['shape']}: p50 {ms(row['p50_ms'])} ms, mean {mean_ms(row)} ms, "
            f"p95 {ms(row['p95_ms'])} ms, "
            f"{row['throughput']:,.0f}/s"
        )
        if row["speedup"] and row["variant"] != "baseline":
            text += f", {row['speedup']:.2f}× ({row['speedup_low']:.2f}–{row['speedup_high']:.2f})"
        if row["device_p50_ms"]:
            text += f"; {ms(row['device_p50_ms'])} ms on device arrays"
        yield "speed" if index == 0 else "", text
    if best["gpu_bytes"] is not None:
        copies = "" if best["copies"] is None else f", {best['copies']} copies to or from the CPU"
        yield "GPU", f"{size(best['gpu_bytes'])} at its peak{copies}"
    if pace(best):
        yield "pace", pace(best)
    if scores := quality(best):
        samples = sample_use(best, export["tune_samples"], export["judge_samples"])
        yield "quality", f"{scores}, {samples}"
    else:
        yield "quality", f"relative error {best['error']:.1e}"
    if best["attention_blocks"]:
        yield "attention", f"{best['attention_fused']} of {best['attention_blocks']} blocks fused"
    loads = []
    for name, prefix in (("baseline", "baseline_"), (".onnx", ""), (".ort", "ort_")):
        if (load_ms := best[f"{prefix}load_ms"]) is not None:
            first_run_ms = best[f"{prefix}first_run_ms"]
            loads.append(f"{name} {ms(load_ms)} + {ms(first_run_ms)} ms")
    yield "load + first run", ", ".join(loads)
    nodes = [f"{count} on {provider}" for provider, count in best["placement"].items()]
    yield "nodes", ", ".join(nodes) or "none"
    slowest = [f"{entry['operator']} {entry['share']:.0%}" for entry in best["operators"][:4]]
    yield "slowest", ", ".join(slowest)
    use = f'onnxd.load("{path}", "{best["provider"]}"), or load() in its run.py'
    yield "use", use if path else "this version was pruned"


def _cells(row: Row) -> tuple[str, ...]:
    name = row["variant"].replace("+", " +")
    return name, row["status"], ms(row["p50_ms"]), times(row["speedup"]), row["reason"]


def _print_job(job: Row) -> None:
    out = console()
    state = f"published as version {job['version']}" if job["version"] else job["state"]
    if job["is_latest"]:
        state += ", which is latest"
    if job["stage"]:
        state += f" ({job['stage']})"
    out.print(f"Job {job['id']}: {job['model']}, {state}", style="bold")
    for row in job["results"]:
        if row["status"] == "published" and row["is_opt"]:
            out.print(verdict(row))
    out.print(grid(_summary(job)))
    for provider, group in itertools.groupby(job["results"], key=lambda row: row["provider"]):
        rows = list(group)
        if rows[0]["variant"] is None:
            out.print(f"\n{provider}: skipped, {rows[0]['reason']}")
            continue
        at_opt_shape = [row for row in rows if row["is_opt"]]
        cells = [_cells(dict(row)) for row in comparable(at_opt_shape)]
        out.print()
        out.print(grid(cells, (provider, "status", "ms", "speed", "reason"), right=(2, 3)))
        if published := [row for row in rows if row["status"] == "published"]:
            out.print()
            out.print(grid(_winner(published, job["path"], job["export"])))
    for failure in job["failures"]:
        out.print()
        out.print(failure_grid(failure))


def failure_grid(failure: Row) -> Table:
    where = " ".join(failure[key] for key in ("stage", "provider", "variant") if failure[key])
    details = {
        "failed in": where,
        "cause": failure["message"],
        "next step": failure["hint"],
        "log": failure["log"],
    }
    return grid((key, text) for key, text in details.items() if text)
