import pytest

from tests.serve.upstream import Upstream
from tests.support.servers import serve_asgi


@pytest.fixture(scope="module")
def running_upstream():
    app = Upstream()
    with serve_asgi(app) as app.url:
        yield app


@pytest.fixture
def upstream(running_upstream):
    running_upstream.seen.clear()
    running_upstream.caller_left.clear()
    running_upstream.may_finish.clear()
    yield running_upstream
    running_upstream.may_finish.set()
