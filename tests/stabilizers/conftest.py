import pytest

from tests.support.bodies import accept
from tests.support.meaning import assert_same_meaning


@pytest.fixture
def forward(gateway):
    """Sends one request through a fresh middleware with fixed placement, and checks that its meaning is kept."""

    def send(path, body, headers=None, **options):
        outcome = gateway(accept, **{"placement": "fixed", **options}).post(path, body, headers)
        assert "headroom.error.stages" not in outcome.attributes
        assert_same_meaning(outcome.sent, outcome.forwarded)
        return outcome

    return send
