import gzip
import json
import os
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support.harness import Gateway

settings.register_profile(
    "quick", derandomize=True, max_examples=50, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def _no_settings_from_outside(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HEADROOM_MIDDLEWARE_", "OTEL_")):
            monkeypatch.delenv(name)


@pytest.fixture(params=["asgi", "wsgi"])
def shell(request):
    return request.param


@pytest.fixture
def gateway(shell):
    """Makes a `Gateway`: a test that takes this runs once for each shell."""
    return partial(Gateway, shell)


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("HEADROOM_TEST_SHARED"):
        pytest.skip("set HEADROOM_TEST_SHARED to a folder that holds recorded/ and referee/")
    return Path(os.environ["HEADROOM_TEST_SHARED"])


@pytest.fixture(scope="session")
def recorded(shared):
    with gzip.open(shared / "recorded" / "exchanges.jsonl.gz") as lines:
        return [json.loads(line) for line in lines]
