import pytest

from headroom_middleware._cli.emulator import Provider


@pytest.fixture
def provider():
    return Provider()
