"""When to stop waiting for a store, and when to try it again."""

import time

_FAILURES_TO_OPEN = 3
_PROBE_INTERVAL = 0.1


class Breaker:
    """Open after a few failures in a row; closed again by one read that comes back in time."""

    def __init__(self) -> None:
        self._failures = 0
        self._probed = 0.0

    @property
    def closed(self) -> bool:
        return self._failures < _FAILURES_TO_OPEN

    def failed(self) -> None:
        self._failures += 1

    def succeeded(self) -> None:
        self._failures = 0

    def probe_is_due(self) -> bool:
        now = time.monotonic()
        due = now - self._probed >= _PROBE_INTERVAL
        if due:
            self._probed = now
        return due
