"""`onnxd doctor`: what works here, and how to mend what does not."""

from __future__ import annotations

import os
from collections.abc import Iterator
from importlib import metadata

from onnxd.cli.tables import console, grid
from onnxd.config import Config
from onnxd.executors import sandbox
from onnxd.messages import Failure
from onnxd.pipeline.providers import survey_aside

Finding = tuple[str, str, str]
_EXTRAS = {"transformers": "huggingface", "torchvision": "vision", "timm": "vision"}


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def _providers(config: Config) -> list[Finding]:
    findings = []
    checks = survey_aside(config)
    none_works = all(isinstance(facts, Failure) for facts in checks.values())
    for name, facts in checks.items():
        if isinstance(facts, Failure):
            verdict = "FAILS" if config.providers[name].required or none_works else "skipped"
            findings.append((name, verdict, f"{facts.message}. {facts.hint}"))
        else:
            runtime = facts.versions["onnxruntime"]
            findings.append((name, "works", f"{facts.hardware['name']}, ONNX Runtime {runtime}"))
    return findings


def _surroundings(config: Config) -> Iterator[Finding]:
    for name, path in config.paths:
        nearest = next(folder for folder in (path, *path.parents) if folder.exists())
        needed = os.R_OK if name == "inbox" and nearest == path else os.W_OK
        if nearest.is_dir() and os.access(nearest, needed | os.X_OK):
            yield name, "ok", str(path)
        else:
            yield name, "FAILS", f"this user cannot use {nearest} as a folder; check `ls -ld` on it"
    if _version("onnxruntime") and _version("onnxruntime-gpu"):
        yield (
            "runtime",
            "FAILS",
            "onnxruntime and onnxruntime-gpu overwrite each other; uninstall both, "
            "then install one",
        )
    for package, extra in _EXTRAS.items():
        version = _version(package)
        yield (
            package,
            "ok" if version else "absent",
            version or f'install the "{extra}" extra to use it',
        )


def _code(policy: str) -> Finding:
    if policy == "trust":
        return "code", "trusted", "anyone who can write to the inbox can run code as this user"
    if obstacle := sandbox.obstacle():
        text = (
            f"{obstacle}, so drops that hold code fail, and the others are read unconfined. "
            "Install bubblewrap, and allow it user namespaces."
        )
        return "sandbox", "WARNING", text
    what = "code in drops is refused" if policy == "refuse" else "code in drops runs confined"
    return "sandbox", "works", what


def examine(config: Config) -> bool:
    """Print the findings, and tell whether jobs can succeed."""
    findings = [*_providers(config), *_surroundings(config), _code(config.security.code)]
    console().print(grid(findings))
    return all(verdict != "FAILS" for _, verdict, _ in findings)
