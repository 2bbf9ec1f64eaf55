"""The one host that `serve` calls, and the connections to it."""

import re
from collections.abc import AsyncIterable, AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import unquote_to_bytes
from urllib.request import getproxies, proxy_bypass

import anyio
import httpx

from .headers import Headers

_CONNECT_TIMEOUT = 10
_MOST_IDLE = 256
_IDLE_SECONDS = 4  # many servers close at 5, and a request that crosses the close is lost
_PARENT_SEGMENT = re.compile(rb"[/\\]\.\.(?:[/\\;]|$)")


class Upstream:
    """Calls httpx's transport and not its client, which would keep cookies, add headers and log each query."""

    def __init__(self, url: str, timeout: float) -> None:
        self._base = _parse(url)
        self.base_path = self._base.path.rstrip("/")
        self._timeouts = httpx.Timeout(timeout, connect=min(timeout, _CONNECT_TIMEOUT)).as_dict()
        self._egress_proxy = _egress_proxy(self._base)
        try:
            self._tls = httpx.create_ssl_context()
        except OSError as error:
            raise ValueError(f"cannot load the certificates of SSL_CERT_FILE or SSL_CERT_DIR: {error}") from None
        # One transport for each connection. A shared pool looks over all of its connections, for each idle one,
        # whenever a request starts or ends.
        self._idle = [self._new_transport()]

    def locate(self, path: bytes, query: bytes) -> httpx.URL | None:
        """None for a target that is not a path below the upstream's. Scheme, host and port are never the client's."""
        if not path.startswith(b"/") or _PARENT_SEGMENT.search(unquote_to_bytes(path)):
            return None
        target = self._base.raw_path.rstrip(b"/") + path + (b"?" + query if query else b"")
        try:
            return self._base.copy_with(raw_path=target)
        except (httpx.InvalidURL, UnicodeDecodeError):
            return None

    @asynccontextmanager
    async def call(
        self, method: str, url: httpx.URL, headers: Headers, body: bytes | AsyncIterable[bytes]
    ) -> AsyncIterator[httpx.Response]:
        """Leaving before the response has ended closes its connection, which is how the upstream learns to stop."""
        request = httpx.Request(method, url, headers=headers, content=body, extensions={"timeout": self._timeouts})
        transport = self._idle.pop() if self._idle else self._new_transport()
        response = None
        try:
            response = await transport.handle_async_request(request)
            yield response
        finally:
            with anyio.CancelScope(shield=True):
                if response is not None:
                    await response.aclose()
                if response is not None and len(self._idle) < _MOST_IDLE:
                    self._idle.append(transport)
                else:
                    await transport.aclose()

    async def close(self) -> None:
        while self._idle:
            await self._idle.pop().aclose()

    def _new_transport(self) -> httpx.AsyncHTTPTransport:
        limits = httpx.Limits(max_connections=1, keepalive_expiry=_IDLE_SECONDS)
        return httpx.AsyncHTTPTransport(verify=self._tls, limits=limits, proxy=self._egress_proxy)


def _parse(text: str) -> httpx.URL:
    """No message quotes the URL, which may hold a secret."""
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text.strip())
        if url.userinfo or url.query or url.fragment:
            raise ValueError("--upstream takes no password, query or fragment: each client sends its own credential")
        if url.scheme in ("http", "https") and url.host and 0 <= (url.port or 0) <= 65535:
            return url.copy_with(query=None, fragment=None)
    raise ValueError("--upstream must be an http:// or https:// URL, such as https://api.anthropic.com")


def _egress_proxy(url: httpx.URL) -> str | None:
    """As `HTTPS_PROXY`, `HTTP_PROXY` and `NO_PROXY` say, like the SDKs that called the upstream before."""
    proxy = None if proxy_bypass(url.netloc.decode()) else getproxies().get(url.scheme)
    if proxy and not proxy.startswith(("http://", "https://")):
        raise ValueError(f"{url.scheme.upper()}_PROXY must be an http:// or https:// URL")
    return proxy
