"""One request from its first byte to its last: the guards around the routes, and what it holds."""

import asyncio
import hmac
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from typing import Any
from urllib.parse import urlsplit

import pydantic_core
import structlog
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onnxd.config.schema import is_loopback
from onnxd.server import metrics
from onnxd.server.errors import RequestError, for_log, require_within
from onnxd.server.pool import Pool
from onnxd.server.served import Served

log = structlog.get_logger()
_OPEN_PATHS = ("/health", "/docs", "/openapi.json")
# All requests together may hold so many bodies of the largest size.
_BODIES_IN_MEMORY = 16
# For a client to send its body, or to take more of an answer.
_CLIENT_SECONDS = 60
# As nginx records a client that has left.
_CLIENT_LEFT = 499


class ClientLeftError(Exception):
    pass


class Exchange(AsyncExitStack):
    """What it has entered is held until the answer is sent, or the client leaves."""

    def __init__(self, pool: Pool) -> None:
        super().__init__()
        self.pool, self.limits = pool, pool.limits
        self.served: Served | None = None
        self.status = 0
        self.has_ended = False

    @staticmethod
    def of(request: Request) -> "Exchange":
        exchange: Exchange = request.scope["exchange"]
        return exchange

    async def use(self, model: str) -> Served:
        self.served = await self.enter_async_context(self.pool.use(model))
        return self.served

    def check_items(self, count: int) -> None:
        require_within(self.limits.items, "items", count, "items")

    def check_texts(self, *texts: str) -> None:
        longest = max(map(len, texts), default=0)
        require_within(self.limits.characters, "characters", longest, "characters in a text")

    def check_prompt(self, prompt: str | None, items: int) -> None:
        """A prompt or a query is copied for each item, so it counts that often."""
        size = len(prompt or "") * items
        require_within(self.limits.body_mb * 1e6, "body_mb", size, "characters with its prompts")

    def token_watcher(self) -> Callable[[], None]:
        """For a generator's `before_token`: it counts tokens, and stops once nobody listens."""
        assert self.served
        tokens = metrics.TOKENS.labels(self.served.version.model)

        def before_token() -> None:
            if self.has_ended:
                raise ClientLeftError
            tokens.inc()

        return before_token


def to_json(value: Any) -> bytes:
    """JSON has no NaN, so that is null."""
    return pydantic_core.to_json(value, inf_nan_mode="null", fallback=lambda array: array.tolist())


def json_response(value: Any) -> Response:
    return Response(to_json(value), media_type="application/json")


def as_refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    log.error("request failed", **for_log(error))
    return RequestError(500, f"The server failed with a {type(error).__name__}. Its log has more.")


class Guard:
    """Middleware. It admits a request, reads its body, and ends its work if its client leaves."""

    def __init__(self, app: ASGIApp, pool: Pool, api_key: str) -> None:
        self._app, self._pool, self._api_key = app, pool, api_key.encode()
        self._max_body_bytes = pool.limits.body_mb * 1e6
        self._held_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        start = time.monotonic()
        exchange = scope["exchange"] = Exchange(self._pool)

        async def send_with_version(message: Message) -> None:
            if message["type"] == "http.response.start":
                exchange.status = message["status"]
                if exchange.served:
                    number = str(exchange.served.version.number)
                    MutableHeaders(scope=message)["X-Model-Version"] = number
            await send(message)

        try:
            async with exchange:
                await self._answer(scope, receive, send_with_version)
        except ClientLeftError:
            exchange.status = _CLIENT_LEFT
        except Exception as error:
            refusal = as_refusal(error)
            if not exchange.status:
                await refusal.response(scope["path"])(scope, receive, send_with_version)
        finally:
            exchange.has_ended = True
        route = getattr(scope.get("route"), "path_format", "")
        model = exchange.served.version.model if exchange.served else ""
        metrics.REQUESTS.labels(route, model, exchange.status).inc()
        metrics.SECONDS.labels(route, model).observe(time.monotonic() - start)
        return None

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = MutableHeaders(scope=scope)
        self._admit(scope["path"], headers)
        # `curl -d` calls its JSON a form.
        if not headers.get("content-type", "").startswith("multipart/"):
            headers["content-type"] = "application/json"
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": await self._read_body(scope, receive)})
        is_sent = False

        async def send_and_note(message: Message) -> None:
            nonlocal is_sent
            is_sent = message["type"] == "http.response.body" and not message.get("more_body")
            # A client that stops reading would hold its version in memory.
            async with asyncio.timeout(_CLIENT_SECONDS):
                await send(message)

        async def watch_client(deadline: asyncio.Timeout) -> None:
            await receive()  # After the body, the only message is that the connection is over.
            if not is_sent:
                deadline.reschedule(0)

        try:
            async with asyncio.timeout(None) as deadline:
                watcher = asyncio.create_task(watch_client(deadline))
                try:
                    await self._app(scope, unread.get, send_and_note)
                finally:
                    watcher.cancel()
        except TimeoutError:
            raise ClientLeftError from None

    def _admit(self, path: str, headers: MutableHeaders) -> None:
        if not self._api_key:
            # A page of any site can make a browser on this machine call a loopback address.
            origin = headers.get("origin")
            if origin and not is_loopback(urlsplit(origin).hostname or ""):
                raise RequestError(403, "A web page may call this server only with an API key.")
        elif path not in _OPEN_PATHS:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            is_right = hmac.compare_digest(token.strip().encode("latin-1"), self._api_key)
            if scheme.lower() != "bearer" or not is_right:
                message = 'Send the API key in the header "Authorization: Bearer KEY".'
                raise RequestError(401, message, code="invalid_api_key")
        length = int(headers.get("content-length", 0))
        require_within(self._max_body_bytes, "body_mb", length, "bytes")

    async def _read_body(self, scope: Scope, receive: Receive) -> bytes:
        body = bytearray()

        def release() -> None:
            self._held_bytes -= size

        size = 0
        scope["exchange"].callback(release)
        try:
            async with asyncio.timeout(_CLIENT_SECONDS):
                while True:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientLeftError
                    body += message.get("body", b"")
                    self._held_bytes += len(body) - size
                    size = len(body)
                    require_within(self._max_body_bytes, "body_mb", size, "bytes")
                    if size and self._held_bytes > _BODIES_IN_MEMORY * self._max_body_bytes:
                        raise RequestError(429, "The server holds too many large requests.")
                    if not message.get("more_body"):
                        return bytes(body)
        except TimeoutError:
            raise RequestError(408, f"The body did not arrive in {_CLIENT_SECONDS} s.") from None
