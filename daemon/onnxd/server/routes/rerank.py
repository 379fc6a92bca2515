"""Cohere's reranking."""

import functools
import uuid
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import Field, PositiveInt

from onnxd.server.errors import RequestError
from onnxd.server.exchange import Exchange, json_response
from onnxd.server.parameters import Items, Parameters

router = APIRouter()


class RerankRequest(Parameters):
    harmless = frozenset({"priority"})
    neutral = {"rank_fields": (["text"],), "max_chunks_per_doc": (1,)}
    model: str
    query: str
    documents: Items[str | dict[str, Any]] = Field(min_length=1)
    top_n: PositiveInt | None = None
    return_documents: bool = False


def _place_and_score(rank: Any, pairs: list[tuple[str, str]]) -> list[tuple[int, float]]:
    """For each pair, its place in the method's order, and its score. Large scores may be equal."""
    queries, passages = map(list, zip(*pairs, strict=True))
    ranked = rank(queries[0] if len({*queries}) == 1 else queries, passages)
    by_index = {hit["index"]: (place, hit["score"]) for place, hit in enumerate(ranked)}
    return [by_index[index] for index in range(len(pairs))]


@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankRequest, request: Request) -> Response:
    exchange = Exchange.of(request)
    exchange.check_items(len(body.documents))
    documents = [{"text": entry} if isinstance(entry, str) else entry for entry in body.documents]
    if not all(isinstance(document.get("text"), str) for document in documents):
        raise RequestError(400, 'A document is a string, or an object with a "text".')
    exchange.check_texts(body.query, *(document["text"] for document in documents))
    exchange.check_prompt(body.query, len(documents))
    served = await exchange.use(body.model)
    call = functools.partial(_place_and_score, served.method("rank"))
    if served.serving["input"] != "text":
        raise RequestError(400, f"{served.name} ranks no texts. Use its :predict route.")
    pairs = [(body.query, document["text"]) for document in documents]
    answers = await served.answer("rerank", call, pairs)
    results = []
    for index in sorted(range(len(pairs)), key=answers.__getitem__)[: body.top_n]:
        results.append({"index": index, "relevance_score": answers[index][1]})
        if body.return_documents:
            results[-1]["document"] = documents[index]
    return json_response({"id": str(uuid.uuid4()), "results": results})
