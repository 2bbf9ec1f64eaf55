"""The layer between the middleware and LiteLLM, which tells each what the other knows of a request."""

from typing import Any

from ..._exchange import RESULT_KEY
from .fallbacks import CACHE_KEY_IS_OURS


class InnerLayer:
    def __init__(self, app: Any) -> None:
        self.app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        result = scope.get(RESULT_KEY)
        # For every request, since one can inherit the context of the last on its connection.
        CACHE_KEY_IS_OURS.set(result is not None and "cache_key" in result.edits)
        if result is None:
            await self.app(scope, receive, send)
            return
        state = scope.setdefault("state", {})

        def label_with_team() -> None:
            for team in getattr(state.get("principal"), "teams", ()):  # there once LiteLLM has authenticated the key
                result.labels.setdefault("team", team.name or team.id)

        async def label_and_send(message: Any) -> None:
            if message["type"] == "http.response.start":
                label_with_team()
            await send(message)

        try:
            await self.app(scope, receive, label_and_send)
        finally:
            label_with_team()  # for a request that ends with no response
