import asyncio
import gc
import threading
from contextlib import contextmanager

import pytest

from tests.store.traffic import PATIENT
from tests.support.harness import Gateway
from tests.support.redis import redis_server

__all__ = ["redis_server"]


class GatewayOnLoop(Gateway):
    """Serves every request on one event loop, as a real ASGI server does."""

    def __init__(self, loop, **options):
        super().__init__("asgi", **options)
        self._loop = loop

    async def _post_asgi(self, *request):
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(super()._post_asgi(*request), self._loop))


@contextmanager
def loop_in_thread():
    loop, stop = asyncio.new_event_loop(), asyncio.Event()

    def serve():
        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(stop.wait())

    thread = threading.Thread(target=serve)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop.set)
        thread.join()


@pytest.fixture(autouse=True)
def _let_stores_go():
    """A middleware probes a dead server until it is collected."""
    gc.collect()


@pytest.fixture
def loop():
    with loop_in_thread() as running:
        yield running


@pytest.fixture(params=["asgi", "asgi_loop_per_request", "wsgi"])
def instance(request, redis_server, loop):
    """Makes gateways that share the store."""

    def make(**options):
        options = {"store": redis_server.url, "store_timeout": PATIENT, **options}
        if request.param == "asgi":
            return GatewayOnLoop(loop, **options)
        return Gateway(request.param[:4], **options)

    return make
