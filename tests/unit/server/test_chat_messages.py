"""A request's messages reach a chat template in the form that the template knows."""

import pytest

from onnxd.server.routes.completion_bodies import ChatRequest

PARTS = [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief"}]


@pytest.mark.parametrize(
    ("serving", "role", "content"),
    [
        ({"chat_template": "You help a developer."}, "system", "Be\nbrief"),
        ({"template_reads_parts": True}, "system", PARTS),
        ({"chat_template": "{% if m.role == 'developer' %}"}, "developer", "Be\nbrief"),
    ],
)
def test_parts_and_the_developers_role_are_kept_where_the_template_reads_them(
    serving, role, content
):
    request = ChatRequest(model="any", messages=[{"role": "developer", "content": PARTS}])
    assert request.chat(serving) == [{"role": role, "content": content}]
