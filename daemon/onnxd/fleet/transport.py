"""Dask's settings, logging and TLS, shared by the daemon and the workers."""

import logging
import ssl

import dask
import structlog
from distributed import Security

from onnxd.config import ConfigError, Fleet

_SETTINGS = {
    # By default each of these wakes a thread many times a second, which would disturb timings.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "1h",
    # NVML would open the GPU from the Dask worker's process.
    "distributed.diagnostics.nvml": False,
    # A worker's HTTP server cannot be turned off, so give it no routes.
    "distributed.worker.http.routes": [],
}


class _Forward(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if "CancelledError" not in message:  # Every lease ends by being cancelled.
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
    certificate, key = str(fleet.certificate), str(fleet.key)
    return Security(
        require_encryption=True,
        tls_ca_file=str(fleet.ca),
        tls_client_cert=certificate,
        tls_client_key=key,
        tls_worker_cert=certificate,
        tls_worker_key=key,
    )
