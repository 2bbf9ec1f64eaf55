"""One upstream account: picks the cache model for each request and keeps the running bill."""

from typing import Literal

from .claude import bill_claude, without_billing_block
from .claude_via_chat import to_messages_request
from .claude_via_responses import to_chat_request
from .clouds import bill_invoke, bill_vertex
from .converse import bill_converse
from .gemini import bill_gemini
from .models import claude_terms, is_claude
from .openai import bill_openai
from .store import Receipt, Store, Usage
from .validation import Json, Refused, as_object

Api = Literal[
    "anthropic_messages",
    "openai_chat",
    "openai_responses",
    "bedrock_invoke",
    "vertex_predict",
    "bedrock_converse",
    "gemini_generate",
]


class Provider:
    """Running totals: `bill` in uncached-token equivalents, `uncached` the same with no cache, `read` in tokens."""

    def __init__(self) -> None:
        self.bill = 0.0
        self.uncached = 0
        self.read = 0
        self.vertex_caching = True  # a project can have it turned off, and then refuses markers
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
        store = self._store
        match api:
            case "anthropic_messages":
                return bill_claude(store, without_billing_block(body), model, claude_terms(model), now)
            case "bedrock_invoke":
                return bill_invoke(store, body, model, now)
            case "bedrock_converse":
                return bill_converse(store, body, model, now)
            case "vertex_predict":
                return bill_vertex(store, body, model, now, caching=self.vertex_caching)
            case "gemini_generate":
                return bill_gemini(store, body, model, now)
            case "openai_chat" | "openai_responses" if is_claude(model):
                chat = to_chat_request(body) if api == "openai_responses" else body
                return bill_claude(store, to_messages_request(chat), model, claude_terms(model), now)
            case "openai_chat" | "openai_responses":
                return bill_openai(store, body, model, now, responses=api == "openai_responses")
