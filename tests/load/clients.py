"""Clients that check every byte, each in a thread of its own."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from tests.load import traffic

COMPLETE, LEFT = "complete and identical", "left midway"
_TIMEOUT = 90


def drive(url, numbers, lanes, deadline, headers=lambda number: {}, midway=()):
    """Send the numbered requests and count how they ended. `midway` steps run, evenly spaced, while they flow."""
    address, endings = urlsplit(url).netloc, Counter()

    def send(number):
        return _send(address, number, headers(number)) if time.monotonic() < deadline else "not sent in time"

    steps = {len(numbers) * at // (len(midway) + 1): step for at, step in enumerate(midway, 1)}
    pool = ThreadPoolExecutor(lanes)
    try:
        for done, ending in enumerate(pool.map(send, numbers)):
            endings[ending] += 1
            if done in steps:
                steps[done]()
    finally:
        pool.shutdown(cancel_futures=True)
    return endings


def _send(address, number, extra):
    path, session, body = traffic.request(number)
    pieces = traffic.answer(number)
    headers = {"content-type": "application/json", "x-api-key": "sk-test", "x-session-id": session, **extra}
    try:
        with closing(HTTPConnection(address, timeout=_TIMEOUT)) as connection:
            connection.request("POST", path, body, headers | {"x-number": str(number)})
            with connection.getresponse() as response:
                if response.status != 200:
                    return f"status {response.status} {response.read(120)}"
                if traffic.leaves(number):
                    return LEFT if response.read(len(pieces[0])) == pieces[0] else "bytes differ"
                return COMPLETE if response.read() == b"".join(pieces) else "bytes differ"
    except (OSError, HTTPException) as error:
        return type(error).__name__
