"""Read a configuration or options file, and say what is wrong with it."""

import difflib
import tomllib
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from onnxd.config.fields import ConfigError, Table
from onnxd.config.options import MAX_OPTIONS_BYTES, Options, Preprocess
from onnxd.config.schema import Config, Limits, Paths, Provider, Security, check_names
from onnxd.messages import Drop

T = TypeVar("T", bound=Table)


def load_config(path: Path | None) -> Config:
    """Read `path`, else ./config.toml, else use the defaults. Paths come back absolute."""
    if path is None and Path("config.toml").exists():
        path = Path("config.toml")
    given = _read(path, str(path)) if path else {}
    base = path.absolute().parent if path else Path.cwd()
    config = _validate(Config, {"paths": {}} | given, str(path), base)
    paths, repository = dict(config.paths), config.triton.repository
    for key in ("outbox", "state"):
        if paths[key].is_relative_to(paths["inbox"]):
            raise ConfigError(f"{path}: paths.{key} is inside paths.inbox; give it its own folder")
    for folder in paths.values():
        if repository and (repository.is_relative_to(folder) or folder.is_relative_to(repository)):
            raise ConfigError(f"{path}: triton.repository overlaps [paths]; give it its own folder")
    config._file = path.absolute() if path else None
    return config


def for_drop(config: Config, drop: Drop) -> Config:
    """`[model.preprocess]` is not for a drop that says itself how its images are prepared."""
    has_processor = any(asset.endswith("processor_config.json") for asset in drop.assets)
    if drop.kind != "pretrained" and not has_processor:
        return config
    defaults = config.model.model_copy(update={"preprocess": Preprocess()})
    return config.model_copy(update={"model": defaults})


def load_options(config: Config, path: Path, name: str) -> Options:
    """Lay the options file at `path`, which the user knows as `name`, over `[model]`."""
    if path.stat().st_size > MAX_OPTIONS_BYTES:
        raise ConfigError(f"{name}: is over the limit of {MAX_OPTIONS_BYTES:,} bytes")
    merged = config.model.model_dump(exclude_unset=True)
    for key, value in _read(path, name).items():
        if key == "providers" and isinstance(value, dict):
            raise ConfigError(
                f"{name}: only the administrator can set [providers.*], in config.toml; "
                'here, choose among them, as in providers = ["cpu"]'
            )
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = merged[key] | value if both_tables else value
    options = _validate(Options, merged, name)
    try:
        check_names("providers", options.providers or (), list(config.providers))
    except ValueError as error:
        raise ConfigError(f"{name}: {error}") from error
    return options


def _read(path: Path, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ConfigError(f"{name}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{name}: is not UTF-8 text; save it as UTF-8") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{name}: is not valid TOML: {error}") from error


def _validate(table: type[T], data: dict[str, Any], name: str, base: Path | None = None) -> T:
    try:
        return table.model_validate(data, context=base)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = ".".join(map(str, problem["loc"]))
            text = problem["msg"].removeprefix("Value error, ")
            if problem["type"] == "extra_forbidden":
                problems.append(f'unknown key "{key}"{_suggestion(table, key)}')
            elif problem["type"] in ("value_error", "missing"):
                problems.append(f"{key}: {text}" if key else text)
            else:
                problems.append(f"{key}: {text[0].lower()}{text[1:]}, not {problem['input']!r}")
        raise ConfigError(f"{name}: {'; '.join(problems)}") from error


def _keys(table: type[Table], path: list[str]) -> list[str]:
    """Every dotted key of `table`. Names that users choose, as in providers.*, come from `path`."""
    keys = []
    for name, field in table.model_fields.items():
        keys.append(name)
        type_arguments = get_args(field.annotation)
        inner = type_arguments[-1] if type_arguments else field.annotation
        if isinstance(inner, type) and issubclass(inner, Table):
            steps = 1 if inner is field.annotation else 2
            prefix = ".".join([name, *path[1:steps]])
            keys += [f"{prefix}.{key}" for key in _keys(inner, path[steps:])]
    return keys


def _suggestion(table: type[Table], key: str) -> str:
    path = key.split(".")
    admin_tables = (Config, Security, Limits, Paths, Provider)
    if table is Options and any(path[0] in admin.model_fields for admin in admin_tables):
        return " (only the administrator can set that, in config.toml)"
    if table is Config and key == "options":
        return " (the defaults of a drop's options go under [model])"
    keys = _keys(table, path)
    # A key under the wrong heading is as common as a misspelled one.
    moved = [known for known in keys if known.split(".")[-1] == path[-1].lower()]
    nearest = moved or difflib.get_close_matches(key.lower(), keys, n=1, cutoff=0.6)
    return f' (did you mean "{nearest[0]}"?)' if nearest else ""
