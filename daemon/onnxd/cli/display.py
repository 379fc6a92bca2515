"""`status` and `show` on a terminal of 80 columns."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from onnxd.store.reports import Row


def console() -> Console:
    # Names come from drops, so nothing in them may count as markup.
    return Console(markup=False, emoji=False, highlight=False)


def grid(
    rows: Iterable[Sequence[str]], headings: Sequence[str] = (), right: Sequence[int] = ()
) -> Table:
    rows = list(rows)
    table = Table(box=None, show_header=bool(headings), pad_edge=False)
    for index in range(len(headings or rows[0])):
        heading = headings[index] if headings else ""
        table.add_column(heading, overflow="fold", justify="right" if index in right else "left")
    for row in rows:
        table.add_row(*("".join(c if c.isprintable() else " " for c in cell) for cell in row))
    return table


def _ms(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def _size(size: int) -> str:
    return f"{size / 1e6:,.1f} MB" if size >= 1e5 else f"{size / 1e3:.1f} kB"


def print_status(report: Row, inbox: Path) -> None:
    out = console()
    if report["daemon"] and (reason := report["daemon"]["paused"]):
        out.print(f"Paused: {reason}. It resumes by itself.", style="bold", soft_wrap=True)
    elif not report["daemon"] and report["counts"]["queued"] + report["counts"]["running"]:
        out.print("No daemon is running, so the queue waits for `onnxd run`.", style="bold")
    if not report["jobs"]:
        out.print(f"No jobs yet. Start `onnxd run`, and drop a model into {inbox}.", soft_wrap=True)
        return

    def outcome(job: Row) -> str:
        winners = [
            f"{r['provider']}: {_ms(r['p50_ms'])} ms, {r['reason']}" for r in job["published"]
        ]
        return "; ".join(winners) or job["failure"] or job["stage"] or ""

    rows = [
        (str(j["id"]), j["model"], str(j["version"] or ""), j["state"], outcome(j))
        for j in report["jobs"]
    ]
    out.print(grid(rows, ("job", "model", "version", "state", "result"), right=(0, 2)))
    out.print(", ".join(f"{count} {state}" for state, count in report["counts"].items() if count))


def _summary(job: Row) -> Iterator[tuple[str, str]]:
    yield "source", job["source"]
    if export := job["export"]:
        yield "export", f"{export['format']}, {export['strategy']}, opset {export['opset']}"
        for side in ("inputs", "outputs"):
            for index, port in enumerate(export[side][:8]):
                shape = ", ".join(map(str, port["shape"])) if port["shape"] is not None else "…"
                yield side * (not index), f"{port['name']}: {port['type']} [{shape}]"
        samples = f"; {export['tune_samples']} samples tune, {export['judge_samples']} judge"
        yield "evidence", export["evidence"] + samples * bool(export["judge_samples"])
        yield (
            "verified",
            f"at {', '.join(export['shapes'])}; the export is off by {export['error']:.1e}",
        )
        yield from (("note", note) for note in export["notes"])
    seconds: Counter[str] = Counter()
    for stage in job["stages"]:
        seconds[stage["stage"]] += stage["seconds"]
    if seconds:
        yield "stages", ", ".join(f"{stage} {spent:.1f} s" for stage, spent in seconds.items())


def _winner(rows: list[Row], path: str | None) -> Iterator[tuple[str, str]]:
    best = rows[0]
    yield "published", f"{best['variant']}, {_size(best['size_bytes'])}"
    for index, row in enumerate(rows):
        text = (
            f"{row['shape']}: p50 {_ms(row['p50_ms'])} ms, p95 {_ms(row['p95_ms'])} ms, "
            f"{row['throughput']:,.0f}/s"
        )
        if row["speedup"]:
            text += f", {row['speedup']:.2f}× ({row['speedup_low']:.2f}–{row['speedup_high']:.2f})"
        if row["device_p50_ms"]:
            text += f"; {_ms(row['device_p50_ms'])} ms on device arrays"
        yield "speed" * (not index), text
    if best["gpu_bytes"] is not None:
        copies = "" if best["copies"] is None else f", {best['copies']} copies to or from the CPU"
        yield "GPU", f"{_size(best['gpu_bytes'])} at its peak{copies}"
    quality = [f"relative error {best['error']:.1e}"]
    if best["agreement"] is not None:
        quality.append(f"{best['agreement']:.1%} agree (at least {best['agreement_low']:.1%})")
    if best["cosine"] is not None:
        quality.append(f"cosine {best['cosine']:.4f} (at least {best['cosine_low']:.4f})")
    if best["accuracy"] is not None:
        quality.append(f"accuracy {best['accuracy']:.1%} (float32: {best['source_accuracy']:.1%})")
    yield (
        "quality",
        ", ".join(quality) + (f", on {best['samples']} samples" if best["samples"] else ""),
    )
    if best["attention_blocks"]:
        yield "attention", f"{best['attention_fused']} of {best['attention_blocks']} blocks fused"
    starts = {"baseline": "baseline_", ".onnx": "", ".ort": "ort_"}
    yield (
        "load + first run",
        ", ".join(
            f"{name} {_ms(best[f'{key}load_ms'])} + {_ms(best[f'{key}first_run_ms'])} ms"
            for name, key in starts.items()
            if best[f"{key}load_ms"] is not None
        ),
    )
    yield (
        "nodes",
        ", ".join(f"{count} on {name}" for name, count in best["placement"].items()) or "none",
    )
    yield "slowest", ", ".join(f"{o['operator']} {o['share']:.0%}" for o in best["operators"][:4])
    use = f'onnxd.load("{path}", "{best["provider"]}"), or load() in its run.py'
    yield "use", use if path else "this version was pruned"


def print_job(job: Row) -> None:
    out = console()
    state = f"published as version {job['version']}" if job["version"] else job["state"]
    out.print(
        f"Job {job['id']}: {job['model']}, {state}"
        + (f" ({job['stage']})" if job["stage"] else ""),
        style="bold",
    )
    out.print(grid(_summary(job)))
    for provider, group in itertools.groupby(job["results"], key=lambda row: row["provider"]):
        rows = list(group)
        if rows[0]["variant"] is None:
            out.print(f"\n{provider}: skipped, {rows[0]['reason']}")
            continue
        cells = [
            (
                r["variant"].replace("+", " +"),
                r["status"],
                _ms(r["p50_ms"]),
                f"{r['speedup']:.2f}×" if r["speedup"] else "",
                r["reason"],
            )
            for r in rows
            if r["is_opt"]
        ]
        out.print()
        out.print(grid(cells, (provider, "status", "ms", "speed", "reason"), right=(2, 3)))
        if published := [row for row in rows if row["status"] == "published"]:
            out.print()
            out.print(grid(_winner(published, job["path"])))
    for failure in job["failures"]:
        where = " ".join(filter(None, (failure[key] for key in ("stage", "provider", "variant"))))
        details = {
            "failed in": where,
            "cause": failure["message"],
            "next step": failure["hint"],
            "log": failure["log"],
        }
        out.print()
        out.print(grid((key, text) for key, text in details.items() if text))
