"""Keep our `prompt_cache_key` from breaking LiteLLM's fallbacks.

LiteLLM refuses to send the key to Claude, and answers with the first model's 429 or 500, which we do not retry.
"""

from contextvars import ContextVar
from typing import Any

from litellm.integrations.custom_logger import CustomLogger

CACHE_KEY_IS_OURS = ContextVar("cache_key_is_ours", default=False)


class NoCacheKeyOnFallback(CustomLogger):  # type: ignore[misc, unused-ignore]
    async def async_pre_call_deployment_hook(self, kwargs: dict[str, Any], call_type: Any) -> dict[str, Any] | None:
        if kwargs.get("fallback_depth") and CACHE_KEY_IS_OURS.get():
            return {name: value for name, value in kwargs.items() if name != "prompt_cache_key"}
        return None
