from random import Random

import pytest

from tests.properties.strategies import DIALECTS


@pytest.fixture(params=DIALECTS.values(), ids=DIALECTS)
def dialect(request):
    """A path and a model."""
    return request.param


@pytest.fixture
def random(request):
    return Random(request.node.name)
