"""Render a chat template. It is code from the drop, so it runs in jinja2's sandbox."""

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from typing import Any, NoReturn

# A template can escape the sandbox of an older jinja2.
_OLDEST_JINJA = (3, 1, 6)
# Written behind a message that is to be continued, to find where the template has put its end.
_END_OF_MESSAGE = "onnxd-end-of-message"
# Templates read a message's reasoning under any of these names.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


class _DictMaker:
    """What a template calls `dict`. The class itself would lead it to other classes."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)


def _namespace(*pairs: Any, **values: Any) -> Any:
    """jinja2's namespace without special names, with which an object could pose as another kind."""
    from jinja2.exceptions import SecurityError
    from jinja2.utils import Namespace

    class PlainNamespace(Namespace):
        def __setitem__(self, name: str, value: Any) -> None:
            if str(name).startswith("_"):
                raise SecurityError(f"A chat template may not set {name!r}.")
            super().__setitem__(name, value)

    namespace = PlainNamespace()
    for name, value in dict(*pairs, **values).items():
        namespace[name] = value
    return namespace


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """jinja2's own filter would escape HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _generation_tag() -> Any:
    """{% generation %} marks the assistant's words for training. Here it only prints its body."""
    from jinja2 import ext, nodes

    class GenerationTag(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            return nodes.Scope(body, lineno=line)

    return GenerationTag


@functools.lru_cache(maxsize=4)
def chat_template(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    installed = version("jinja2")
    if tuple(int(part) for part in installed.split(".") if part.isdecimal()) < _OLDEST_JINJA:
        raise ImportError(f"Chat templates need jinja2 3.1.6 or later, and this is {installed}.")
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _generation_tag()],
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(
        dict=_DictMaker(),
        namespace=_namespace,
        raise_exception=_raise_exception,
        strftime_now=lambda form: datetime.datetime.now().strftime(form),
    )
    return jinja.from_string(source)


def _plain_data(value: Any) -> Any:
    """A copy in JSON's types. A caller's own object could lead a template out of its sandbox."""
    try:
        return json.loads(json.dumps(value))
    except TypeError as error:
        raise ValueError(f"Messages and tools must hold only JSON's types: {error}.") from None


def _normalized(message: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(message, Mapping) or "role" not in message:
        raise ValueError('Each chat message is a dict with a "role".')
    given = {key: value for key, value in message.items() if value is not None}
    reasoning = next((given[key] for key in _REASONING_KEYS if key in given), None)
    if reasoning is not None:
        given.setdefault("thinking", reasoning)
        given["reasoning_content"] = reasoning
    return given


def continues_last_message(messages: Sequence[Mapping[str, Any]]) -> bool:
    return bool(messages[-1]["role"] == "assistant")


def render_chat(
    template: str, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
) -> str:
    """The text up to the assistant's new turn, or up to the end of the assistant's last words."""
    chat = _plain_data([_normalized(message) for message in messages])
    is_continued = continues_last_message(chat)
    if is_continued:
        _mark_end(chat[-1])
    defaults = {"tools": None, "documents": None, "add_generation_prompt": not is_continued}
    text: str = chat_template(template).render(defaults | _plain_data(variables), messages=chat)
    if not is_continued:
        return text
    before, mark, after = text.rpartition(_END_OF_MESSAGE)
    if not mark:
        raise ValueError("The chat template leaves out the last message, so it cannot go on.")
    # A template that has trimmed the space behind the mark would have trimmed the message too.
    return before if after.startswith(" ") else before.rstrip()


def _mark_end(message: dict[str, Any]) -> None:
    content = message.get("content")
    if isinstance(content, str):
        message["content"] += f"{_END_OF_MESSAGE} "
        return
    text_parts = [part for part in content or () if "text" in part]
    if not text_parts:
        raise ValueError("The assistant's last message has no text to go on from.")
    text_parts[-1]["text"] += f"{_END_OF_MESSAGE} "
