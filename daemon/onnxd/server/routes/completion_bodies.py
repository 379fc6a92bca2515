"""What a request for a completion or a chat may hold."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat

from onnxd.server.parameters import Items, Parameters

_MAX_BEAMS, _MAX_STOPS, _MAX_STOP_CHARACTERS = 16, 16, 200
# Those that `stream` takes under the same name.
_METHOD_ARGUMENTS = (
    *("temperature", "top_p", "stop", "num_beams", "length_penalty", "repetition_penalty"),
    *("no_repeat_ngram_size", "min_new_tokens", "chat_template_kwargs"),
)
_NEUTRAL = {
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "logit_bias": ({},),
    "logprobs": (False,),
}
_READS_DEVELOPER = re.compile("""['"]developer['"]""")
Stop = Annotated[str, Field(max_length=_MAX_STOP_CHARACTERS)]


class StreamOptions(Parameters):
    harmless = frozenset({"include_obfuscation"})
    include_usage: bool = False


class GenerationRequest(Parameters):
    model: str
    max_tokens: NonNegativeInt | None = None
    temperature: float = Field(0, ge=0, le=2)
    top_p: float = Field(1, ge=0, le=1)
    seed: int | None = None
    stop: Stop | Annotated[Items[Stop], Field(max_length=_MAX_STOPS)] | None = None
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # These are transformers' settings, and not OpenAI's.
    num_beams: int | None = Field(None, ge=1, le=_MAX_BEAMS)
    length_penalty: float | None = None
    repetition_penalty: PositiveFloat | None = None
    no_repeat_ngram_size: NonNegativeInt | None = None
    min_new_tokens: NonNegativeInt | None = None

    def arguments(self, choice: int) -> dict[str, Any]:
        """For `stream`. Each of a prompt's `n` choices gets the next seed."""
        seed = None if self.seed is None else (self.seed + choice) % 2**64
        return self.given(*_METHOD_ARGUMENTS) | {"seed": seed, "max_new_tokens": self.token_limit}

    @property
    def token_limit(self) -> int | None:
        return self.max_tokens


class CompletionRequest(GenerationRequest):
    harmless = frozenset({"user"})
    neutral = _NEUTRAL | {"best_of": (1,), "echo": (False,), "suffix": ("",)}
    prompt: str | list[Any]


class TextPart(Parameters):
    type: Literal["text"]
    text: str


class ChatMessage(Parameters):
    neutral = {"tool_calls": ([],), "annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Items[TextPart]
    name: str | None = None

    def for_template(self, serving: Mapping[str, Any]) -> dict[str, Any]:
        """As it was sent, unless the template is older than parts or than the developer's role."""
        content: Any = self.content
        if not isinstance(content, str):
            if serving.get("template_reads_parts"):
                content = [part.model_dump() for part in content]
            else:
                content = "\n".join(part.text for part in content)
        role = self.role
        if role == "developer" and not _READS_DEVELOPER.search(serving.get("chat_template", "")):
            role = "system"
        return {"role": role, "content": content, **self.given("name")}


class ChatRequest(GenerationRequest):
    harmless = frozenset(
        [
            *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
            *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
            "parallel_tool_calls",
        ]
    )
    neutral = _NEUTRAL | {
        "top_logprobs": (0,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
    }
    messages: Items[ChatMessage] = Field(min_length=1)
    max_completion_tokens: NonNegativeInt | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def chat(self, serving: Mapping[str, Any]) -> list[dict[str, Any]]:
        return [message.for_template(serving) for message in self.messages]

    @property
    def token_limit(self) -> int | None:
        limits = self.given("max_tokens", "max_completion_tokens").values()
        return min(limits, default=None)
