"""The keys of config.toml, with their defaults."""

import importlib.util
import ipaddress
import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from onnxd import messages
from onnxd.catalog.providers import PROVIDERS, provider_of
from onnxd.config.fields import (
    Absolute,
    ConfigError,
    Count,
    Folders,
    Listed,
    Name,
    Resolved,
    ShellWords,
    Table,
)
from onnxd.config.options import Options

# A provider's artifact is a folder of its name, beside these.
_TAKEN_NAMES = ("portable", "variants", "lib")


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
    ignore: Annotated[tuple[str, ...], Listed] = ("old_*",)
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
    command: Annotated[tuple[str, ...], ShellWords] = ()
    seconds: PositiveFloat = 60


class Metrics(Table):
    file: Resolved | None = None


class Serve(Table):
    memory_gb: PositiveFloat | None = None
    body_mb: PositiveFloat = 32
    items: Count = 2048
    characters: Count = 1_000_000
    megapixels: PositiveFloat = 80
    sound_seconds: PositiveFloat = 600
    queue: Count = 128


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
    classes: Annotated[tuple[Name, ...], Listed] = ()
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
    serve: Serve = Serve()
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
        name = table.name or PROVIDERS[self.offered_as(provider)].name
        if name == messages.OPENVINO and table.python and _has_only_openvino_wheel(table.python):
            name = "OpenVINOExecutionProvider"
        row = provider_of(messages.Session(name))
        options = row.options | {
            key: row.switches[value] if isinstance(value, bool) else str(value)
            for key, value in table.options.items()
        }
        if table.device_id is not None:
            options["device_id"] = str(table.device_id)
        return messages.Session(
            row.name,
            row.native_options(options),
            cache_option=table.cache_option or row.cache_option,
        )


def _has_only_openvino_wheel(python: Path) -> bool:
    """Whether that environment has onnxruntime-openvino, and not OpenVINO's own package."""
    installed = python.parent.parent.glob("lib/*/site-packages/*openvino-*.dist-info")
    return {path.name.partition("-")[0] for path in installed} == {"onnxruntime_openvino"}


def check_names(key: str, names: Any, known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f'{key}: unknown provider "{name}"; choose from {", ".join(known)}')
