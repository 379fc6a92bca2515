"""OpenAI's transcriptions."""

import asyncio
import functools
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response, UploadFile
from fastapi.responses import PlainTextResponse
from pydantic import ConfigDict

from onnxd.server import media
from onnxd.server.errors import RequestError
from onnxd.server.events import MEDIA_TYPE, event
from onnxd.server.exchange import Exchange, json_response
from onnxd.server.parameters import Parameters

router = APIRouter()


class TranscriptionRequest(Parameters):
    # Every value of a form is a string.
    model_config = ConfigDict(strict=False)
    neutral = {"temperature": ("0", "0.0"), "prompt": ("",), "chunking_strategy": ("auto",)}
    file: UploadFile
    model: str
    language: str | None = None
    response_format: Literal["json", "text"] = "json"
    stream: bool = False


@router.post("/v1/audio/transcriptions")
async def create_transcription(
    body: Annotated[TranscriptionRequest, Form(media_type="multipart/form-data")], request: Request
) -> Response:
    exchange, file = Exchange.of(request), await body.file.read()
    await asyncio.to_thread(media.check_sounds, [file], exchange.limits)
    served = await exchange.use(body.model)
    transcribe = served.method("transcribe")
    if served.serving["input"] == "audio":
        served.require_stoppable(transcribe)
        arguments = {"language": body.language or None, "before_token": exchange.token_watcher()}
        text = await served.generate(functools.partial(transcribe, file, **arguments))
    elif body.language:
        message = f"{served.name} cannot be told a language."
        raise RequestError(400, message, "language", "unsupported_parameter")
    else:
        (text,) = await served.answer("transcribe", transcribe, [file])
    if body.stream:
        delta = event({"type": "transcript.text.delta", "delta": text})
        done = event({"type": "transcript.text.done", "text": text})
        return Response(delta + done, media_type=MEDIA_TYPE)
    return (
        PlainTextResponse(text) if body.response_format == "text" else json_response({"text": text})
    )
