"""A cap on the request bytes that this process holds at once."""

from threading import Lock

MAX_HELD_BYTES = 256 * 2**20


class Budget:
    def __init__(self) -> None:
        self._held = 0
        self._lock = Lock()

    def take(self, size: int, largest_body: int) -> bool:
        with self._lock:
            fits = self._held + size <= max(MAX_HELD_BYTES, largest_body)
            self._held += size if fits else 0
            return fits

    def give_back(self, size: int) -> None:
        with self._lock:
            self._held -= size


PROCESS_BUDGET = Budget()
