"""The list of models, health and metrics."""

import asyncio
from typing import Any

import prometheus_client
from fastapi import APIRouter, Request, Response

from onnxd.server.errors import RequestError
from onnxd.server.exchange import Exchange, json_response
from onnxd.server.versions import Version, latest_versions

router = APIRouter()


def _described(name: str, version: Version) -> dict[str, Any]:
    created = version.written_ns // 10**9
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "onnxd",
        "version": version.number,
    }


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    """`data` is OpenAI's form, and `models` is KServe's."""
    pool = Exchange.of(request).pool
    versions = await asyncio.to_thread(latest_versions, pool.outbox)
    described = [_described(version.model, pool.answering_for(version)) for version in versions]
    names = [version.model for version in versions]
    return json_response({"object": "list", "data": described, "models": names})


@router.get("/v1/models/{model:path}")
async def retrieve_model(model: str, request: Request) -> Response:
    """It loads the model, so that KServe's `ready` is true."""
    served = await Exchange.of(request).use(model)
    return json_response(_described(model, served.version) | {"name": model, "ready": True})


@router.get("/health")
async def health(request: Request) -> Response:
    if not await asyncio.to_thread(Exchange.of(request).pool.outbox.is_dir):
        raise RequestError(503, "The outbox is missing.")
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics() -> Response:
    text = prometheus_client.generate_latest()
    return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)
