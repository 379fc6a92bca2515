"""Write a text or a pair into a chat template, as sentence-transformers does."""

from collections.abc import Callable, Sequence

from .chat import render_chat
from .settings import TextTemplate

_PAIR_ROLES = ("query", "document")
# These differ in their last tokens, so what follows both belongs to the template.
_FILLERS = ("0", "1 2 3 4")


def written(template: TextTemplate, texts: Sequence[str], prompt: str) -> str:
    turns = [("system", prompt)] if prompt else []
    turns += zip(_PAIR_ROLES if len(texts) == 2 else ("user",), texts, strict=True)
    messages = [
        {"role": role, "content": [{"type": "text", "text": text}] if template.has_parts else text}
        for role, text in turns
    ]
    variables = {"add_generation_prompt": False, **template.variables}
    return render_chat(template.source, messages, variables)


def with_end(
    ids: list[int],
    template: TextTemplate,
    text_count: int,
    prompt: str,
    encode: Callable[[str], list[int]],
) -> list[int]:
    """The tokens of an item that was cut, with the last ones replaced by the template's own end."""
    if not template.keeps_end:
        return ids
    first, second = (encode(written(template, [text] * text_count, prompt)) for text in _FILLERS)
    from_the_end = enumerate(zip(reversed(first), reversed(second), strict=False))
    shared = min(next((count for count, (a, b) in from_the_end if a != b), 0), len(ids))
    return ids[:-shared] + first[-shared:] if shared else ids
