"""A store shared through Redis or Valkey. A request waits for one read, briefly, and never for a write."""

import asyncio
import os
import time
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent import futures
from contextlib import suppress
from functools import partial
from queue import Empty, Full, Queue
from typing import Any

import msgspec
import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

from .._model.records import (
    EXPIRY,
    HABITS,
    RECORD_TYPES,
    STORED_NAMES,
    TALLY_SCALES,
    Record,
    Writes,
)
from .breaker import Breaker

_PREFIX = b"headroom:v1:"
_SOCKET_TIMEOUT = 1.0  # longer than a request waits, so that a slow handshake can finish for the next one
_MAX_READS = 16  # at once, in one process
_MAX_QUEUED_WRITES = 1000  # requests' worth
_WAIT_STEPS = 10
_TIMER_SLACK = 0.002  # how late a timer fires in a process that is not busy

# Tally.plus, done in the server so that two workers' additions both count. What cannot be added to is replaced.
_ADD_HABITS = """
local added, sum = pcall(function()
  local scales, habits = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
  for kind, old in pairs(cjson.decode(redis.call('GET', KEYS[1])).tallies) do
    local new = habits.tallies[kind] or {old[1], {}}
    local at, sums = math.max(old[1], new[1]), {}
    for i, scale in ipairs(scales) do
      sums[i] = old[2][i] * math.exp((old[1] - at) / scale) + (new[2][i] or 0) * math.exp((new[1] - at) / scale)
    end
    habits.tallies[kind] = {at, sums}
  end
  return cjson.encode(habits)
end)
redis.call('SET', KEYS[1], added and sum or ARGV[2], 'EX', ARGV[3])
"""

_encode = msgspec.json.Encoder().encode
_DECODERS = {kind: msgspec.json.Decoder(record).decode for kind, record in RECORD_TYPES.items()}
_SCALES = _encode(TALLY_SCALES)

Read = futures.Future[Any] | asyncio.Task[Any]


class StoreUnavailableError(Exception):
    """A request went on without asking the store, which has been failing."""


class RedisStore:
    def __init__(self, url: str, timeout: float, report: Callable[[BaseException], None]) -> None:
        self._url, self._timeout, self._report = url, timeout, report
        try:
            pool = redis.ConnectionPool.from_url(url, **_options(timeout, redis.retry.Retry))
            pool.connection_class(**pool.connection_kwargs)  # checks the URL's options; does not connect
        except (ValueError, TypeError, redis.RedisError):
            raise ValueError("store is not a valid Redis URL") from None  # theirs can quote the password
        self._client = redis.Redis(connection_pool=pool)
        self._start()

    def _start(self) -> None:
        """Nothing connects or runs before the first request. Called again after a fork, which loses threads."""
        self._breaker = Breaker(partial(self._client.mget, [_PREFIX + b"probe"]), self._timeout)
        # Reads run in threads too, since no socket timeout covers a slow DNS look-up.
        self._readers = futures.ThreadPoolExecutor(_MAX_READS, "headroom-store-read")
        self._writer = futures.ThreadPoolExecutor(1, "headroom-store-write")
        self._queue: Queue[Writes] = Queue(_MAX_QUEUED_WRITES)
        self._write: futures.Future[None] | None = None
        self._loops: dict[asyncio.AbstractEventLoop, _LoopReader] = {}
        self._pid = os.getpid()
        weakref.finalize(self, _close, self._client, self._breaker, self._loops).atexit = False

    def fetch(self, keys: list[bytes]) -> dict[bytes, Record]:
        if not self._may_read():
            return {}
        read = self._readers.submit(self._client.mget, list(map(_stored_key, keys)))
        for step in _steps(self._timeout):
            if futures.wait([read], step).done:
                break
        try:
            return self._outcome(keys, read, 0)
        finally:
            read.cancel()  # if it is still waiting for a thread

    async def fetch_async(self, keys: list[bytes]) -> dict[bytes, Record]:
        if not self._may_read():
            return {}
        read, offset = (await self._loop_reader()).ask(list(map(_stored_key, keys)))
        for step in _steps(self._timeout):
            await asyncio.wait([read], timeout=step)
            if read.done():
                break
        return self._outcome(keys, read, offset)

    def push(self, writes: Writes) -> None:
        if self._breaker.open:
            return
        try:
            self._queue.put_nowait(writes)
        except Full as error:
            self._report(error)
        write = self._write
        if write is None or write.running() or write.done():  # one that has yet to start takes these along
            self._write = self._writer.submit(self._write_queued)

    def _may_read(self) -> bool:
        if self._pid != os.getpid():
            self._start()
        if unavailable := self._breaker.open:
            self._report(StoreUnavailableError())
        return not unavailable

    async def _loop_reader(self) -> "_LoopReader":
        loop = asyncio.get_running_loop()
        if loop not in self._loops:
            for ended in [each for each in list(self._loops) if each.is_closed()]:
                self._loops.pop(ended, None)
            self._loops[loop] = _LoopReader(self._url, self._timeout)
            await anext(self._loops[loop].lifetime)
        return self._loops[loop]

    def _outcome(self, keys: list[bytes], read: Read, offset: int) -> dict[bytes, Record]:
        if error := (read.exception() if read.done() and not read.cancelled() else TimeoutError()):
            self._report(error)
            self._breaker.failed()
            return {}
        self._breaker.succeeded()
        records = {}
        for key, value in zip(keys, read.result()[offset : offset + len(keys)], strict=True):
            if value is not None:
                with suppress(ValueError, msgspec.MsgspecError, RecursionError):
                    records[key] = _DECODERS[key[:1]](value)
        return records

    def _write_queued(self) -> None:
        batch = []
        with suppress(Empty):
            for _ in range(_MAX_QUEUED_WRITES):
                batch.append(self._queue.get_nowait())
        try:
            pipeline = self._client.pipeline(transaction=False)
            for writes in batch:
                for key, record in writes.records.items():
                    pipeline.set(_stored_key(key), _encode(record), ex=EXPIRY[key[:1]])
                for key, habits in writes.increments.items():
                    pipeline.eval(_ADD_HABITS, 1, _stored_key(key), _SCALES, _encode(habits), EXPIRY[HABITS])
            pipeline.execute()
        except Exception as error:
            self._report(error)


class _LoopReader:
    """The connections of one event loop. Requests that ask in the same turn of it share one read."""

    def __init__(self, url: str, timeout: float) -> None:
        options = _options(timeout, redis.asyncio.retry.Retry)
        pool = redis.asyncio.BlockingConnectionPool.from_url(
            url, max_connections=_MAX_READS, timeout=options["socket_timeout"], **options
        )
        self._client = redis.asyncio.Redis(connection_pool=pool)
        self._keys: list[bytes] = []
        self._next: asyncio.Task[Any] | None = None
        self._running: set[asyncio.Task[Any]] = set()  # a loop holds its tasks weakly
        self.lifetime = _disconnect_at_end(pool)

    def ask(self, keys: list[bytes]) -> tuple[asyncio.Task[Any], int]:
        """Return the read, and where these keys' values will start in its result."""
        if self._next is None or self._next.done():
            self._keys, self._next = [], asyncio.create_task(self._read())
            self._running.add(self._next)
            self._next.add_done_callback(self._settle)
        self._keys += keys
        return self._next, len(self._keys) - len(keys)

    async def _read(self) -> Any:
        await asyncio.sleep(0)  # an eager task factory would start us before there are keys
        keys, self._keys, self._next = self._keys, [], None
        return await self._client.mget(keys)

    def _settle(self, read: asyncio.Task[Any]) -> None:
        self._running.discard(read)
        if not read.cancelled():
            read.exception()  # or asyncio logs the failure of a read that nobody waits for any more


async def _disconnect_at_end(pool: redis.asyncio.ConnectionPool) -> AsyncGenerator[None, None]:
    """A loop closes a started generator when either goes away. Lifespan events may never reach a middleware."""
    try:
        yield
    finally:
        with suppress(redis.RedisError, OSError):
            await pool.disconnect()


def _close(client: redis.Redis, breaker: Breaker, loops: dict[Any, _LoopReader]) -> None:
    breaker.stop()
    loops.clear()
    client.connection_pool.disconnect()


def _options(timeout: float, retry: type[Any]) -> dict[str, Any]:
    wait = max(_SOCKET_TIMEOUT, timeout)
    return {
        "protocol": 2,  # needs no HELLO, which saves a new connection a round trip
        "socket_timeout": wait,
        "socket_connect_timeout": wait,
        "retry": retry(NoBackoff(), 1, (redis.ConnectionError,)),  # once: a restart leaves us closed connections
    }


def _steps(timeout: float) -> Iterator[float]:
    """Short waits that add up to the timeout. Time in which this process was too busy to read is not the store's."""
    left = timeout
    while left > 0:
        step, started = min(left, timeout / _WAIT_STEPS), time.monotonic()
        yield step
        left -= min(time.monotonic() - started, step + _TIMER_SLACK)


def _stored_key(key: bytes) -> bytes:
    return b"%b%b:%b" % (_PREFIX, STORED_NAMES[key[:1]], key[1:].hex().encode())
