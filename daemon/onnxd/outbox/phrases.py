"""Figures and verdicts in words, alike on the terminal and in the pages."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]


def printable(text: object, keep: str = "") -> str:
    """Names and messages come from drops, and must not steer a terminal or turn a line round."""
    return "".join(c if c.isprintable() or c in keep else " " for c in str(text))


def ms(value: float | None) -> str:
    return "" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def duration(milliseconds: float | None) -> str:
    return f"{ms(milliseconds)} ms"


def size(count: int | None) -> str:
    if count is None:
        return ""
    return f"{count / 1e6:,.1f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def times(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}×"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.1%}"


def likeness(row: Row) -> str:
    """How close a result is to the source, by the measure that matters most."""
    # One that missed the gate must not be rounded up to it.
    rounded = math.floor if row.get("status") == "rejected" else round
    if row["agreement"] is not None:
        return f"{rounded(row['agreement'] * 1e3) / 1e3:.1%} agree"
    if row["cosine"] is not None:
        return f"cosine {rounded(row['cosine'] * 1e4) / 1e4:.4f}"
    return "" if row["error"] is None else f"error {row['error']:.1e}"


def verdict(winner: Row) -> str:
    """One sentence on a published result."""
    pace = f"takes {duration(winner['p50_ms'])}, {winner['reason'].partition(';')[0]}"
    samples = f"{winner['samples']} real samples"
    if winner["evidence"] == "none":
        proof = "but its outputs prove nothing about its answers"
    elif winner["agreement"] is not None:
        proof = f"and agrees with the source on {winner['agreement']:.1%} of {samples}"
    elif winner["cosine"] is not None:
        proof = f"at cosine {winner['cosine']:.4f} with the source on {samples}"
    else:
        inputs = "real samples" if winner["evidence"] == "real" else "made-up inputs only"
        proof = f"and matches the source on {inputs}"
    return f"On {winner['provider']}, {winner['variant']} {pace}, {proof}."


def snippet(folder: str, provider: str, inputs: Sequence[Row]) -> str:
    """Python that loads an artifact."""

    def quoted(text: str) -> str:
        return json.dumps(text, ensure_ascii=not text.isprintable())

    lines = [
        "import sys",
        f"sys.path.insert(0, {quoted(folder)})",
        "import run",
        f"model = run.load({quoted(provider)})",
        "outputs = model.run({",
        *(f"    {quoted(port['name'])}: ...,  # {printable(kind(port))}" for port in inputs),
        "})",
    ]
    return "\n".join(lines)


def kind(port: Row) -> str:
    shape = "…" if port["shape"] is None else ", ".join(map(str, port["shape"]))
    return f"{port['type']} [{shape}]"
