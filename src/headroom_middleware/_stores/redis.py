"""A store shared through Redis or Valkey. A request waits for one read, briefly, and never for a write."""

import asyncio
import os
import time
from collections.abc import Callable
from concurrent import futures
from queue import Empty, Full, Queue
from threading import Lock, Thread
from typing import Any

import msgspec
import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff

from .breaker import Breaker
from .records import CONVERSATION, HABITS, LINK, RECORD_TYPES, REFUSALS, TALLY_SCALES, Record, Writes

_PREFIX = b"headroom:v1:"
_NAMES = {LINK: b"link", CONVERSATION: b"conversation", HABITS: b"habits", REFUSALS: b"refusals"}
_EXPIRY = {LINK: 6 * 3600, CONVERSATION: 6 * 3600, HABITS: 24 * 3600, REFUSALS: 3600}
_SOCKET_TIMEOUT = 1.0  # longer than a request waits, so that a slow TLS handshake can finish for the next one
_MAX_READS = 32  # at once, in one process
_MAX_QUEUED_WRITES = 2000
_WRITER_IDLE = 1.0

# Tally.plus, done in the server so that two workers' additions both count.
_ADD_HABITS = """
local scales, habits = cjson.decode(ARGV[1]), cjson.decode(ARGV[2])
pcall(function()
  for kind, old in pairs(cjson.decode(redis.call('GET', KEYS[1])).tallies) do
    local new = habits.tallies[kind] or {old[1], {}}
    local at, sums = math.max(old[1], new[1]), {}
    for i, scale in ipairs(scales) do
      sums[i] = old[2][i] * math.exp((old[1] - at) / scale) + (new[2][i] or 0) * math.exp((new[1] - at) / scale)
    end
    habits.tallies[kind] = {at, sums}
  end
end)
redis.call('SET', KEYS[1], cjson.encode(habits), 'EX', ARGV[3])
"""

_encode = msgspec.json.Encoder().encode
_DECODERS = {kind: msgspec.json.Decoder(record).decode for kind, record in RECORD_TYPES.items()}
_SCALES = _encode(TALLY_SCALES)


class RedisStore:
    def __init__(self, url: str, timeout: float, report: Callable[[BaseException], None]) -> None:
        self._url, self._timeout, self._report = url, timeout, report
        wait = max(_SOCKET_TIMEOUT, timeout)
        self._options: dict[str, Any] = {"socket_timeout": wait, "socket_connect_timeout": wait}
        try:
            # One retry, at once: a restarted server has left us holding closed connections.
            retry = redis.retry.Retry(NoBackoff(), 1, (redis.ConnectionError,))
            self._client = redis.Redis.from_url(url, retry=retry, **self._options)
            self._client.connection_pool.make_connection()  # checks the URL's options; does not connect
        except (ValueError, TypeError):
            raise ValueError("store is not a valid Redis URL") from None
        self._breaker = Breaker()
        self._reset()

    def _reset(self) -> None:
        """Threads do not survive a fork, as under `gunicorn --preload`."""
        self._pid = os.getpid()
        self._readers = futures.ThreadPoolExecutor(_MAX_READS, "headroom-store-read")
        self._reads: set[Any] = set()
        self._async: tuple[asyncio.AbstractEventLoop, redis.asyncio.Redis] | None = None
        self._queue: Queue[Writes] = Queue(_MAX_QUEUED_WRITES)
        self._writing = Lock()

    def fetch(self, keys: list[bytes]) -> dict[bytes, Record]:
        if not self._may_read():
            return {}
        # In a thread, since no socket timeout covers a slow DNS look-up.
        read = self._track(self._readers.submit(self._client.mget, list(map(_stored_key, keys))))
        if self._breaker.closed:
            futures.wait([read], self._timeout)
        return self._outcome(keys, read)

    async def fetch_async(self, keys: list[bytes]) -> dict[bytes, Record]:
        if not self._may_read():
            return {}
        read = self._track(asyncio.ensure_future(self._async_client().mget(list(map(_stored_key, keys)))))
        if self._breaker.closed:
            await asyncio.wait([read], timeout=self._timeout)
        return self._outcome(keys, read)

    def push(self, writes: Writes) -> None:
        if not self._breaker.closed:
            return
        try:
            self._queue.put_nowait(writes)
        except Full as error:
            self._report(error)
        if self._writing.acquire(blocking=False):
            Thread(target=self._write_queued, name="headroom-store-write", daemon=True).start()

    def _may_read(self) -> bool:
        if self._pid != os.getpid():
            self._reset()
        return self._breaker.closed or (not self._reads and self._breaker.probe_is_due())

    def _async_client(self) -> redis.asyncio.Redis:
        loop = asyncio.get_running_loop()
        if self._async is None or self._async[0] is not loop:  # connections belong to one event loop
            retry = redis.asyncio.retry.Retry(NoBackoff(), 1, (redis.ConnectionError,))
            pool = redis.asyncio.BlockingConnectionPool.from_url(
                self._url, max_connections=_MAX_READS, timeout=1, retry=retry, **self._options
            )
            self._async = loop, redis.asyncio.Redis(connection_pool=pool)
        return self._async[1]

    def _track(self, read: Any) -> Any:
        started = time.monotonic()

        def settle(_: object) -> None:
            self._reads.discard(read)
            if not read.cancelled() and read.exception() is None and time.monotonic() - started <= self._timeout:
                self._breaker.succeeded()

        self._reads.add(read)
        read.add_done_callback(settle)
        return read

    def _outcome(self, keys: list[bytes], read: Any) -> dict[bytes, Record]:
        if error := (read.exception() if read.done() else TimeoutError()):
            if self._breaker.closed:
                self._breaker.failed()
                self._report(error)
            return {}
        records = {}
        for key, value in zip(keys, read.result(), strict=True):
            if value is not None:
                try:
                    records[key] = _DECODERS[key[:1]](value)
                except (ValueError, msgspec.MsgspecError, RecursionError):
                    continue
        return records

    def _write_queued(self) -> None:
        try:
            while True:
                batch = [self._queue.get(timeout=_WRITER_IDLE)]
                batch += [self._queue.get_nowait() for _ in range(min(self._queue.qsize(), 100))]
                try:
                    self._write(batch)
                except Exception as error:
                    self._report(error)
        except Empty:
            pass
        finally:
            self._writing.release()

    def _write(self, batch: list[Writes]) -> None:
        pipeline = self._client.pipeline(transaction=False)
        for writes in batch:
            for key, record in writes.records.items():
                pipeline.set(_stored_key(key), _encode(record), ex=_EXPIRY[key[:1]])
            for key, habits in writes.increments.items():
                pipeline.eval(_ADD_HABITS, 1, _stored_key(key), _SCALES, _encode(habits), _EXPIRY[HABITS])
        pipeline.execute()


def _stored_key(key: bytes) -> bytes:
    return b"%b%b:%b" % (_PREFIX, _NAMES[key[:1]], key[1:].hex().encode())
