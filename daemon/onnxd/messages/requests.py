"""What a worker is asked. Each request names the type of its outcome."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, Literal, TypeVar, get_args

from onnxd.messages import outcomes
from onnxd.messages.bundle import MAIN, Bundle, Runnable, Session, ShapeRange
from onnxd.messages.job import CodePolicy, Drop

Outcome = TypeVar("Outcome")
Split = Literal["tune", "judge", "wide", "tune-wide"]


@dataclass(frozen=True)
class Tolerance:
    """The largest relative error allowed on the probes.

    A `quantized` model may reorder its detections, and must keep the source's NaNs.
    """

    limit: float
    quantized: bool = False


# A quantized model is judged on real samples. On made-up inputs it need only work at every shape.
QUANTIZED_TOLERANCE = Tolerance(0.75, quantized=True)


@dataclass(frozen=True)
class Preprocess:
    resize: tuple[int, ...] | None = None
    crop: tuple[int, ...] | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Gate:
    """`bounds` are by metric. A metric without a bound is measured, and decides nothing."""

    min_samples: int = 0
    bounds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Request(Generic[Outcome]):
    # Whether it runs in its provider's environment, and whether it needs the machine to itself.
    on_provider: ClassVar[bool] = False
    is_timed: ClassVar[bool] = False
    # The key under [limits] that gives its deadline.
    deadline: ClassVar[str] = "stage_seconds"

    @property
    def outcome(self) -> type[Outcome]:
        return get_args(self.__orig_bases__[0])[0]  # type: ignore[attr-defined, no-any-return]


@dataclass(frozen=True)
class CheckProvider(Request[outcomes.ProviderFacts]):
    on_provider = True
    session: Session


@dataclass(frozen=True)
class Train(Request[outcomes.Trained]):
    deadline = "train_seconds"
    drop: Drop
    code: CodePolicy


@dataclass(frozen=True)
class Export(Request[outcomes.Exported]):
    drop: Drop
    code: CodePolicy
    trained: str | None
    architecture: str | None
    weights: str | None
    opset: int | None
    custom_ops: str | None
    shapes: dict[str, ShapeRange]
    preprocess: Preprocess
    accuracy: Gate
    tolerance: float
    half_tolerance: float
    seconds: float
    task: str = "auto"
    base: str | None = None


@dataclass(frozen=True)
class PrepareDataset(Request[outcomes.Dataset]):
    """Write `model`'s inputs for `compare`: the `samples` in batches, or else made-up ones."""

    model: Runnable
    samples: str | None
    assets: tuple[str, ...]
    preprocess: Preprocess
    gate: Gate
    hints: outcomes.SampleHints
    shapes: dict[str, ShapeRange]
    batch_size: int
    limit: int | None
    task: str = "auto"
    # The batches that a version was judged on, in place of `batch_size` and `limit`.
    judged_rows: tuple[tuple[int, ...], ...] = ()
    # The settings of a version's method, and the `seconds` of its export.
    serving: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0


@dataclass(frozen=True)
class Build(Request[outcomes.Built]):
    """Apply one recipe to each rewritable graph of `bundle`, writing into `folder`."""

    bundle: Bundle
    folder: str
    recipe: str
    settings: dict[str, Any]
    # For a recipe that `needs_float`: the model before any lossy recipe.
    float_bundle: Bundle | None = None


@dataclass(frozen=True)
class MeasureSensitivity(Request[outcomes.Sensitivity]):
    """Measure what quantizing each layer alone does to the model's outputs."""

    bundle: Bundle
    recipe: str
    settings: dict[str, Any]
    seconds: float
    bounds: dict[str, float]


@dataclass(frozen=True)
class Compile(Request[Session]):
    """Put `model` into `folder` as it is, with what its provider has compiled from it."""

    on_provider = is_timed = True
    deadline = "build_seconds"
    model: Runnable
    folder: str
    shapes: dict[str, ShapeRange]


@dataclass(frozen=True)
class Evaluate(Request[outcomes.Evaluation]):
    """Score `candidate` against `reference` on one split of the samples.

    With `is_gate`, confidence bounds decide, and no clock does: it stops only once the candidate
    cannot pass. Otherwise it stops past `seconds`, once it has seen `min_samples`. But judging
    samples with labels are always all scored, so that a version has one accuracy.
    """

    on_provider = True
    candidate: Runnable
    reference: Runnable
    gate: Gate = field(default_factory=Gate)
    split: Split = "judge"
    seconds: float | None = None
    min_samples: int = 1
    is_gate: bool = False
    # How many judging samples there are.
    judging: int = 0
    # Whether the reference gives a row the same answer in any batch.
    has_independent_rows: bool = False


@dataclass(frozen=True)
class Rehearse(Request[outcomes.Rehearsed]):
    """Choose the rows that a recheck runs again. The candidate of each part is a watched graph."""

    on_provider = True
    tuning: Evaluate
    # A margin must pass all of these. The first has the usual batches.
    gates: tuple[Evaluate, ...]
    # Whether the tuning samples show that int8 may pass the gate with no margin.
    may_pass_alone: bool


@dataclass(frozen=True)
class Benchmark(Request[outcomes.Benchmarked]):
    """Time `candidates` in alternation with `baseline`, until `goal` is met or `seconds` are up.

    A "final" benchmark lets idle threads spin, as in production.
    """

    on_provider = is_timed = True
    candidates: tuple[Runnable, ...]
    baseline: Runnable | None
    seconds: float
    goal: Literal["rough", "precise", "final"] = "precise"
    min_runs: int = 1
    min_rounds: int = 5
    # If set, the one candidate is timed against itself without streams. One batch is repeated
    # until each stream has as much as so many rows of a probe.
    rows_per_core: int = 0
    # Whether the samples are timed in small batches.
    in_batches: bool = False
    # A candidate takes far longer on some samples than on others, so no slow run is an outlier.
    is_uneven: bool = False
    # Time the task's profiled call, which has only a few steps if the usual call has many.
    short_call: bool = False
    # The inputs on which to time the other shapes of a report, if at all.
    other_shapes: Literal["probes", "samples"] | None = None


@dataclass(frozen=True)
class Trial(Request[outcomes.Tried]):
    """Save `model` optimized into `folder`, unless it lies there already; verify it; and time it.

    The process that has loaded the model adds it to the candidates of `benchmark`. With
    `unchanged`, the files are copied as they are, and the runtime optimizes them at each load.
    """

    on_provider = is_timed = True
    model: Runnable
    folder: str
    tolerance: Tolerance
    benchmark: Benchmark
    unchanged: bool = False


@dataclass(frozen=True)
class Convert(Request[outcomes.Converted]):
    """Add the .ort format beside `model`."""

    on_provider = is_timed = True
    model: Runnable
    tolerance: Tolerance


@dataclass(frozen=True)
class Share(Request[outcomes.Converted]):
    """Save `graph` into `folder` so that, with default settings, it gives `winner`'s answers."""

    graph: Runnable
    winner: Runnable
    folder: str
    # The graph needs no settings as it is, so it is only copied.
    unchanged: bool = False


@dataclass(frozen=True)
class Prove(Request[outcomes.Proof]):
    """Load an artifact through the version's own run.py and verify it; then time and profile it."""

    on_provider = is_timed = True
    artifact: str
    session: Session
    tolerance: Tolerance
    # For carried graphs, which no recipe changes.
    exact_tolerance: Tolerance
    benchmark: Benchmark | None = None
    # The artifact's entry graph.
    entry: str = MAIN
    is_baseline: bool = False
