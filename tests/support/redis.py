"""A real Redis or Valkey server on a free loopback port, to be killed, frozen and restarted."""

import os
import shutil
import signal
import subprocess
import tempfile
from contextlib import suppress

import pytest
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.servers import HOST, free_port, wait_until

VARIABLE = "HEADROOM_TEST_REDIS_SERVER"
HOW_TO_ENABLE = f"set {VARIABLE} to a redis-server or valkey-server program"


class RedisServer:
    """Keeps nothing on disk, so it is empty after a restart. `client` is the test's own connection."""

    def __init__(self, password=None):
        self.port, self._password = free_port(), password
        self.url = f"redis://{f':{password}@' if password else ''}{HOST}:{self.port}"
        self.client = redis.Redis(HOST, self.port, password=password, socket_timeout=30, retry=Retry(NoBackoff(), 1))

    def __enter__(self):
        self._folder = tempfile.mkdtemp()
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self._folder)

    def start(self):
        options = ["--bind", HOST, "--port", str(self.port), "--dir", self._folder, "--save", ""]
        options += ["--requirepass", self._password] if self._password else []
        self._process = subprocess.Popen([os.environ[VARIABLE], *options], stdout=subprocess.DEVNULL)
        wait_until(self._answers)

    def kill(self):
        self.client.close()
        self._process.kill()
        self._process.wait()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        """Connections are still accepted, and nothing is answered."""
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def calls(self, command):
        return self.client.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)

    def _answers(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"{self._process.args[0]} exited with status {self._process.returncode}")
        with suppress(redis.ConnectionError):
            return self.client.ping()


@pytest.fixture
def redis_server(request):
    """Import this into a conftest. An indirect parameter is the server's password."""
    if not os.environ.get(VARIABLE):
        pytest.skip(HOW_TO_ENABLE)
    with RedisServer(getattr(request, "param", None)) as server:
        yield server
