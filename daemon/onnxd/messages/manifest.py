"""manifest.json: what run.py needs to load a version, and the evidence behind it.

A key that a release did not write needs a default here. docs/outbox.md has the meanings.
"""

from dataclasses import dataclass, field
from typing import Any

from onnxd.messages.bundle import MAIN, Bundle, Port, Session
from onnxd.messages.outcomes import ChosenTask, Evidence, ExportFacts
from onnxd.messages.results import NOISE, Change, Result


@dataclass(frozen=True)
class Step:
    recipe: str
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Artifact:
    """`files` has the model's file for each format, and `errors` the proof's error by shape."""

    variant: str
    files: dict[str, str]
    session: Session
    errors: dict[str, float] = field(default_factory=dict)
    recipe: tuple[Step, ...] = ()
    # The entry graph comes first. See Bundle for the other two, which are None in old manifests.
    graphs: tuple[str, ...] = (MAIN,)
    carried: tuple[str, ...] | None = None
    shares_weights: bool | None = None
    # As its session infers them, which may be more than the graph declares; -1 is dynamic.
    output_sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    # The SHA-256 of each file that its final proof loaded.
    proven: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PublishingJob:
    id: int
    created_at: str


@dataclass(frozen=True)
class Origin:
    path: str
    digest: str | None
    files: dict[str, str]
    repository: str | None = None
    revision: str | None = None
    # Those of the model that an adapter tunes.
    base_repository: str | None = None
    base_revision: str | None = None


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format: int = 1
    model: str
    version: int
    task: ChosenTask | None = None
    published_at: str
    job: PublishingJob
    source: Origin
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    evidence: Evidence
    kv_cache: bool | None
    notes: tuple[str, ...]
    versions: dict[str, str]
    provider_versions: dict[str, dict[str, str]]
    hardware: dict[str, dict[str, Any]]
    export: ExportFacts
    options: dict[str, Any]
    noise: float = NOISE
    results: tuple[Result, ...]
    changes: tuple[Change, ...]
    held: bool
    preference: tuple[str, ...]
    artifacts: dict[str, Artifact]
    files: dict[str, str] = field(default_factory=dict)

    def bundle(self, artifact: str) -> Bundle:
        """Relative to the version's folder. The artifact's session names its libraries."""
        stored = self.artifacts[artifact]
        entry, *others = stored.graphs
        carried, shares_weights = stored.carried, bool(stored.shares_weights)
        if carried is None:
            # Up to 0.2, a model.onnx behind another entry graph was carried, with shared weights.
            shares_weights = MAIN in others
            carried = (MAIN,) if shares_weights else ()
        companions = tuple(graph for graph in others if graph not in carried)
        return Bundle(artifact, entry, companions, carried, shares_weights)

    def files_of(self, bundle: Bundle) -> dict[str, str]:
        return {name: digest for name, digest in self.files.items() if bundle.holds(name)}
