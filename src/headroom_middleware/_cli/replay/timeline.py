"""Give every request a time, and put them in order as far as a bounded window allows."""

import heapq
import time
from collections.abc import Iterable, Iterator

from ..messages import counted
from .log import Entry

_WINDOW_REQUESTS = 10_000
_WINDOW_BYTES = 32 * 2**20
_LEARNING_SECONDS = 3600


class Timeline:
    def __init__(self, gap: float) -> None:
        self.untimed = 0
        self.late = 0  # further out of order than the window mends
        self._gap = gap
        self._read = self._done = 0
        self._first, self._now = float("inf"), float("-inf")

    @property
    def share_done(self) -> float:
        """Of the requests read so far."""
        return self._done / self._read

    @property
    def has_times(self) -> bool:
        return self.untimed < self._read

    def in_order(self, entries: Iterable[Entry]) -> Iterator[tuple[float, Entry]]:
        """Gateways log a request when it ends, so most logs are a little out of order."""
        window: list[tuple[float, int, Entry]] = []
        held = 0
        for moment, entry in self._timed(entries):
            heapq.heappush(window, (moment, self._read, entry))
            self._read, held = self._read + 1, held + len(entry.call.body)
            while len(window) > _WINDOW_REQUESTS or held > _WINDOW_BYTES:
                held -= len(window[0][2].call.body)
                yield self._earliest(window)
        while window:
            yield self._earliest(window)

    def notes(self) -> list[str]:
        notes = []
        if not self.has_times:
            notes.append(
                f"No line has a time, so requests are assumed to come {self._gap:g} s apart, in the order of the file. "
                "Real pauses may let more of the cache expire: try --gap."
            )
        elif self.untimed:
            notes.append(
                f"{counted(self.untimed, 'request')} had no time. Each is assumed to come with the line before."
            )
        if self.late:
            notes.append(
                f"{counted(self.late, 'request')} came too far out of order to be put in place, "
                "which skews the bills. Sort the file by time, oldest first."
            )
        if (covered := self._now - self._first) < _LEARNING_SECONDS:
            notes.append(
                f"The requests span only {covered:,.0f} s. Adaptive placement can take an hour to learn, "
                "so a longer log may show a lower bill."
            )
        return notes

    def _timed(self, entries: Iterable[Entry]) -> Iterator[tuple[float, Entry]]:
        moment, shift = time.time(), None
        for entry in entries:
            if entry.time is None:
                self.untimed += 1
                moment += self._gap if shift is None else 0
            else:
                if shift is None:  # any lines before this one have started the clock already
                    shift = moment - entry.time if self.untimed else 0
                moment = entry.time + shift
            yield moment, entry

    def _earliest(self, window: list[tuple[float, int, Entry]]) -> tuple[float, Entry]:
        moment, _, entry = heapq.heappop(window)
        self.late += moment < self._now
        self._first = min(self._first, moment)
        self._now, self._done = max(self._now, moment), self._done + 1
        return self._now, entry
