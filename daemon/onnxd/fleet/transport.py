"""Dask's settings, alike for the daemon and a worker."""

import logging
import ssl

import dask
import structlog
from distributed import Security

from onnxd.config import ConfigError, Fleet

_SETTINGS = {
    # Each of these wakes a thread many times a second, beside a model that is being timed.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",
    # It would open the GPU from the worker's own process.
    "distributed.diagnostics.nvml": False,
    # A worker always has an HTTP server, which then serves nothing.
    "distributed.worker.http.routes": [],
}


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if "CancelledError" not in (message := record.getMessage()):  # So every lease ends.
            structlog.get_logger().warning("dask", message=message[:300])


def configure(fleet: Fleet, logs: bool = True) -> Security:
    dask.config.set(_SETTINGS)
    logging.captureWarnings(True)
    for name in ("distributed", "tornado", "asyncio", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [_Forward() if logs else logging.NullHandler()], False
        logger.setLevel(logging.WARNING)
    if not fleet.uses_tls:
        return Security(require_encryption=False)
    try:
        ssl.create_default_context(cafile=fleet.ca).load_cert_chain(
            str(fleet.certificate), fleet.key, ""
        )
    except OSError as error:
        names = ", ".join(map(str, (fleet.ca, fleet.certificate, fleet.key)))
        raise ConfigError(f"fleet: cannot use {names} for TLS: {error}") from error
    own = {"cert": fleet.certificate, "key": fleet.key}
    files = {f"tls_{role}_{k}": str(v) for role in ("client", "worker") for k, v in own.items()}
    return Security(require_encryption=True, tls_ca_file=str(fleet.ca), **files)
