"""config.toml and a drop's options file."""

from onnxd.config.loading import load_config, load_options
from onnxd.config.schema import (
    MAX_OPTIONS_BYTES,
    NAME,
    Accuracy,
    Config,
    ConfigError,
    Fleet,
    Limits,
    Options,
    Paths,
    is_loopback,
    require_fleet,
)

__all__ = [
    "MAX_OPTIONS_BYTES",
    "NAME",
    "Accuracy",
    "Config",
    "ConfigError",
    "Fleet",
    "Limits",
    "Options",
    "Paths",
    "is_loopback",
    "load_config",
    "load_options",
    "require_fleet",
]
