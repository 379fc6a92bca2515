"""What a worker answers."""

from dataclasses import dataclass, field
from typing import Any, Literal

from onnxd.messages.bundle import Bundle, Port, Session, SessionChanges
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
    """Facts from the model's source that are needed to read samples for it."""

    classifier: bool = False
    label_names: tuple[str, ...] = ()
    image_defaults: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ChosenTask:
    """`serving` holds the settings of the task's method in run.py. Empty means no method."""

    name: str
    grounds: str
    serving: dict[str, Any] = field(default_factory=dict)
    # The library call, with its version, whose answers the method was seen to give.
    compared_with: str | None = None


@dataclass(frozen=True)
class LibrarySpeed:
    """For a model of tables: the portable model's speed over its library's, on so many rows."""

    rows: int
    library_ms: float
    predict_speedup: float
    run_speedup: float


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
    library_speeds: tuple[LibrarySpeed, ...] = field(default=(), kw_only=True)
    # The size of a row of the first input, if rows can be run apart and their outputs joined.
    row_size: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class Exported(ExportFacts):
    task: ChosenTask
    # The portable model.
    bundle: Bundle
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    evidence: Evidence
    kv_cache: bool | None
    notes: tuple[str, ...]
    versions: dict[str, str]
    # The judging samples are also there in batches of this size, as the split "wide".
    wide_batch: int = 0
    # The mean size of a timed sample's first input, such as its tokens. 0 without such samples.
    sample_size: float = 0
    # By input, the outputs whose row is NaN whenever that input's row holds one.
    nan_reaches: dict[str, tuple[str, ...]] = field(default_factory=dict)
    # The inputs of ids in which the source refuses a negative one.
    non_negative: tuple[str, ...] = ()
    # An output that its user may pass back in at the next call. Empty if there is none.
    state_output: str = ""
    # Why OpenVINO could answer wrongly on inputs that the probes lack. Empty if it could not.
    openvino_fault: str = ""
    # Whether it subtracts an input's own mean or neighbours from it, and so takes any offset.
    centres_an_input: bool = False
    # Whether its config.json describes the model, so that Hugging Face's tools could load it.
    has_model_config: bool = False
    # To publish in place of the drop's config.json, which for an adapter is the base's.
    new_model_config: dict[str, Any] | None = None
    # The judging batches, as the numbers of their samples. `compare` scores the same ones.
    judged_rows: tuple[tuple[int, ...], ...] = ()

    @property
    def libraries(self) -> tuple[str, ...]:
        return self.bundle.libraries


@dataclass(frozen=True)
class Built:
    """A recipe's output. If it changed nothing there is no `bundle`, and `skipped` says why."""

    bundle: Bundle | None = None
    # Settings that the new graphs need, beyond those in the recipe's row.
    session: SessionChanges = field(default_factory=SessionChanges)
    facts: dict[str, Any] = field(default_factory=dict)
    skipped: str | None = None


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
    # The task's timings, such as tokens per second, with the baseline's as `source_value`.
    metrics: tuple[Measurement, ...] = ()


@dataclass(frozen=True)
class Startup:
    load_ms: float
    first_run_ms: float


@dataclass(frozen=True)
class Benchmarked:
    """If the baseline does not run, `baseline_error` says why, and no timing has a speedup."""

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
class Rehearsed:
    """A row runs again if a signal passes its limit, or a decision lies within the `margin`.

    From the `worst` tuning sample's signal up to the limit, the margin grows by `widening`.
    """

    limits: dict[str, tuple[float, ...]]
    worst: dict[str, tuple[float, ...]]
    margin: float | None
    widening: float
    # The share of so many judging samples that runs again.
    share: float
    samples: int
    # Whether a margin has failed the gate.
    has_failure: bool

    def settings(self) -> dict[str, Any]:
        """Those of the recheck recipe."""
        return {name: getattr(self, name) for name in ("limits", "worst", "margin", "widening")}


@dataclass(frozen=True)
class Evaluation:
    """A candidate against a reference on samples. `fault` is a difference that no bound excuses.

    `budget_used` is a smooth estimate of its error, as a multiple of what the gate allows. `harm`
    is a squared error that suits the task. `unproven` says why a pass on these samples would be no
    evidence.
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
        return not self.fault and all(found.passed is not False for found in self.metrics)

    def is_worse_than(self, other: "Evaluation") -> bool:
        """Of two that passed: whether this one's first metric lies closer to its bound."""
        mine, theirs = self.metrics[0], other.metrics[0]
        if mine.value is None or theirs.value is None or mine.bound is None:
            return False
        return abs(mine.value - mine.bound) < abs(theirs.value - mine.bound)

    @property
    def error(self) -> float:
        return self._measurement("relative_error").value or 0.0

    def _measurement(self, metric: str) -> Measurement:
        """It has no value if the metric was not measured."""
        by_metric = {found.metric: found for found in self.metrics}
        return by_metric.get(metric, Measurement(metric, 0, None))

    def columns(self) -> dict[str, Any]:
        """The figures that have a column of their own in a view or a CSV file."""
        agreement, cosine, accuracy = map(self._measurement, ("agreement", "cosine", "accuracy"))
        return {
            "samples": self.samples,
            "agreement": agreement.value,
            "agreement_low": agreement.low,
            "cosine": cosine.value,
            "cosine_low": cosine.low,
            "accuracy": accuracy.value,
            "source_accuracy": accuracy.source_value,
            "error": self.error,
        }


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
    is_made_up: bool = False
