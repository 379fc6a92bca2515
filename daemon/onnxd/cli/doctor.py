"""`onnxd doctor`: what works here, and how to mend what does not."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import closing
from importlib import metadata
from typing import TYPE_CHECKING, Any

import typer

from onnxd.cli.common import ConfigFile, configured
from onnxd.cli.output import console, grid
from onnxd.messages import Failure

if TYPE_CHECKING:
    from onnxd.config import Config


Finding = tuple[str, str, str]
_EXTRAS = {
    "transformers": "huggingface",
    "torchvision": "vision",
    "timm": "vision",
    "scikit-learn": "tables",
    "fastapi": "serve",
}


def doctor(config: ConfigFile = None) -> None:
    """Check which providers really work here, and say how to mend the rest."""
    with configured(config) as settings:
        raise typer.Exit(0 if _examine(settings) else 1)


def _version(package: str) -> str | None:
    return next(
        (distribution.version for distribution in metadata.distributions(name=package)), None
    )


def _describe(environment: dict[str, Any]) -> str:
    hardware, versions = environment["hardware"]["name"], environment["versions"]
    if "openvino" in versions:
        return f"{hardware}, OpenVINO {versions['openvino']}"
    return f"{hardware}, ONNX Runtime {versions['onnxruntime']}"


def _providers(config: Config) -> list[Finding]:
    from onnxd.executors.providers import survey_aside

    findings = []
    checks = survey_aside(config)
    none_works = all(isinstance(facts, Failure) for facts in checks.values())
    for name, facts in checks.items():
        if isinstance(facts, Failure):
            needed = config.providers[name].required or none_works
            verdict = "FAILS" if needed and not config.fleet.scheduler else "skipped"
            findings.append((name, verdict, f"{facts.message}. {facts.hint}"))
        else:
            findings.append((name, "works", _describe(facts.environment)))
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
        advice = "uninstall both, then install one"
        yield "runtime", "FAILS", f"onnxruntime and onnxruntime-gpu overwrite each other; {advice}"
    for package, extra in _EXTRAS.items():
        version, advice = _version(package), f'install the "{extra}" extra to use it'
        yield package, "ok" if version else "absent", version or advice


def _code(policy: str) -> Finding:
    from onnxd.executors import sandbox

    if policy == "trust":
        return "code", "trusted", "anyone who can write to the inbox can run code as this user"
    if obstacle := sandbox.obstacle():
        text = (
            f"{obstacle}, so drops that hold code fail, and the others are read unconfined. "
            "Install bubblewrap, and allow it user namespaces. On Ubuntu 24.04, unless AppArmor "
            "has a profile for bwrap: install apparmor-profiles, copy bwrap-userns-restrict from "
            "/usr/share/apparmor/extra-profiles to /etc/apparmor.d, and run `apparmor_parser -r` "
            "on the copy."
        )
        return "sandbox", "WARNING", text
    if policy == "refuse":
        return "sandbox", "works", "code in drops is refused"
    return "sandbox", "works", "code in drops runs confined"


def _fleet(config: Config) -> Iterator[Finding]:
    from onnxd.config import require_fleet

    require_fleet()
    from onnxd.fleet.link import Link
    from onnxd.fleet.protocol import wanted_resource

    with closing(Link(config.fleet, logs=False)) as link:
        obstacle = link.obstacle
        members = sorted(link.members.values(), key=lambda member: member.name)
    if obstacle:
        also = ", and the certificates" if config.fleet.uses_tls else ""
        yield "scheduler", "FAILS", f"{obstacle}. Check that it runs{also}."
        return
    yield "scheduler", "works", str(config.fleet.scheduler)
    if not members:
        yield "workers", "FAILS", "none has joined; start `onnxd worker`"
        return
    for member in members:
        offers = [f"{name} ({_describe(facts)})" for name, facts in member.providers.items()]
        offers += [f"class {name}" for name in member.classes]
        text = member.refusal or f"{member.address}: {'; '.join(offers)}"
        yield f"worker {member.name}", "REFUSED" if member.refusal else "ready", text
    serving = {
        name: [
            member.name for member in members if wanted_resource(config, name) in member.resources
        ]
        for name in config.providers
    }
    for name, workers in serving.items():
        needed = config.providers[name].required or not any(serving.values())
        if workers:
            yield name, "served", ", ".join(workers)
        else:
            yield name, "FAILS" if needed else "skipped", "no worker offers it"


def _examine(config: Config) -> bool:
    """Print the findings, and tell whether jobs can succeed."""
    findings = [*_providers(config), *_surroundings(config), _code(config.security.code)]
    out = console()
    if config.fleet.scheduler:
        out.print("This machine", grid(findings), "", "The fleet", sep="\n")
        fleet_findings = list(_fleet(config))
        out.print(grid(fleet_findings))
        findings += fleet_findings
    else:
        out.print(grid(findings))
    return all(verdict != "FAILS" for _, verdict, _ in findings)
