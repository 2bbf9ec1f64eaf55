"""The judge of meaning must itself be able to fail."""

import pytest

from tests.support.bodies import MARKER, assistant, compact, editable, tool, tool_use, user
from tests.support.harness import MESSAGES
from tests.support.meaning import assert_same_meaning

SCHEMA = {"properties": {"y": {}, "x": {}}, "required": ["y", "x"], "maximum": 1}
SENT = compact(
    editable(
        tools=[tool(MESSAGES, "a", SCHEMA, strict=True)],
        messages=[user("Hi"), assistant([tool_use("c")])],
        seed=2**64 + 1,
        prompt_cache_key="mine",
    )
)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b'"Hi"', b'"Hi "'),
        (b'"Hi"', b'[{"type":"text","text":"Hi"}]'),
        (b'"Hi"', b'[{"type":"text","text":"Ho","cache_control":{}}]'),
        (b'"y":{},"x":{}', b'"x":{},"y":{}'),
        (b'["y","x"]', b'["x","y"]'),
        (b'"maximum":1', b'"maximum":true'),
        (b"18446744073709551617", b"1.8446744073709552e19"),
        (b'"path":"a.txt","limit":5', b'"limit":5,"path":"a.txt"'),
        (b'"limit":5', b'"limit":5,"cache_control":' + compact(MARKER)),
        (b'"mine"', b'"ours"'),
        (b'"max_tokens":64', b'"max_tokens":64,"max_tokens":64'),
        (b'"max_tokens":64,', b""),
    ],
)
def test_a_change_of_meaning_is_caught(old, new):
    with pytest.raises(AssertionError):
        assert_same_meaning(SENT, SENT.replace(old, new))
