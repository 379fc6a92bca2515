"""The base of every request's body: a parameter is followed, or is harmless, or is refused."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

from onnxd.server.errors import RequestError

Item = TypeVar("Item")
# Only the first wrong item is reported, since a body may hold millions.
Items = Annotated[list[Item], Field(fail_fast=True)]


def as_texts(value: str | list[Any], name: str) -> list[str]:
    """OpenAI also takes token ids here, but clients make those with OpenAI's tokenizer."""
    texts = [value] if isinstance(value, str) else value
    if not texts or not all(isinstance(text, str) for text in texts):
        raise RequestError(400, f"{name} must be a text or a list of texts, not token ids.", name)
    return texts


class Parameters(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, strict=True)
    # The protocol's parameters that cannot change an answer.
    harmless: ClassVar[frozenset[str]] = frozenset()
    # Those that onnxd does not follow, each with the values that ask for nothing.
    neutral: ClassVar[Mapping[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _without_idle_parameters(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        return {
            name: value
            for name, value in given.items()
            if value is not None and name not in cls.harmless and not cls._is_neutral(name, value)
        }

    @classmethod
    def _is_neutral(cls, name: str, value: Any) -> bool:
        # By type too, since `logprobs = 0` asks for something, and 0 == False.
        return any(
            value == neutral and isinstance(value, bool) == isinstance(neutral, bool)
            for neutral in cls.neutral.get(name, ())
        )

    def given(self, *names: str) -> dict[str, Any]:
        """Those of the named parameters that the request has set."""
        return {name: getattr(self, name) for name in names if name in self.model_fields_set}
