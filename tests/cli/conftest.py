import json
from typing import NamedTuple

import pytest

from headroom_middleware._cli.main import main


class Ran(NamedTuple):
    status: int
    output: str
    errors: str

    @property
    def json(self):
        return json.loads(self.output)

    @property
    def prose(self):
        """The output without its line breaks."""
        return " ".join(self.output.split())


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command in this process."""
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.delenv("FORCE_COLOR", raising=False)

    def run(*arguments):
        status = main([str(argument) for argument in arguments])
        return Ran(status, *capsys.readouterr())

    return run
