"""Server-sent events, as OpenAI's streams have them."""

from collections.abc import AsyncIterator
from typing import Any

from starlette.responses import StreamingResponse

from onnxd.server.exchange import as_refusal, to_json

MEDIA_TYPE = "text/event-stream"


def event(value: Any) -> bytes:
    return b"data: " + to_json(value) + b"\n\n"


async def _events(values: AsyncIterator[Any]) -> AsyncIterator[bytes]:
    try:
        async for value in values:
            yield event(value)
    except Exception as error:  # The status has been sent, so the error is the last event.
        yield b"data: " + bytes(as_refusal(error).response("").body) + b"\n\n"
    else:
        yield b"data: [DONE]\n\n"


def event_stream(values: AsyncIterator[Any]) -> StreamingResponse:
    # nginx would hold the events back.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_events(values), headers=headers, media_type=MEDIA_TYPE)
