"""When to stop waiting for a store, and when to use it again."""

import time
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Lock, Thread

_FAILURES_TO_OPEN = 3
_PROBE_INTERVAL = 0.2


class Breaker:
    """Opens after a few failures in a row. A thread then probes, so that no request has to wait to find out."""

    def __init__(self, probe: Callable[[], object], timeout: float) -> None:
        self._probe, self._timeout = probe, timeout
        self._failures = 0
        self._probing = Lock()
        self._stopped = Event()

    @property
    def open(self) -> bool:
        return self._probing.locked()

    def succeeded(self) -> None:
        self._failures = 0

    def failed(self) -> None:
        self._failures += 1
        if self._failures >= _FAILURES_TO_OPEN and self._probing.acquire(blocking=False):
            try:
                Thread(target=self._probe_until_in_time, name="headroom-store-probe", daemon=True).start()
            except RuntimeError:  # no thread to be had, so nothing would close it again
                self._probing.release()
                raise

    def stop(self) -> None:
        self._stopped.set()

    def _probe_until_in_time(self) -> None:
        while not self._stopped.wait(_PROBE_INTERVAL):
            started = time.monotonic()
            with suppress(Exception):
                self._probe()
                if time.monotonic() - started <= self._timeout:
                    break
        self._failures = 0
        self._probing.release()
