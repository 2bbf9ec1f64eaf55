"""Requests for the store's tests, and ways to look at what they leave behind."""

import json
import uuid

from tests.support.harness import MESSAGES
from tests.support.servers import wait_until

PATIENT = 30  # a store_timeout for tests that are not about it
SYSTEM = "You are a careful assistant. " * 300


def conversation(turns=1, system=SYSTEM, opening="Hello", **fields):
    messages = [{"role": "user", "content": opening}]
    for turn in range(1, turns):
        messages += [{"role": "assistant", "content": f"Answer {turn}"}, {"role": "user", "content": f"Ask {turn}"}]
    return {"model": "claude-sonnet-4-5", "max_tokens": 16, "system": system, "messages": messages, **fields}


def stored(server, kind="*"):
    keys = server.client.keys(f"headroom:v1:{kind}:*")
    return dict(zip(keys, server.client.mget(keys), strict=True)) if keys else {}


def post_and_land(server, gateway, body, headers=None, after=1, kind="conversation"):
    """Send a request, and wait until its record of this kind is in the store."""
    before = stored(server, kind)
    outcome = gateway.post(MESSAGES, body, headers, after=after)
    wait_until(lambda: stored(server, kind) != before)
    return outcome


def store_errors(gateway):
    return gateway.total("headroom.errors", {"headroom.error.stage": "store"})


def catches_drift(server, first, second):
    """Whether `second` sees a conversation drift from what only `first` was sent."""
    session, before = {"x-session-id": uuid.uuid4().hex}, stored(server, "conversation").keys()
    errors = store_errors(first)
    first.post(MESSAGES, conversation(), session)
    wait_until(lambda: store_errors(first) > errors or stored(server, "conversation").keys() - before)
    return second.post(MESSAGES, conversation(2, "Be brief. " + SYSTEM), session).result.drift is not None


def numbers(value):
    """Every number in a stored value."""
    found = []
    json.loads(value, parse_float=found.append, parse_int=found.append)
    return list(map(float, found))
