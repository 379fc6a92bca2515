"""KServe's first protocol: `predict`, `embed`, a CTC model's `transcribe`, or else `run`."""

import asyncio
import functools
import io
from collections.abc import Iterator
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import AliasChoices, Field, PositiveInt

from onnxd.server import media, tensors
from onnxd.server.errors import RequestError
from onnxd.server.exchange import Exchange, json_response, to_json
from onnxd.server.loading import takes
from onnxd.server.parameters import Parameters
from onnxd.server.served import Served

router = APIRouter()
# By a version's method, and what that takes.
_OTHER_ROUTES = {
    ("rank", "text"): "/v1/rerank",
    ("generate", "prompt"): "/v1/completions",
    ("generate", "ids"): "/v1/completions",
    ("transcribe", "audio"): "/v1/audio/transcriptions",
}


class MethodArguments(Parameters):
    top_k: PositiveInt | None = None
    threshold: float | None = None
    prompt_name: str | None = None
    prompt: str | None = None


class PredictRequest(Parameters):
    neutral = {"signature_name": ("serving_default",)}
    instances: list[Any] = Field(min_length=1, validation_alias=AliasChoices("instances", "inputs"))
    parameters: MethodArguments = MethodArguments()


def _texts(instances: list[Any]) -> Iterator[str]:
    for instance in instances:
        if isinstance(instance, dict):
            instance = [*instance.values()]
        parts = instance if isinstance(instance, list) else [instance]
        yield from (part for part in parts if isinstance(part, str))


async def _items(exchange: Exchange, kind: str, instances: list[Any]) -> list[Any]:
    if kind not in ("image", "sound"):
        if kind == "text":
            exchange.check_texts(*_texts(instances))
        elif len({isinstance(instance, dict) for instance in instances}) > 1:
            raise RequestError(400, "Give every row as an object, or every row as a list.")
        return instances
    files = [media.file_bytes(instance) for instance in instances]
    check = media.check_images if kind == "image" else media.check_sounds
    await asyncio.to_thread(check, files, exchange.limits)
    return files


def _call_method(served: Served, arguments: dict[str, Any], items: Any) -> Any:
    kind = served.serving["input"]
    if kind == "image":
        items = [io.BytesIO(file) for file in items]
    elif kind == "rows" and "table" not in served.serving:
        items = tensors.feeds(served.manifest.inputs, items)
    return getattr(served.model, served.serving["method"])(items, **arguments)


@router.post("/v1/models/{model:path}:predict")
async def predict(model: str, body: PredictRequest, request: Request) -> Response:
    exchange = Exchange.of(request)
    exchange.check_items(len(body.instances))
    exchange.check_prompt(body.parameters.prompt, len(body.instances))
    served = await exchange.use(model)
    method, kind = served.serving.get("method", "run"), served.serving.get("input", "rows")
    if route := _OTHER_ROUTES.get((method, kind)):
        raise RequestError(400, f"{served.name} answers at {route}.")
    if method == "rank":  # Of rows, whose scores are the graph's own output.
        method = "run"
    arguments = body.parameters.given(*MethodArguments.model_fields)
    for name in arguments:
        if not takes(getattr(served.model, method), name):
            raise RequestError(400, f"{served.name} has no parameter {name}.")
    items = await _items(exchange, kind, body.instances)
    if method == "run":
        call = functools.partial(tensors.run, served.model, served.manifest.inputs)
    else:
        call = functools.partial(_call_method, served, arguments)
    key = ("predict", type(items[0]), *arguments.items())
    predictions = {"predictions": await served.answer(key, call, items)}
    if method == "run" or kind == "image":  # Tensors and masks can take seconds to write.
        return Response(
            await asyncio.to_thread(to_json, predictions), media_type="application/json"
        )
    return json_response(predictions)
