"""redis-py's clients for the server at a URL, which may turn out to be a node of a cluster."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from threading import Lock
from typing import Any

import redis
import redis.asyncio
import redis.asyncio.retry
import redis.retry
from redis.backoff import NoBackoff
from redis.exceptions import AskError, ClusterCrossSlotError, RedisClusterException, SlotNotCoveredError

from .redis_format import PROBE_KEY, Command

MAX_READS = 16  # at once, in one process
_SOCKET_TIMEOUT = 1.0  # longer than a request waits, so that a slow handshake can finish for the next one
_CLUSTER_PROBE_KEYS = [b"%b:%d" % (PROBE_KEY, number) for number in range(64)]  # in slots all over a cluster

Values = list[bytes | None]


def is_from_cluster(error: BaseException | None) -> bool:
    """Whether this is how a cluster's node answers a client that takes it for a single server."""
    if isinstance(error, AskError | ClusterCrossSlotError):
        return True
    return isinstance(error, redis.ResponseError) and str(error).startswith(("CROSSSLOT", "MOVED"))  # redis-py 5


class BlockingClient:
    """For any thread. It talks to one server until an answer shows a cluster, so a single server is asked nothing."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url, self._options = url, _options(timeout, redis.retry.Retry)
        try:
            pool = redis.ConnectionPool.from_url(url, **self._options)
            pool.connection_class(**pool.connection_kwargs)  # checks the URL's options; does not connect
        except (ValueError, TypeError, redis.RedisError):
            raise ValueError("store is not a valid Redis URL") from None  # theirs can quote the password
        self._single = redis.Redis(connection_pool=pool)
        self._cluster: Any = None
        self._joining = Lock()

    @property
    def in_cluster(self) -> bool:
        return self._cluster is not None

    def read(self, keys: list[bytes]) -> Values:
        if (cluster := self._cluster) is None:
            try:
                values: Any = self._single.mget(keys)
                return list(values)
            except redis.ResponseError as error:
                if not is_from_cluster(error):
                    raise
            cluster = self._join_cluster()
        try:
            return list(cluster.mget_nonatomic(keys))
        except SlotNotCoveredError:
            raise
        except RedisClusterException:  # no node that it knew answers, so start again from the URL
            self._leave_cluster()
            raise

    def probe(self) -> None:
        """Raise unless every node answers."""
        self.read(_CLUSTER_PROBE_KEYS if self.in_cluster else [PROBE_KEY])

    def write(self, commands: Sequence[Command]) -> list[Exception | None]:
        """Return the server's refusal of each command, or None where it was carried out."""
        pipeline = (self._cluster or self._single).pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return [answer if isinstance(answer, Exception) else None for answer in pipeline.execute(raise_on_error=False)]

    def close(self) -> None:
        self._leave_cluster()
        self._single.connection_pool.disconnect()

    def _join_cluster(self) -> Any:
        with self._joining:
            if self._cluster is None:
                self._cluster = redis.RedisCluster.from_url(self._url, require_full_coverage=False, **self._options)
                self._single.connection_pool.disconnect(inuse_connections=False)
            return self._cluster

    def _leave_cluster(self) -> None:
        cluster, self._cluster = self._cluster, None
        if cluster is not None:
            cluster.disconnect_connection_pools()


class LoopClient:
    """One asyncio loop's connections to a single server. Requests that ask in the same turn of it share one read."""

    def __init__(self, url: str, timeout: float) -> None:
        options = _options(timeout, redis.asyncio.retry.Retry)
        pool = redis.asyncio.BlockingConnectionPool.from_url(
            url, max_connections=MAX_READS, timeout=options["socket_timeout"], **options
        )
        self._client = redis.asyncio.Redis(connection_pool=pool)
        self._keys: list[bytes] = []
        self._next: asyncio.Task[Values] | None = None
        self._running: set[asyncio.Task[Values]] = set()  # a loop holds its tasks weakly
        self.lifetime = _disconnect_at_end(pool)

    def ask(self, keys: list[bytes]) -> tuple[asyncio.Task[Values], int]:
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

    def _settle(self, read: asyncio.Task[Values]) -> None:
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


def _options(timeout: float, retry: type[Any]) -> dict[str, Any]:
    wait = max(_SOCKET_TIMEOUT, timeout)
    return {
        "protocol": 2,  # needs no HELLO, which saves a new connection a round trip
        "socket_timeout": wait,
        "socket_connect_timeout": wait,
        "retry": retry(NoBackoff(), 1, (redis.ConnectionError,)),  # once: a restart leaves us closed connections
    }
