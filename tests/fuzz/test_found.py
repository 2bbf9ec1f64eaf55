"""What fuzzing has found, cut down, and a check that the fuzzer's targets still work."""

import pytest

from tests.fuzz.oracle import assert_same_meaning
from tests.fuzz.targets import TARGETS
from tests.support.harness import MESSAGES, Answer

BODY = b'{"model":"claude-sonnet-4-5","tools":[%b],"messages":[{"role":"user",%b}]}'
TOOL, CONTENT = b'{"name":"a","input_schema":{"minimum":0}}', b'"content":"Hi"'


@pytest.mark.parametrize(
    ("tool", "content"),
    [
        pytest.param(b"{}", CONTENT, id="empty tool"),
        pytest.param(TOOL, b'"content":"One","content":"Two"', id="repeated key in a marked message"),
    ],
)
def test_a_request_keeps_its_meaning_and_counts_no_error(gateway, tool, content):
    served = gateway(lambda call: Answer(), placement="fixed")
    outcome = served.post(MESSAGES, BODY % (tool, content))
    assert_same_meaning(outcome.sent, outcome.forwarded)
    assert served.total("headroom.errors") == 0


@pytest.mark.parametrize("make_target", TARGETS.values(), ids=TARGETS)
def test_the_seeds_pass(make_target):
    target = make_target()
    seeds = list(target.seeds())
    assert len(seeds) >= 10
    for seed in seeds:
        target(seed)
