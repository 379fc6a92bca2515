"""Frozen requests and outcomes that cross the process boundary.

Paths are relative to the job's folder, where the worker runs. Only the standard library is used,
because a provider's own environment holds nothing else of ours.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

# Set in the environment of a worker that is confined.
IN_SANDBOX = "ONNXD_SANDBOX"
SNAPSHOT = "snapshot"
WORK = "work"
TIMING_CACHE = f"{WORK}/timing-cache"
VERSION = f"{WORK}/version"
PREVIOUS = f"{WORK}/previous"
PORTABLE = f"{VERSION}/portable/model.onnx"

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"

# A new version is a regression once it is surely no faster than this share of the previous one.
SLOWER = 0.95

Evidence = Literal["real", "synthetic", "none"]
Level = Literal["disabled", "basic", "extended", "all"]
CodePolicy = Literal["sandbox", "trust", "refuse"]


@dataclass(frozen=True)
class Failure:
    """What went wrong (`message`) and what to do next (`hint`), in the user's terms."""

    kind: str
    message: str
    hint: str


class StageError(Exception):
    def __init__(self, kind: str, message: str, hint: str) -> None:
        super().__init__(message)
        self.failure = Failure(kind, message, hint)


@dataclass(frozen=True)
class Drop:
    """The files of one model by role, relative to the inbox and to the snapshot alike."""

    model: str
    source: str
    kind: Literal["file", "pretrained", "script"]
    definition: str | None = None
    options: str | None = None
    samples: str | None = None
    assets: tuple[str, ...] = ()


@dataclass(frozen=True)
class ShapeRange:
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


@dataclass(frozen=True)
class Preprocess:
    resize: tuple[int, ...] | None = None
    crop: tuple[int, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Accuracy:
    min_agreement: float
    min_cosine: float
    max_relative_error: float
    min_samples: int
    measure: Literal["auto", "agreement", "cosine"] = "auto"


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension is a size or a name; `shape` is None if unknown."""

    name: str
    type: str
    shape: tuple[int | str, ...] | None


@dataclass(frozen=True)
class Session:
    """How to run a graph: what run.py applies, and the manifest records."""

    provider: str = CPU
    provider_options: dict[str, str] = field(default_factory=dict)
    config: dict[str, str] = field(default_factory=dict)
    threads: int = 0
    optimization: Level = "all"
    pinned: bool = False
    # The provider option that names its folder of compiled code, which lies beside the model.
    cache_option: str = ""
    requires: dict[str, Any] = field(default_factory=dict)
    libraries: tuple[str, ...] = ()

    @property
    def on_gpu(self) -> bool:
        return self.provider in (CUDA, TENSORRT)


@dataclass(frozen=True)
class Runnable:
    """A graph with the settings that run it. By default, the portable model on the CPU."""

    graph: str = PORTABLE
    session: Session = field(default_factory=Session)


@dataclass(frozen=True)
class CheckProvider:
    session: Session


@dataclass(frozen=True)
class ProviderFacts:
    """`opset` and `ir_version` are the newest that its runtime loads."""

    hardware: dict[str, Any]
    versions: dict[str, str]
    opset: int
    ir_version: int

    @property
    def environment(self) -> dict[str, Any]:
        return {"hardware": self.hardware, "versions": self.versions}


@dataclass(frozen=True)
class Train:
    drop: Drop
    code: CodePolicy


@dataclass(frozen=True)
class Trained:
    path: str


@dataclass(frozen=True)
class Export:
    drop: Drop
    code: CodePolicy
    trained: str | None
    architecture: str | None
    weights: str | None
    opset: int | None
    custom_ops: str | None
    shapes: dict[str, ShapeRange]
    preprocess: Preprocess
    accuracy: Accuracy
    tolerance: float
    half_tolerance: float
    seconds: float


@dataclass(frozen=True)
class SampleHints:
    """What reading samples for a model needs, and only its source knows."""

    classifier: bool = False
    label_names: tuple[str, ...] = ()
    image_defaults: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Exported:
    format: str
    strategy: str
    opset: int
    ir_version: int
    checker: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    precision: Literal["float32", "half", "quantized"]
    operators: dict[str, int]
    attention_blocks: int
    size_bytes: int
    evidence: Evidence
    error: float
    shapes: tuple[str, ...]
    random_outputs: tuple[str, ...]
    tune_samples: int
    judge_samples: int
    kv_cache: bool | None
    libraries: tuple[str, ...]
    notes: tuple[str, ...]
    versions: dict[str, str]
    sample_hints: SampleHints


@dataclass(frozen=True)
class Build:
    """Apply one recipe to `graph`, writing `folder`/model.onnx."""

    graph: str
    folder: str
    recipe: str
    settings: dict[str, Any]
    libraries: tuple[str, ...]


@dataclass(frozen=True)
class Built:
    """`skipped` says why the recipe changed nothing; no graph is written then."""

    skipped: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class MeasureSensitivity:
    """Measure what quantizing each layer of `graph` alone does to the outputs."""

    graph: str
    settings: dict[str, Any]
    libraries: tuple[str, ...]
    seconds: float


@dataclass(frozen=True)
class Sensitivity:
    """By layer: the squared relative error that it causes, and its share of the arithmetic.

    The layers from `first_convolution` on are convolutions, in the graph's order.
    """

    errors: tuple[float, ...]
    gains: tuple[float, ...]
    first_convolution: int


@dataclass(frozen=True)
class Timing:
    shape: str
    batch: int
    p50_ms: float
    p95_ms: float
    throughput: float
    baseline_p50_ms: float | None
    speedup: float | None
    speedup_low: float | None
    speedup_high: float | None


@dataclass(frozen=True)
class Startup:
    load_ms: float
    first_run_ms: float


@dataclass(frozen=True)
class Quality:
    """A candidate against float32 on real samples. `refusal` says which bound it misses.

    `strain` is a smooth estimate of its error as a multiple of what the gate allows.
    """

    samples: int
    error: float
    agreement: float | None
    agreement_low: float | None
    cosine: float | None
    cosine_low: float | None
    accuracy: float | None
    source_accuracy: float | None
    budget_used: float
    refusal: str | None


@dataclass(frozen=True)
class Compile:
    """Put `graph` into `folder` as it is, with what its provider has compiled from it."""

    graph: str
    folder: str
    session: Session
    shapes: dict[str, ShapeRange]


@dataclass(frozen=True)
class Trial:
    """Save `graph` optimized into `folder`, unless it lies there; verify it, and time it."""

    graph: str
    folder: str
    session: Session
    baseline: Runnable | None
    tolerance: float
    seconds: float


@dataclass(frozen=True)
class Tried:
    session: Session
    error: float | None
    refusal: str | None
    size_bytes: int
    placement: dict[str, int]
    attention_fused: int
    startup: Startup
    baseline_startup: Startup | None = None
    timing: Timing | None = None
    copies: int | None = None
    gpu_bytes: int | None = None
    compiles_again: bool = False


@dataclass(frozen=True)
class Convert:
    """Add model.ort to the candidate in `folder`."""

    folder: str
    session: Session
    tolerance: float


@dataclass(frozen=True)
class Converted:
    startup: Startup | None = None
    obstacle: str | None = None


@dataclass(frozen=True)
class Judge:
    """Score `graph` against the plain model, `reference`, on a share of the samples.

    Past `seconds` it stops, once it has seen `fewest`. It also stops once so many answers differ
    that even `most` samples could not meet the gate.
    """

    graph: str
    session: Session
    reference: Runnable
    share: Literal["tune", "judge"]
    accuracy: Accuracy
    seconds: float
    fewest: int
    most: int | None = None


@dataclass(frozen=True)
class Race:
    """Time compiled candidates against each other and the baseline."""

    runners: tuple[Runnable, ...]
    baseline: Runnable | None
    seconds: float


@dataclass(frozen=True)
class Raced:
    timings: tuple[Timing, ...]


@dataclass(frozen=True)
class Prove:
    """Load an artifact through the version's own run.py, verify it, then time and profile it."""

    artifact: str
    session: Session
    baseline: Runnable | None
    tolerance: float
    seconds: float


@dataclass(frozen=True)
class OperatorTime:
    operator: str
    provider: str
    nodes: int
    ms: float
    share: float


@dataclass(frozen=True)
class Proof:
    errors: dict[str, float]
    timings: tuple[Timing, ...]
    operators: tuple[OperatorTime, ...]
    # By shape, with inputs and outputs that stay on the GPU.
    device_p50_ms: dict[str, float] = field(default_factory=dict)
    baseline_operators: tuple[OperatorTime, ...] = ()


@dataclass(frozen=True)
class Versus:
    """Time a new artifact beside the previous version's, and score both on the new samples."""

    new: Runnable
    previous: Runnable
    timing_seconds: float
    scoring_seconds: float


@dataclass(frozen=True)
class Compared:
    """The previous artifact is the baseline of `timing`, and the source of `quality`.

    `lost` samples are those that only it gets right, and `won` those that only the new one does.
    """

    timing: Timing | None = None
    quality: Quality | None = None
    lost: int = 0
    won: int = 0
    obstacle: str | None = None


@dataclass(frozen=True)
class Feed:
    """Write `graph`'s inputs for `compare`: the `samples` in batches, or else made-up ones."""

    graph: Runnable
    samples: str | None
    assets: tuple[str, ...]
    preprocess: Preprocess
    accuracy: Accuracy
    hints: SampleHints
    shapes: dict[str, ShapeRange]
    batch_size: int
    limit: int | None


@dataclass(frozen=True)
class Fed:
    notes: tuple[str, ...]


@dataclass(frozen=True)
class Evaluate:
    """Score `contender` against `reference` on all that was fed, whatever batch each takes."""

    contender: Runnable
    reference: Runnable
    accuracy: Accuracy


@dataclass(frozen=True)
class Evaluated:
    """No `quality` if it takes other inputs than those that were fed."""

    quality: Quality | None
    size_bytes: int
    fixed_batch: int | None = None


@dataclass(frozen=True)
class Pace:
    """Time the `runners` in turns on the first batch that was fed."""

    runners: tuple[Runnable, ...]
    seconds: float


ProviderRequest = CheckProvider | Compile | Trial | Convert | Judge | Race | Prove | Versus
Request = Train | Export | Build | MeasureSensitivity | ProviderRequest | Feed | Evaluate | Pace
OUTCOMES: dict[type, type] = {
    CheckProvider: ProviderFacts,
    Train: Trained,
    Export: Exported,
    Build: Built,
    MeasureSensitivity: Sensitivity,
    Compile: Session,
    Trial: Tried,
    Convert: Converted,
    Judge: Quality,
    Race: Raced,
    Prove: Proof,
    Versus: Compared,
    Feed: Fed,
    Evaluate: Evaluated,
    Pace: Raced,
}
TIMED = (Compile, Trial, Convert, Race, Prove, Versus, Pace)
