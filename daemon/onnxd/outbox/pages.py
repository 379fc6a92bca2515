"""Fill the templates. Whatever comes from a drop is escaped, and the pages may load nothing."""

import inspect
from typing import Any

import jinja2
from markupsafe import Markup

from onnxd.outbox import phrases


def _as_text(value: object) -> object:
    if isinstance(value, Markup):
        return value
    return "" if value is None else phrases.printable(value, keep="\n")


_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("onnxd.outbox"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_as_text,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_TEMPLATES.filters |= dict(inspect.getmembers(phrases, inspect.isfunction))


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(values)
