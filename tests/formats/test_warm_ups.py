"""A request for no output asks Claude for a cache write, however its format spells that."""

import pytest

from tests.support.bodies import CLAUDE, accept, request, user
from tests.support.conversations import SYSTEM
from tests.support.harness import CHAT, RESPONSES


@pytest.mark.parametrize(
    ("path", "limit", "marked"),
    [
        (CHAT, "max_tokens", "messages[0].content"),
        (CHAT, "max_completion_tokens", "messages[0].content"),
        (RESPONSES, "max_output_tokens", "input[0].content"),
    ],
)
def test_the_prefix_is_marked_and_the_placeholder_is_not(gateway, path, limit, marked):
    body = request(path, [{"role": "system", "content": SYSTEM}, user("Warm up")], model=CLAUDE, **{limit: 0})
    assert gateway(accept).post(path, body).attributes["headroom.markers.paths"] == (marked,)
