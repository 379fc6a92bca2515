"""A candidate as the rows that the manifest and the database hold."""

from dataclasses import asdict, replace
from typing import Any

from onnxd import messages as m
from onnxd.catalog.providers import provider_of
from onnxd.search.candidate import Candidate

_PROFILED_OPERATORS = 10


def results(candidate: Candidate, provider: str, exported: m.Exported, host: str) -> list[m.Result]:
    """One row for each shape that was timed, `opt` first."""
    columns = _columns(candidate, exported)
    untimed = m.Result(
        provider, candidate.plan.name, candidate.status, _reason(candidate), host, **columns
    )
    proof = candidate.proof
    if not proof or not proof.timings:
        return [_with_timing(untimed, candidate.timing) if candidate.timing else untimed]

    opt, *others = (
        replace(_with_timing(untimed, timing), device_p50_ms=proof.device_p50_ms.get(timing.shape))
        for timing in proof.timings
    )
    opt = replace(
        opt,
        operators=_slowest(proof.operators),
        baseline_operators=_slowest(proof.baseline_operators),
    )
    rows = [opt]
    for row in others:
        rows.append(replace(row, is_opt=0, metrics=(), error=proof.errors[row.shape or ""]))
    return rows


def _columns(candidate: Candidate, exported: m.Exported) -> dict[str, Any]:
    tried, evaluation = candidate.tried, candidate.evaluation
    tolerance = candidate.tolerance.limit if candidate.tolerance else None
    recipe = candidate.plan.record() | {"facts": candidate.facts, "tolerance": tolerance}
    columns: dict[str, Any] = {"recipe": recipe}
    if tried or evaluation:
        columns["evidence"] = exported.evidence
    if tried:
        columns |= {
            "shape": exported.shapes[0],
            "error": tried.error,
            "size_bytes": tried.size_bytes,
            "gpu_bytes": tried.gpu_bytes,
            "copies": tried.copies,
            "placement": tried.placement,
        }
        if not provider_of(tried.session).compiles:  # A compiler fuses blocks out of sight.
            columns["attention_fused"] = tried.attention_fused
            columns["attention_blocks"] = exported.attention_blocks
        columns |= _startup_columns("", tried.startup)
        columns |= _startup_columns("ort_", candidate.converted.startup)
        columns |= _startup_columns("baseline_", tried.benchmarked.baseline_startup)
    if evaluation:
        error = evaluation.error or columns.get("error", 0)
        columns |= evaluation.columns() | {"error": error, "metrics": evaluation.metrics}
        if samples := candidate.facts.get("recheck_samples"):
            columns["metrics"] += (
                m.Measurement("recheck_share", samples, candidate.recheck_share),
            )
    return columns


def _startup_columns(prefix: str, startup: m.Startup | None) -> dict[str, float]:
    if not startup:
        return {}
    return {f"{prefix}load_ms": startup.load_ms, f"{prefix}first_run_ms": startup.first_run_ms}


def _reason(candidate: Candidate) -> str:
    reason = candidate.reason
    if candidate.status == "published":
        if candidate.converted.obstacle:
            reason += f"; no .ort: {candidate.converted.obstacle}"
        if candidate.tried and candidate.tried.compiles_again:
            reason += "; its runtime compiles again at each load, despite the cache"
    return reason


def _with_timing(row: m.Result, timing: m.Timing) -> m.Result:
    columns: dict[str, Any] = vars(timing) | {"metrics": row.metrics + timing.metrics}
    return replace(row, **columns)


def _slowest(operators: tuple[m.OperatorTime, ...]) -> list[dict[str, Any]]:
    return [asdict(operator) for operator in operators[:_PROFILED_OPERATORS]]
