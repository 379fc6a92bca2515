"""A request's messages reach a chat template in the form that the template knows."""

import pytest

from onnxd.runtime.chat import render_chat
from onnxd.server.routes.completion_bodies import ChatRequest

PARTS = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]


@pytest.mark.parametrize(
    ("body", "text"),
    [
        ("{{ m.role }}: {{ m.content }}", "system: Be\nbrief"),
        ("{% for part in m.content %}<{{ part['text'] }}>{% endfor %}", "<Be><brief>"),
        ("{% if m.role == 'developer' %}! {% endif %}{{ m.content }}", "! Be\nbrief"),
    ],
)
def test_parts_and_the_developers_role_are_kept_where_the_template_reads_them(body, text):
    template = f"{{% for m in messages %}}{body}{{% endfor %}}"
    request = ChatRequest(model="any", messages=[{"role": "developer", "content": PARTS}])
    assert render_chat(template, request.chat(template), {}) == text
