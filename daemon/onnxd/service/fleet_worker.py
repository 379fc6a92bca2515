"""`onnxd worker` as a service: its own folder in the state, its lock, and systemd."""

import re

from onnxd.config import NAME, Config, ConfigError, require_fleet
from onnxd.service.pidfile import only_daemon
from onnxd.service.systemd import Notifier


def run(config: Config, name: str, host: str | None) -> None:
    if not config.fleet.scheduler:
        raise ConfigError('a worker needs [fleet] scheduler = "…" in its configuration.')
    if not re.fullmatch(NAME, name):
        raise ConfigError(f'"{name}" cannot name a worker; use letters, digits, "_", "." and "-".')
    require_fleet()
    from onnxd.fleet import transport, worker
    from onnxd.fleet.node import Node

    address = worker.listening_address(config, host)
    transport.configure(config.fleet)
    # A folder for this worker alone, as a daemon and other workers may share the configuration.
    paths = config.paths.model_copy(update={"state": config.paths.state / "workers" / name})
    with only_daemon(paths.state):
        worker_config = config.model_copy(update={"paths": paths})
        node = Node(worker_config, name, config.private)
        worker.run(node, address, lambda: Notifier().send(READY=1))
