"""What the daemon and its workers say to each other."""

from dataclasses import dataclass, field
from typing import Any

from onnxd import __version__, messages
from onnxd.config import Config
from onnxd.jobs.phases import EXPORT_FILES, Assignment, Optimized, Prepared
from onnxd.messages import VERSION, WORK, CodePolicy, Failure
from onnxd.store.progress import Place
from onnxd.store.queue import Job

# This includes onnxd's version, since a worker runs the search and verifies the run.py that the
# daemon publishes.
PROTOCOL = f"{messages.PROTOCOL}/{__version__}"
CHUNK_BYTES = 8 << 20
# What a search needs of the export. The daemon adds the rest of the version itself.
EXPORTED = (
    *(f"{VERSION}/{name}" for name in ("portable", "lib", "run.py")),
    *(f"{WORK}/samples", f"{WORK}/forward.npz", *EXPORT_FILES),
)


def resource(provider: str, worker_class: str | None = None) -> str:
    """The Dask resource for a provider.

    Its name includes the protocol, so a worker with another protocol gets no lease.
    """
    return f"onnxd {PROTOCOL} {provider}" + (f"@{worker_class}" if worker_class else "")


def wanted_resource(config: Config, name: str) -> str:
    return resource(config.offered_as(name), config.providers[name].worker_class)


@dataclass(frozen=True)
class Blob:
    digest: str
    size: int


@dataclass(frozen=True)
class Order:
    """Export the job, or with an `assignment` optimize it on the worker's `provider`."""

    job: Job
    options: dict[str, Any]
    code: CodePolicy
    provider: str
    provider_options: dict[str, Any]
    assignment: Assignment | None


@dataclass(frozen=True)
class Entered:
    place: Place
    progress: str
    waiting: bool


@dataclass(frozen=True)
class Timed:
    place: Place
    seconds: float
    outcome: str


@dataclass(frozen=True)
class Failed:
    """`log` is a file's name."""

    place: Place
    failure: Failure
    log: str | None


@dataclass(frozen=True)
class Ended:
    """An order's end. The daemon fetches `files`; exactly one of the other fields is set."""

    files: dict[str, Blob] = field(default_factory=dict)
    prepared: Prepared | None = None
    optimized: Optimized | None = None
    failed: Failed | None = None
    unavailable: Failure | None = None
    # The worker's own trouble, such as a full disk. Another worker may succeed.
    fault: str | None = None


Event = Entered | Timed | Failed | Ended
