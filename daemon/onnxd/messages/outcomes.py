"""What a worker answers."""

from dataclasses import dataclass, field
from typing import Any, Literal

from onnxd.messages.bundle import MAIN, Port, Session
from onnxd.messages.results import Measurement

Evidence = Literal["real", "synthetic", "none"]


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
class Trained:
    path: str


@dataclass(frozen=True)
class SampleHints:
    """What reading samples for a model needs, and only its source knows."""

    classifier: bool = False
    label_names: tuple[str, ...] = ()
    image_defaults: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ChosenTask:
    """`serving` is what run.py needs for the task's method; without it there is none."""

    name: str
    grounds: str
    serving: dict[str, Any] = field(default_factory=dict)
    # The library call, with its version, whose answers the method was seen to give.
    compared_with: str | None = None


@dataclass(frozen=True)
class ExportFacts:
    format: str
    strategy: str
    opset: int
    ir_version: int
    checker: str
    precision: Literal["float32", "half", "quantized"]
    operators: dict[str, int]
    attention_blocks: int
    size_bytes: int
    error: float
    shapes: tuple[str, ...]
    random_outputs: tuple[str, ...]
    tune_samples: int
    judge_samples: int
    sample_hints: SampleHints


@dataclass(frozen=True)
class Exported(ExportFacts):
    task: ChosenTask
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    evidence: Evidence
    kv_cache: bool | None
    libraries: tuple[str, ...]
    notes: tuple[str, ...]
    versions: dict[str, str]
    # The judging samples are also there in batches of this size, as the split "wide".
    wide_batch: int = 0
    graphs: tuple[str, ...] = (MAIN,)
    # The size of a row of the first input, if rows can be run apart and their outputs joined.
    row_size: int = 0
    # Whether its config.json describes the model, so that Hugging Face's tools could load it.
    has_model_config: bool = False
    # To publish in place of the drop's config.json, which for an adapter is the base's.
    new_model_config: dict[str, Any] | None = None
    # The judging batches, as the numbers of their samples. `compare` scores the same ones.
    judged_rows: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Built:
    """`skipped` says why the recipe changed nothing; no graph is written then."""

    skipped: str | None = None
    facts: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sensitivity:
    """By layer: the squared relative error that it causes, and its share of the arithmetic.

    The layers from `first_convolution` on are convolutions, in the graph's order.
    """

    errors: tuple[float, ...]
    shares: tuple[float, ...]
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
    # The task's own, such as tokens per second, with the baseline's as their `source_value`.
    metrics: tuple[Measurement, ...] = ()


@dataclass(frozen=True)
class Startup:
    load_ms: float
    first_run_ms: float


@dataclass(frozen=True)
class Benchmarked:
    """No speedups, and `baseline_error`, if the baseline does not run."""

    timings: tuple[Timing, ...] = ()
    baseline_startup: Startup | None = None
    baseline_error: str | None = None


@dataclass(frozen=True)
class LabelScores:
    """How well a model did against the label of each sample, by one metric.

    Two models' `values` pair up if they have the same `samples_digest`.
    """

    metric: str
    samples_digest: str
    values: tuple[float, ...]

    @property
    def mean(self) -> float:
        return sum(self.values) / len(self.values)


@dataclass(frozen=True)
class Evaluation:
    """A candidate against a reference on samples. `fault` is a difference that no bound excuses.

    `budget_used` is a smooth estimate of its error, as a multiple of what the gate allows. `harm`
    is a squared error that suits the task, and `unproven` says why passing on these samples would
    show nothing.
    """

    samples: int
    metrics: tuple[Measurement, ...] = ()
    fault: str | None = None
    budget_used: float = 0
    label_scores: LabelScores | None = None
    reference_label_scores: LabelScores | None = None
    harm: float = 0
    unproven: str | None = None
    size_bytes: int | None = None
    fixed_batch: int | None = None

    @property
    def passed(self) -> bool:
        return not self.fault and all(own.passed is not False for own in self.metrics)

    def is_worse_than(self, other: "Evaluation") -> bool:
        """By the first metric, whose bound says which way is better."""
        mine, theirs = self.metrics[0], other.metrics[0]
        if mine.value is None or theirs.value is None or mine.bound is None:
            return False
        return abs(mine.value - mine.bound) < abs(theirs.value - mine.bound)

    @property
    def error(self) -> float:
        return self.columns()["error"] or 0.0

    def columns(self) -> dict[str, Any]:
        """The figures that have a column of their own in a view or a CSV file."""
        row: dict[str, Any] = {"samples": self.samples}
        found = {own.metric: own for own in self.metrics}
        for name in ("agreement", "cosine"):
            own = found.get(name)
            row |= {name: own and own.value, f"{name}_low": own and own.low}
        own, error = found.get("accuracy"), found.get("relative_error")
        row |= {"accuracy": own and own.value, "source_accuracy": own and own.source_value}
        return row | {"error": (error and error.value) or 0.0}


@dataclass(frozen=True)
class Tried:
    session: Session
    error: float | None
    refusal: str | None
    size_bytes: int
    placement: dict[str, int]
    attention_fused: int
    startup: Startup
    benchmarked: Benchmarked = Benchmarked()
    copies: int | None = None
    gpu_bytes: int | None = None
    compiles_again: bool = False


@dataclass(frozen=True)
class Converted:
    startup: Startup | None = None
    obstacle: str | None = None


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
    timings: tuple[Timing, ...] = ()
    operators: tuple[OperatorTime, ...] = ()
    # By shape, with inputs and outputs that stay on the GPU.
    device_p50_ms: dict[str, float] = field(default_factory=dict)
    baseline_operators: tuple[OperatorTime, ...] = ()
    output_sizes: dict[str, tuple[int, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Dataset:
    notes: tuple[str, ...]
