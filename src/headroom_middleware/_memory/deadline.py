"""How long a request waits for a read of the store: in a thread, under asyncio or under trio."""

import asyncio
import time
from collections.abc import Iterator
from concurrent import futures
from contextlib import suppress
from importlib import import_module
from typing import Any

_STEPS = 10
_TIMER_SLACK = 0.002  # how late a timer fires in a process that is not busy


class Deadline:
    """Time in which this process was too busy to read is not the store's, and does not count."""

    def __init__(self, seconds: float) -> None:
        self._left, self._step = seconds, seconds / _STEPS

    def wait(self, read: futures.Future[Any]) -> None:
        for step in self._steps():
            if futures.wait([read], step).done:
                break

    async def wait_for_task(self, read: asyncio.Future[Any]) -> None:
        for step in self._steps():
            await asyncio.wait([read], timeout=step)
            if read.done():
                break

    async def wait_for_thread(self, read: futures.Future[Any]) -> None:
        if not under_asyncio():
            return await self._wait_under_trio(read)
        loop = asyncio.get_running_loop()
        done = loop.create_future()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the loop has ended
                loop.call_soon_threadsafe(done.set_result, None)

        read.add_done_callback(wake)
        return await self.wait_for_task(done)

    async def _wait_under_trio(self, read: futures.Future[Any]) -> None:
        trio = import_module("trio")  # no dependency of ours: the server that runs on it has brought it
        token, done = trio.lowlevel.current_trio_token(), trio.Event()

        def wake(_: object) -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(done.set)

        read.add_done_callback(wake)
        for step in self._steps():
            with trio.move_on_after(step):
                await done.wait()
            if read.done():
                break

    def _steps(self) -> Iterator[float]:
        """Short waits that add up to the time that is left."""
        while self._left > 0:
            step, started = min(self._left, self._step), time.monotonic()
            yield step
            self._left -= min(time.monotonic() - started, step + _TIMER_SLACK)


def under_asyncio() -> bool:
    try:
        return asyncio.current_task() is not None
    except RuntimeError:
        return False
