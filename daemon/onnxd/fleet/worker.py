"""`onnxd worker`: a Dask worker that offers the providers here, and outlives its scheduler."""

import asyncio
import contextlib
import ipaddress
import itertools
import json
import signal
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import structlog
from distributed import Worker, get_worker
from distributed.core import Status

from onnxd.config import Config, ConfigError, is_loopback
from onnxd.executors.providers import installation
from onnxd.fleet import transport
from onnxd.fleet.node import Node
from onnxd.fleet.protocol import PROTOCOL, resource
from onnxd.messages import Failure, ProviderFacts

log = structlog.get_logger()

_RETRY_SECONDS = 1
_UPGRADE_CHECK_SECONDS = 60
_nodes: dict[str, Node] = {}


def hold(topic: str, job_id: int) -> None:
    """The Dask task that is a lease. It says where it runs, and lasts until it is cancelled."""
    worker = get_worker()
    key = str(worker.get_current_task())

    def is_active() -> bool:
        task = worker.state.tasks.get(key)
        return worker.status == Status.running and task is not None and task.state == "executing"

    def announce() -> None:
        worker.log_event(topic, {"key": key, "address": worker.address, "name": worker.name})

    _nodes[worker.name].serve(key, job_id, is_active, announce)


async def call(key: str, method: str, *arguments: Any, dask_worker: Worker) -> Any:
    """Call a lease's method in a thread, so that the worker's heartbeat goes on."""
    lease = _nodes[dask_worker.name].leases[key]
    return await asyncio.to_thread(getattr(lease, method), *arguments)


def listening_address(config: Config, given: str | None) -> tuple[str, int]:
    """The host and port to listen on. Dask would find a host by routing to a public address."""
    fleet = config.fleet
    if given is None and not is_loopback(urlsplit(fleet.scheduler or "").hostname or ""):
        raise ConfigError("give --host: the address at which the scheduler can reach this machine.")
    given = given or "127.0.0.1"
    bare_ipv6 = given.count(":") > 1 and "[" not in given
    try:
        parsed = urlsplit(f"//[{given}]" if bare_ipv6 else f"//{given}")
        host, port = parsed.hostname or "0.0.0.0", parsed.port or 0
    except ValueError as error:
        raise ConfigError(f"--host {given}: {error}") from error
    with contextlib.suppress(ValueError):
        if ipaddress.ip_address(host).is_unspecified:
            raise ConfigError(f"--host {given} names no machine; give one of this one's addresses.")
    if not is_loopback(host) and not fleet.uses_tls:
        raise ConfigError(
            f"--host {given} is not loopback, and Dask runs whatever it is sent, so it needs "
            "mutual TLS: use a tls:// scheduler, with ca, certificate and key under [fleet]."
        )
    return (f"[{host}]" if ":" in host else host), port


def run(node: Node, address: tuple[str, int], ready: Callable[[], None]) -> None:
    _nodes[node.name] = node
    try:
        asyncio.run(_serve(node, address, ready))
    finally:
        with node.busy:
            node.executor.close()
    log.info("stopped")


async def _serve(node: Node, address: tuple[str, int], ready: Callable[[], None]) -> None:
    serving = asyncio.current_task()
    assert serving

    def stop() -> None:
        if not serving.cancelling():  # A second signal would cancel the leaving itself.
            serving.cancel()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    logged_cause = None
    ready()
    with contextlib.suppress(asyncio.CancelledError):
        while True:
            try:
                working = await asyncio.to_thread(_working_providers, node)
                await _join_fleet(node, address, working)
                logged_cause = None
            except (OSError, RuntimeError, ValueError) as error:
                # This worker's previous process may hold its name until the scheduler drops it.
                cause = str(error.__cause__ or error) or "it does not answer"
                if cause != logged_cause:
                    log.warning(
                        "cannot join yet", scheduler=node.config.fleet.scheduler, cause=cause
                    )
                    logged_cause = cause
            await asyncio.sleep(_RETRY_SECONDS)


def _working_providers(node: Node) -> dict[str, ProviderFacts]:
    with node.busy:
        if not node.has_room():
            raise OSError(f"the disk of {node.config.paths.state} is full")
        survey = node.providers.survey()
    working = {name: facts for name, facts in survey.items() if isinstance(facts, ProviderFacts)}
    if not working:
        reasons = "; ".join(
            f"{name}: {failure.message}"
            for name, failure in survey.items()
            if isinstance(failure, Failure)
        )
        raise OSError(f"no provider works here ({reasons}). `onnxd doctor` says how to mend that.")
    return working


async def _join_fleet(
    node: Node, address: tuple[str, int], working: dict[str, ProviderFacts]
) -> None:
    """Work until the scheduler goes, the disk is full, or an upgrade makes the offer untrue."""
    config, fleet = node.config, node.config.fleet
    classes, installed = [node.name, *fleet.classes], installation(config)
    offer = {
        "protocol": PROTOCOL,
        "classes": fleet.classes,
        "providers": {name: facts.environment for name, facts in working.items()},
    }
    worker = Worker(
        fleet.scheduler,
        name=node.name,
        host=address[0],
        port=address[1],
        protocol="tls" if fleet.uses_tls else "tcp",
        security=transport.configure(fleet),
        nthreads=1,  # One lease at a time.
        resources={
            resource(name, worker_class): 1 for name in working for worker_class in (None, *classes)
        },
        startup_information={"onnxd": lambda _: json.dumps(offer)},
        # The executor enforces the memory limit, on the processes that run the stages.
        memory_limit=0,
        local_directory=str(config.paths.state / "dask"),
        dashboard=False,
        dashboard_address="127.0.0.1:0",
        death_timeout=10,
    )
    try:
        await worker
        log.info("joined", name=node.name, address=worker.address, providers=list(working))
        for tick in itertools.count(1):
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(worker.finished(), _RETRY_SECONDS)
                log.warning("lost the scheduler")
                break
            check_upgrade = tick % _UPGRADE_CHECK_SECONDS == 0 and not node.leases
            if not node.has_room() or (check_upgrade and installed != installation(config)):
                break
    finally:
        await worker.close(timeout=5, executor_wait=False)
