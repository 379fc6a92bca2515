"""OpenAI's embeddings."""

import base64
import functools
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response

from onnxd.server.errors import RequestError
from onnxd.server.exchange import Exchange, json_response
from onnxd.server.parameters import Parameters, as_texts

router = APIRouter()


class EmbeddingRequest(Parameters):
    harmless = frozenset({"user"})
    model: str
    input: str | list[Any]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    prompt_name: str | None = None
    prompt: str | None = None


def _embed(model: Any, options: dict[str, str], texts: list[str]) -> list[tuple[Any, int]]:
    """Each text's vector and its number of tokens, which a version of onnxd 0.2 cannot count."""
    can_count = hasattr(model, "count_tokens")
    counts = model.count_tokens(texts, **options) if can_count else [0] * len(texts)
    return list(zip(model.embed(texts, **options), counts, strict=True))


def _encoded(vector: Any, format: str) -> Any:
    if format == "base64":
        return base64.b64encode(np.asarray(vector, "<f4").tobytes()).decode()
    return vector.tolist()


@router.post("/v1/embeddings")
async def create_embeddings(body: EmbeddingRequest, request: Request) -> Response:
    exchange, texts = Exchange.of(request), as_texts(body.input, "input")
    exchange.check_items(len(texts))
    exchange.check_texts(*texts)
    exchange.check_prompt(body.prompt, len(texts))
    served = await exchange.use(body.model)
    served.method("embed")
    if served.serving["input"] != "text":
        raise RequestError(400, f"{served.name} embeds no texts. Use its :predict route.", "model")
    options = body.given("prompt_name", "prompt")
    call = functools.partial(_embed, served.model, options)
    answers = await served.answer(("embeddings", *options.items()), call, texts)
    if body.dimensions not in (None, width := answers[0][0].size):
        message = f"{served.name} gives {width} dimensions, and no other number."
        raise RequestError(400, message, "dimensions", "unsupported_parameter")
    vectors = [
        {"object": "embedding", "index": index, "embedding": _encoded(vector, body.encoding_format)}
        for index, (vector, _) in enumerate(answers)
    ]
    tokens = sum(count for _, count in answers)
    usage = {"prompt_tokens": tokens, "total_tokens": tokens}
    return json_response({"object": "list", "data": vectors, "model": body.model, "usage": usage})
