"""The keys of config.toml and of a drop's options file, with their defaults."""

import importlib.util
import ipaddress
import re
import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    ValidationInfo,
    create_model,
    model_validator,
)

from onnxd import messages
from onnxd.catalog.metrics import METRICS
from onnxd.catalog.providers import PROVIDERS, provider_of
from onnxd.catalog.tasks import TASKS

# A provider's artifact is a folder of its name, beside these.
_TAKEN_NAMES = ("portable", "variants", "lib")

Count = Annotated[int, Field(gt=0, strict=True)]
NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,99}"
Name = Annotated[str, Field(pattern=f"^{NAME}$")]
Share = Annotated[float, Field(gt=0, le=1)]
Effort = Literal["quick", "standard", "thorough"]
_listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [value])
_split = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)


def _from_base(path: Path, info: ValidationInfo) -> Path:
    return Path(info.context or "", path.expanduser())


Absolute = Annotated[Path, AfterValidator(_from_base)]
Resolved = Annotated[Absolute, AfterValidator(lambda path: path.resolve())]
Folders = Annotated[tuple[Resolved, ...], _listed]
MAX_OPTIONS_BYTES = 16_384


class ConfigError(Exception):
    pass


class Table(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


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
    resize: Annotated[tuple[Count, ...], _listed, Field(min_length=1, max_length=2)] | None = None
    crop: Annotated[tuple[Count, ...], _listed, Field(min_length=1, max_length=2)] | None = None
    mean: Annotated[tuple[float, ...], _listed] | None = None
    std: Annotated[tuple[PositiveFloat, ...], _listed] | None = None

    def message(self) -> messages.Preprocess:
        return messages.Preprocess(**self.model_dump())


class Options(Table):
    """What a drop may set for itself; `[model]` in config.toml gives the defaults."""

    task: Literal["auto", *TASKS] = "auto"  # type: ignore[valid-type]
    effort: Effort = "standard"
    providers: Annotated[tuple[str, ...], _listed, Field(min_length=1)] | None = None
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


class Paths(Table):
    model_config = ConfigDict(validate_default=True)
    inbox: Resolved = Path("inbox")
    outbox: Resolved = Path("outbox")
    state: Resolved = Path("state")

    @property
    def timing_cache(self) -> Path:
        return self.state / "timing-cache"

    @property
    def submitted(self) -> Path:
        return self.state / "submitted"

    @property
    def stored_files(self) -> Path:
        return self.state / "files"

    def job(self, job_id: int) -> Path:
        return self.state / "jobs" / str(job_id)


class Inbox(Table):
    settle_seconds: NonNegativeFloat = 2
    grace_seconds: NonNegativeFloat = 30
    scan_seconds: PositiveFloat = 60
    ignore: Annotated[tuple[str, ...], _listed] = ("old_*",)
    consume: bool = False
    link_targets: Folders = ()


class Security(Table):
    code: messages.CodePolicy = "sandbox"
    readable: Folders = ()
    libraries: bool | None = None

    @property
    def publishes_libraries(self) -> bool:
        return self.code == "trust" if self.libraries is None else self.libraries


class Retention(Table):
    versions: Count | None = None
    days: PositiveFloat = 30


class Limits(Table):
    stage_seconds: PositiveFloat = 1800
    train_seconds: PositiveFloat = 6 * 3600
    build_seconds: PositiveFloat = 3600
    memory_gb: PositiveFloat | None = None
    drop_gb: PositiveFloat = 200
    drop_files: Count = 200_000
    unpacked_gb: PositiveFloat = 200
    version_gb: PositiveFloat = 600


class Triton(Table):
    repository: Resolved | None = None
    onnxruntime: Annotated[str, Field(pattern=r"^[0-9]+\.[0-9]+(\.[0-9]+)?$")] | None = None
    provider: str | None = None


class Hook(Table):
    command: Annotated[tuple[str, ...], _split] = ()
    seconds: PositiveFloat = 60


class Metrics(Table):
    file: Resolved | None = None


class Provider(Table):
    required: bool = False
    name: str | None = None
    # Not resolved: an environment's python is a link to the one that it was made from.
    python: Absolute | None = None
    device_id: NonNegativeInt | None = None
    options: dict[str, str | bool | int] = {}
    cache_option: str | None = None
    worker_class: Name | None = None


class Fleet(Table):
    scheduler: str | None = None
    ca: Resolved | None = None
    certificate: Resolved | None = None
    key: Resolved | None = None
    wait_seconds: PositiveFloat = 600
    classes: Annotated[tuple[Name, ...], _listed] = ()
    cache_gb: NonNegativeFloat = 50
    lock: Resolved = Path("/dev/shm/onnxd-turns")

    @property
    def uses_tls(self) -> bool:
        return (self.scheduler or "").startswith("tls://")

    @model_validator(mode="after")
    def _safe(self) -> Self:
        if self.scheduler is None:
            if self.model_fields_set:
                raise ValueError('it needs a scheduler, such as "tls://host:8786"')
            return self
        address = urlsplit(self.scheduler)
        if address.scheme not in ("tcp", "tls") or not address.hostname or not address.port:
            raise ValueError('scheduler must look like "tls://host:8786" or "tcp://127.0.0.1:8786"')
        if not self.uses_tls and not is_loopback(address.hostname):
            raise ValueError(
                f"{address.hostname} is not loopback, and Dask runs whatever it is sent, so it "
                "needs mutual TLS: use tls://, and set ca, certificate and key"
            )
        given = [bool(file) for file in (self.ca, self.certificate, self.key)]
        if given != [self.uses_tls] * 3:
            raise ValueError("mutual TLS needs all of ca, certificate, key and a tls:// scheduler")
        return self


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_fleet() -> None:
    if not importlib.util.find_spec("distributed"):
        raise ConfigError('[fleet] needs Dask: install onnxd\'s "fleet" extra.')


class Config(Table):
    paths: Paths = Paths()
    inbox: Inbox = Inbox()
    security: Security = Security()
    limits: Limits = Limits()
    retention: Retention = Retention()
    triton: Triton = Triton()
    hook: Hook = Hook()
    metrics: Metrics = Metrics()
    providers: dict[str, Provider] = {
        name: Provider() for name, row in PROVIDERS.items() if row.is_default
    }
    model: Options = Options()
    fleet: Fleet = Fleet()
    _file: Path | None = None

    @property
    def file(self) -> Path | None:
        return self._file

    @property
    def lock(self) -> Path:
        """The lock that keeps other models on this machine from running during a benchmark."""
        return self.fleet.lock if self.fleet.scheduler else self.paths.state / "turns"

    @property
    def private(self) -> list[Path]:
        """What no drop's code may read."""
        return [*(path for _, path in self.paths), *filter(None, [self.fleet.key])]

    def offered_as(self, provider: str) -> str:
        """A worker's name for a provider: "cuda-h100", of the class "h100", is "cuda" there."""
        table = self.providers[provider]
        if not table.worker_class:
            return provider
        usual = (key for key, row in PROVIDERS.items() if row.name == table.name)
        short = provider.removesuffix(f"-{table.worker_class}")
        return short if short != provider else next(usual, provider)

    @model_validator(mode="after")
    def _known_providers(self) -> Self:
        for key, provider in self.providers.items():
            if not re.fullmatch(r"\w[\w-]*", key, re.ASCII) or key in _TAKEN_NAMES:
                raise ValueError(f'providers: "{key}" cannot name a folder in a version')
            if provider.worker_class and not self.fleet.scheduler:
                raise ValueError(f"providers.{key}.worker_class needs a [fleet] table")
            if not provider.name and self.offered_as(key) not in PROVIDERS:
                raise ValueError(
                    f'providers: unknown provider "{key}"; choose from '
                    f"{', '.join(PROVIDERS)}, or give its table ONNX Runtime's name "
                    'for it, such as name = "DnnlExecutionProvider"'
                )
        check_names("model.providers", self.model.providers or (), list(self.providers))
        if served := self.triton.provider:
            check_names("triton.provider", [served], [*self.providers, "portable"])
        if not self.providers:
            raise ValueError("providers: the table is empty; add [providers.cpu] or remove it")
        return self

    def session(self, provider: str) -> messages.Session:
        table = self.providers[provider]
        row = provider_of(messages.Session(table.name or PROVIDERS[self.offered_as(provider)].name))
        options = row.options | {
            key: row.switches[value] if isinstance(value, bool) else str(value)
            for key, value in table.options.items()
        }
        if table.device_id is not None:
            options["device_id"] = str(table.device_id)
        return messages.Session(
            row.name, options, cache_option=table.cache_option or row.cache_option
        )


def check_names(key: str, names: Any, known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f'{key}: unknown provider "{name}"; choose from {", ".join(known)}')
