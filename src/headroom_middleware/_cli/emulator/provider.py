"""One upstream account: picks the cache model for each request and keeps the running bill."""

from typing import Literal

from .claude import bill_claude, without_billing_block
from .claude_via_chat import to_messages_request
from .models import is_claude
from .openai import bill_openai
from .store import Receipt, Store, Usage
from .validation import Json, Refused, as_object

Api = Literal["anthropic_messages", "openai_chat", "openai_responses", "bedrock_invoke", "vertex_predict"]


class Provider:
    """Running totals: `bill` in uncached-token equivalents, `uncached` the same with no cache, `read` in tokens."""

    def __init__(self) -> None:
        self.bill = 0.0
        self.uncached = 0
        self.read = 0
        self._store = Store()

    @property
    def held_prefixes(self) -> int:
        return len(self._store)

    def serve(self, api: Api, body: object, now: float, *, model: str | None = None) -> Usage:
        """Bill a request that is answered at once, or raise `Refused`. `model` replaces the body's."""
        receipt = self.accept(api, body, now, model=model)
        self.publish(receipt)
        return receipt.usage

    def accept(self, api: Api, body: object, now: float, *, model: str | None = None) -> Receipt:
        """Bill a request. What it writes cannot be read until `publish`."""
        request = as_object(body, "body")
        name = model or request.get("model")
        if not isinstance(name, str):
            raise Refused("model: Field required", param="model")
        receipt = self._bill(api, request, name, now)
        self.bill += receipt.usage.bill
        self.uncached += receipt.usage.prompt_tokens
        self.read += receipt.usage.read_tokens
        return receipt

    def publish(self, receipt: Receipt) -> None:
        """The response starts. Lifetimes count from when the request arrived."""
        self._store.write(receipt.writes, receipt.time)

    def evict(self) -> None:
        self._store.clear()

    def _bill(self, api: Api, body: Json, model: str, now: float) -> Receipt:
        match api:
            case "anthropic_messages":
                return bill_claude(self._store, without_billing_block(body), model, now)
            case "bedrock_invoke" | "vertex_predict":
                if "anthropic_version" not in body:
                    raise Refused("anthropic_version: Field required")
                if api == "bedrock_invoke" and "cache_control" in body:
                    raise Refused("cache_control: Extra inputs are not permitted")
                return bill_claude(self._store, body, model, now)
            case "openai_chat" if is_claude(model):
                return bill_claude(self._store, to_messages_request(body), model, now)
            case "openai_chat" | "openai_responses":
                return bill_openai(self._store, body, model, now, responses=api == "openai_responses")
