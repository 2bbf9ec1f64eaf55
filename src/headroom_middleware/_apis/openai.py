"""What Chat Completions and Responses have in common, on OpenAI and on the hosts that copy them."""

from typing import Any, ClassVar

from .._model.api import Api
from .._model.json import Json, child, expect
from .._model.models import CacheRules, Model
from .._model.usage import Usage
from .typed_blocks import TypedBlocks

_FIRST_WITH_BREAKPOINTS = (5, 6)
_BREAKPOINT_TTL = 1800
_OPENAI_HOSTS = frozenset({"openai", "azure", "azure.ai.openai", "openrouter", "litellm"})
_REFUSE_CACHE_KEY = frozenset({"groq", "gcp.gemini", "gemini", "nvidia"})
_PROVIDERS_BY_KEY = {"sk-or-": "openrouter", "gsk_": "groq", "xai-": "x_ai", "AIza": "gcp.gemini"}
_PROVIDERS_BY_MODEL = (
    (("openrouter/",), "openrouter"),
    (("groq/",), "groq"),
    (("bedrock/",), "aws.bedrock"),
    (("vertex_ai/",), "gcp.vertex_ai"),
    (("deepseek-chat", "deepseek-reasoner", "deepseek-v"), "deepseek"),
    (("mistral-", "ministral-", "magistral-", "codestral-", "devstral-", "pixtral-"), "mistral_ai"),
    (("grok-",), "x_ai"),
    (("gemini-",), "gcp.gemini"),
)
# The second is LiteLLM's other name for the third.
_CACHE_COUNTS = {"cached_tokens": "read", "cache_creation_tokens": "write", "cache_write_tokens": "write"}
_WRITES_BY_LIFETIME = {"ttl_30m_tokens": "short_write", "ttl_12h_tokens": "long_write"}
_OTHER_HOSTS = CacheRules("automatic", rounding=128)
_IN_MEMORY = CacheRules("automatic", minimum=1024, rounding=128)


class OpenAIShaped(TypedBlocks):
    system_roles = frozenset({"system", "developer"})
    schema_keys = ("parameters",)
    marker_field = "prompt_cache_breakpoint"
    field_types: ClassVar = {**Api.field_types, "prompt_cache_key": str, "prompt_cache_options": dict, "user": str}
    parameter_defaults: ClassVar = {"tool_choice": "auto", "parallel_tool_calls": True}

    def provider(self, model: Model, path: str, key_prefix: str) -> str:
        if "/openai/deployments/" in path:
            return "azure.ai.openai"
        if key_prefix in _PROVIDERS_BY_KEY:
            return _PROVIDERS_BY_KEY[key_prefix]
        for prefixes, provider in _PROVIDERS_BY_MODEL:
            if model.name.startswith(prefixes):
                return provider
        if "anthropic.claude" in model.name:
            return "aws.bedrock"
        return "anthropic" if model.vendor == "anthropic" else "openai"

    def cache_rules(self, model: Model, provider: str, fields: Json) -> CacheRules:
        if model.vendor == "anthropic":
            return model.claude_rules
        if not _hosted_by_openai(model, provider):
            return _IN_MEMORY if model.family.startswith("openai.gpt-5") else _OTHER_HOSTS  # as Bedrock names them
        if model.version >= _FIRST_WITH_BREAKPOINTS:
            options = child(fields, "prompt_cache_options")
            lifetime = 43200 if options.get("ttl") == "12h" else _BREAKPOINT_TTL
            return CacheRules("breakpoints", 1024, lifetime, implicit_write=options.get("mode") != "explicit")
        if model.version == (5, 5):
            return CacheRules("automatic", 1024, 86400, rounding=2048)
        if fields.get("prompt_cache_retention") == "24h":
            return CacheRules("automatic", 1024, 86400, rounding=128)
        return _IN_MEMORY

    def forces_tool(self, choice: Any) -> bool:
        if isinstance(choice, dict):
            return (child(choice, "allowed_tools") or choice).get("mode") != "auto"
        return choice in ("required", "any")

    def marker(self, ttl: int) -> bytes:
        return b'{"mode":"explicit"}'

    def marker_ttl(self, marker: Any) -> int:
        expect(marker, dict)
        return _BREAKPOINT_TTL

    def may_mark(self, model: Model) -> bool:
        return model.vendor == "openai"

    def takes_cache_key(self, model: Model, provider: str, always: bool) -> bool:
        if always:
            return model.vendor != "anthropic" and provider not in _REFUSE_CACHE_KEY
        return _hosted_by_openai(model, provider) and model.version < _FIRST_WITH_BREAKPOINTS


def read_cache_details(details: Json, usage: Usage) -> None:
    usage.count(details, _CACHE_COUNTS)
    usage.count(child(details, "cache_write_tokens_details"), _WRITES_BY_LIFETIME)


def _hosted_by_openai(model: Model, provider: str) -> bool:
    return model.vendor == "openai" and provider in _OPENAI_HOSTS
