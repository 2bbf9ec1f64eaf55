"""What one worker serves: the middleware around the proxy."""

from dataclasses import dataclass
from typing import Any

from ... import HeadroomMiddleware
from .export import start_export
from .proxy import Proxy
from .upstream import Upstream


@dataclass(frozen=True, slots=True)
class Options:
    upstream: str
    timeout: int
    spans: str | None


def create_app(options: Options) -> Any:
    """Raises ValueError, with a message for the operator, if an option or a variable is wrong."""
    upstream = Upstream(options.upstream, options.timeout)
    middleware = HeadroomMiddleware(Proxy(upstream, on_shutdown=start_export(options.spans)))

    async def app(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            # The upstream's whole path says which API this is. The proxy goes by `raw_path`.
            scope["path"] = upstream.base_path + scope["path"]
        await middleware(scope, receive, send)

    return app
