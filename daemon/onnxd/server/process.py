"""The server's process: its application, its socket and its event loop."""

import asyncio
import gc
import logging
import os
import socket
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

import structlog
import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

import onnxd
from onnxd.config import Config
from onnxd.server.errors import RequestError, from_validation
from onnxd.server.exchange import Guard
from onnxd.server.pool import Pool
from onnxd.server.routes import completions, embeddings, models, predict, rerank, transcriptions
from onnxd.service.systemd import Notifier

log = structlog.get_logger()
# Each loaded version can keep five busy, and a thread starts only when it is needed.
_MAX_THREADS = 256
# Longer than a load balancer's usual 60 s, so that the server never closes a connection first.
_KEEP_ALIVE_SECONDS = 75
_SHUTDOWN_SECONDS = 30
_ROUTE_MODULES = (embeddings, predict, rerank, completions, transcriptions, models)


async def _refuse_invalid(request: Request, error: RequestValidationError) -> Response:
    return from_validation(error.errors()).response(request.scope["path"])


async def _refuse_unrouted(request: Request, error: HTTPException) -> Response:
    return RequestError(error.status_code, str(error.detail)).response(request.scope["path"])


def _application(config: Config, api_key: str, url: str) -> FastAPI:
    pool = Pool(config.paths.outbox, config.serve)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_MAX_THREADS))
        follower = asyncio.create_task(pool.follow_latest())
        gc.freeze()  # So that the collection after each swap holds requests up only briefly.
        log.info("serving", url=url, outbox=str(pool.outbox))
        Notifier().send(READY=1, STATUS=url)
        yield
        follower.cancel()

    app = FastAPI(
        title="onnxd",
        version=onnxd.__version__,
        lifespan=lifespan,
        redoc_url=None,
        # Its logs would hold the values that fail validation.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        routes=[route for module in _ROUTE_MODULES for route in module.router.routes],
        exception_handlers={
            RequestValidationError: _refuse_invalid,
            HTTPException: _refuse_unrouted,
        },
    )
    app.add_middleware(Guard, pool=pool, api_key=api_key)
    return app


def serve(config: Config, host: str, port: int, api_key: str) -> None:
    is_ipv6 = ":" in host
    listener = socket.create_server(
        (host, port), family=socket.AF_INET6 if is_ipv6 else socket.AF_INET
    )
    url = f"http://{f'[{host}]' if is_ipv6 else host}:{listener.getsockname()[1]}"
    # Its threads would compete for the cores with the model's, which spin between runs.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    # Its warnings quote the body.
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)
    settings = uvicorn.Config(
        _application(config, api_key, url),
        loop="uvloop",
        http="httptools",
        ws="none",
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    uvicorn.Server(settings).run([listener])
