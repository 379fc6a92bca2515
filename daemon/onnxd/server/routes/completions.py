"""OpenAI's completions and chat."""

import asyncio
import functools
import time
import uuid
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response

from onnxd.server.errors import RequestError, from_model
from onnxd.server.events import event_stream
from onnxd.server.exchange import Exchange, json_response
from onnxd.server.parameters import as_texts
from onnxd.server.routes.completion_bodies import ChatRequest, CompletionRequest, GenerationRequest
from onnxd.server.served import Served

router = APIRouter()
# For a model with no limit of its own, such as T5. Attention grows with the square of this.
_MAX_TOKENS_WITHOUT_CONTEXT = 4096


@dataclass(frozen=True)
class _Form:
    """How a route writes its answer."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    whole: Callable[[str], dict[str, Any]]
    # From a piece of text, and whether it is its choice's first.
    piece: Callable[[str, bool], dict[str, Any]]


def _delta(text: str, is_first: bool) -> dict[str, Any]:
    if is_first:
        return {"delta": {"role": "assistant", "content": text}}
    return {"delta": {"content": text} if text else {}}


_COMPLETION = _Form(
    "cmpl",
    "text_completion",
    "text_completion",
    lambda text: {"text": text},
    lambda text, _: {"text": text},
)
_CHAT = _Form(
    "chatcmpl",
    "chat.completion",
    "chat.completion.chunk",
    lambda text: {"message": {"role": "assistant", "content": text, "refusal": None}},
    _delta,
)


def _start(served: Served, body: GenerationRequest, prompts: list[Any], watcher: Any) -> list[Any]:
    """Each choice's answer, unread. So a bad prompt is refused before anything is sent."""
    try:
        answers = [
            served.model.stream(prompt, **body.arguments(choice), before_token=watcher)
            for prompt in prompts
            for choice in range(body.n)
        ]
    except BaseException as error:
        raise from_model(error) from None
    longest = max(body.token_limit or 0, *(len(answer.prompt_ids) for answer in answers))
    if not served.serving["context"] and longest > _MAX_TOKENS_WITHOUT_CONTEXT:
        message = f"A prompt or an answer may have {_MAX_TOKENS_WITHOUT_CONTEXT:,} tokens."
        raise RequestError(413, message, code="request_too_large")
    return answers


async def _pieces(served: Served, answer: Any) -> AsyncIterator[str]:
    """The thread does not wait for the reader, so a slow client holds no turn."""
    loop, pieces = asyncio.get_running_loop(), asyncio.Queue[str | None]()

    def read() -> None:
        for piece in answer:
            loop.call_soon_threadsafe(pieces.put_nowait, piece)

    reading = asyncio.create_task(served.generate(read))
    reading.add_done_callback(lambda _: pieces.put_nowait(None))
    try:
        while (piece := await pieces.get()) is not None:
            yield piece
        await reading
    finally:
        reading.cancel()


def _choice(index: int, content: dict[str, Any], ended: Any = None) -> dict[str, Any]:
    """`ended` is the answer, once it has been read to its end."""
    reason = ended and ("length" if ended.is_cut else "stop")
    return {"index": index, **content, "logprobs": None, "finish_reason": reason}


def _usage(answers: list[Any], choices_per_prompt: int) -> dict[str, int]:
    prompt = sum(len(answer.prompt_ids) for answer in answers[::choices_per_prompt])
    new = sum(len(answer.new_ids) for answer in answers)
    return {"prompt_tokens": prompt, "completion_tokens": new, "total_tokens": prompt + new}


async def _chunks(
    served: Served, body: GenerationRequest, form: _Form, head: dict[str, Any], answers: list[Any]
) -> AsyncIterator[dict[str, Any]]:
    head = head | {"object": form.chunk_object}
    if body.stream_options.include_usage:
        head["usage"] = None
    for index, answer in enumerate(answers):
        is_first = True
        async for text in _pieces(served, answer):
            yield head | {"choices": [_choice(index, form.piece(text, is_first))]}
            is_first = False
        yield head | {"choices": [_choice(index, form.piece("", is_first), answer)]}
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(answers, body.n)}


async def _text_generator(exchange: Exchange, name: str) -> Served:
    served = await exchange.use(name)
    served.method("generate")
    served.require_stoppable(served.model.stream)
    if served.serving["input"] != "prompt":
        message = f"{served.name} takes no text. Its manifest's notes say why."
        raise RequestError(400, message, "model")
    return served


async def _respond(
    exchange: Exchange, served: Served, body: GenerationRequest, prompts: list[Any], form: _Form
) -> Response:
    answers = await asyncio.to_thread(_start, served, body, prompts, exchange.token_watcher())
    identifier = f"{form.id_prefix}-{uuid.uuid4().hex}"
    head = {"id": identifier, "created": int(time.time()), "model": body.model}
    if body.stream:
        return event_stream(_chunks(served, body, form, head, answers))
    choices = []
    for index, answer in enumerate(answers):
        text = await served.generate(functools.partial("".join, answer))
        choices.append(_choice(index, form.whole(text), answer))
    usage = _usage(answers, body.n)
    return json_response(head | {"object": form.whole_object, "choices": choices, "usage": usage})


@router.post("/v1/completions")
async def create_completion(body: CompletionRequest, request: Request) -> Response:
    exchange, prompts = Exchange.of(request), as_texts(body.prompt, "prompt")
    exchange.check_items(len(prompts) * body.n)
    exchange.check_texts(*prompts)
    exchange.check_prompt("".join(prompts), body.n)
    served = await _text_generator(exchange, body.model)
    return await _respond(exchange, served, body, prompts, _COMPLETION)


@router.post("/v1/chat/completions")
async def create_chat_completion(body: ChatRequest, request: Request) -> Response:
    exchange = Exchange.of(request)
    exchange.check_items(len(body.messages))
    whole_chat = str([body.chat({}), body.chat_template_kwargs])
    exchange.check_texts(whole_chat)
    exchange.check_prompt(whole_chat, body.n)
    served = await _text_generator(exchange, body.model)
    messages = body.chat(served.serving)
    return await _respond(exchange, served, body, [messages], _CHAT)
