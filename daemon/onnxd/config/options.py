"""The keys of a drop's options file, with their defaults."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, create_model, model_validator

from onnxd import messages
from onnxd.catalog.metrics import METRICS
from onnxd.catalog.tasks import TASKS
from onnxd.config.fields import Count, Listed, Share, Table

MAX_OPTIONS_BYTES = 16_384
Effort = Literal["quick", "standard", "thorough"]


class Shape(Table):
    min: tuple[NonNegativeInt, ...]
    opt: tuple[NonNegativeInt, ...]
    max: tuple[NonNegativeInt, ...]

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, value: Any) -> Any:
        if isinstance(value, list):
            value = {"opt": value}
        if isinstance(value, dict) and "opt" in value:
            return {"min": value["opt"], "max": value["opt"], **value}
        return value

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if not len(self.min) == len(self.opt) == len(self.max):
            raise ValueError("min, opt and max need the same number of dimensions")
        dimensions = zip(self.min, self.opt, self.max, strict=True)
        if not all(low <= usual <= high for low, usual, high in dimensions):
            raise ValueError("every dimension needs min <= opt <= max")
        return self


def _bound_fields() -> dict[str, Any]:
    """The type and default of each metric's key. A bound that follows from others has None."""
    fields: dict[str, Any] = {}
    for metric in METRICS.values():
        kind: Any = Share if metric.higher_is_better else PositiveFloat
        if callable(metric.bound):
            fields[metric.key] = kind | None, None
        elif metric.bound is not None:
            fields[metric.key] = kind, metric.bound
    return fields


class Accuracy(create_model("Bounds", __base__=Table, **_bound_fields())):  # type: ignore[misc]
    """With a key for each metric that has a bound."""

    min_samples: Count = 100

    @model_validator(mode="before")
    @classmethod
    def _refuse_measure(cls, given: Any) -> Any:
        if isinstance(given, dict) and "measure" in given:
            raise ValueError(
                '`measure` is gone, so delete it. For "agreement", set task = "classify" or '
                'another task that picks classes; for "cosine", set task = "embed"'
            )
        return given

    def gate(self) -> messages.Gate:
        bounds: dict[str, float] = {}
        for name, metric in METRICS.items():
            if callable(metric.bound):
                bounds[name] = getattr(self, metric.key) or metric.bound(bounds)
            elif metric.bound is not None:
                bounds[name] = getattr(self, metric.key)
        return messages.Gate(self.min_samples, bounds)


class Tolerance(Table):
    float32: PositiveFloat = 1e-4
    approximate: PositiveFloat = 2e-3
    float16: PositiveFloat = 1e-2


class Preprocess(Table):
    resize: Annotated[tuple[Count, ...], Listed, Field(min_length=1, max_length=2)] | None = None
    crop: Annotated[tuple[Count, ...], Listed, Field(min_length=1, max_length=2)] | None = None
    mean: Annotated[tuple[float, ...], Listed] | None = None
    std: Annotated[tuple[PositiveFloat, ...], Listed] | None = None

    def message(self) -> messages.Preprocess:
        return messages.Preprocess(**self.model_dump())


class Options(Table):
    """What a drop may set for itself; `[model]` in config.toml gives the defaults."""

    task: Literal["auto", *TASKS] = "auto"  # type: ignore[valid-type]
    effort: Effort = "standard"
    providers: Annotated[tuple[str, ...], Listed, Field(min_length=1)] | None = None
    architecture: str | None = None
    weights: str | None = None
    base: str | None = None
    opset: Count | None = None
    threads: Annotated[Count, Field(le=1024)] | None = None
    int8: bool = True
    keep: Literal["winner", "passed"] = "winner"
    ort: Literal["auto", "always"] = "auto"
    on_regression: Literal["hold-quality", "hold", "flag"] = "hold-quality"
    custom_ops: str | None = None
    shapes: dict[str, Shape] = {}
    accuracy: Accuracy = Accuracy()
    tolerance: Tolerance = Tolerance()
    preprocess: Preprocess = Preprocess()

    def ranges(self) -> dict[str, messages.ShapeRange]:
        return {name: messages.ShapeRange(**dict(shape)) for name, shape in self.shapes.items()}
