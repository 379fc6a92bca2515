"""Render a chat template. It is code from the drop, so it runs in jinja2's sandbox."""

import datetime
import functools
import json
from importlib.metadata import version
from typing import Any, NoReturn

# A template can escape the sandbox of an older jinja2.
_OLDEST_JINJA = (3, 1, 6)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


class _DictMaker:
    """What a template calls `dict`. The class itself would lead it to other classes."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)


def _namespace(*pairs: Any, **values: Any) -> Any:
    """jinja2's, but without special names: with those, an object could pose as another kind."""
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


@functools.lru_cache(maxsize=4)
def chat_template(source: str) -> Any:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    installed = version("jinja2")
    if tuple(int(part) for part in installed.split(".") if part.isdecimal()) < _OLDEST_JINJA:
        raise ImportError(f"Chat templates need jinja2 3.1.6 or later, and this is {installed}.")
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    jinja.globals.update(
        dict=_DictMaker(),
        namespace=_namespace,
        raise_exception=_raise_exception,
        strftime_now=lambda form: datetime.datetime.now().strftime(form),
    )
    return jinja.from_string(source)
