"""A version renders its drop's chat template, which is code, in each program that loads it."""

import pytest
from jinja2.exceptions import SecurityError, UndefinedError

from onnxd.runtime import chat

MESSAGES = [{"role": "user", "content": "hello"}]


def test_a_usual_template_renders():
    source = """{% set state = namespace(count=0) %}{% for message in messages %}
        {%- set state.count = state.count + 1 %}{{ dict(text=message.content) | tojson }}
        {%- endfor %} {{ state.count }}"""
    assert chat.chat_template(source).render(messages=MESSAGES) == '{"text": "hello"} 1'


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages.__class__.__name__ }}",
        "{{ dict.mro() }}",
        "{{ messages.clear() }}",
        "{{ namespace(__class__=1) }}",
        "{% set state = namespace() %}{% set state.__html__ = 1 %}",
    ],
)
def test_a_template_reaches_no_python_class_and_changes_no_input(source):
    with pytest.raises((SecurityError, UndefinedError)):
        chat.chat_template(source).render(messages=MESSAGES)


def test_a_jinja2_with_a_broken_sandbox_is_refused(monkeypatch):
    monkeypatch.setattr(chat, "version", lambda package: "3.1.5")
    with pytest.raises(ImportError, match=r"3\.1\.6 or later"):
        chat.chat_template("{{ 'not compiled before' }}")


def test_the_generation_tag_does_not_open_the_sandbox():
    source = "{% generation %}{{ messages.__class__.__mro__ }}{% endgeneration %}"
    with pytest.raises(SecurityError):
        chat.render_chat(source, [{"role": "user", "content": "hello"}], {})


def test_a_callers_own_objects_never_reach_a_template():
    with pytest.raises(ValueError, match="only JSON's types"):
        chat.render_chat("{{ tools[0]() }}", [{"role": "user", "content": ""}], {"tools": [print]})
