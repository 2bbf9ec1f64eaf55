"""A cache that keeps every prompt for free and matches in steps of 128 tokens: Gemini's, and GPT's before 5.6."""

import hashlib

from .models import Terms
from .prompt import BYTES_PER_TOKEN, Prompt
from .store import Receipt, Store, Usage, Write

_STEP_TOKENS = 128
_STEP_BYTES = _STEP_TOKENS * BYTES_PER_TOKEN


def bill_automatic(
    store: Store, prompt: Prompt, terms: Terms, now: float, *, lifetime: int, unread_tail: int = 0
) -> Receipt:
    """Read the longest opening that is held, short of the last `unread_tail` tokens, and keep the whole prompt."""
    text = b"".join(block.text for block in prompt.blocks)
    tokens = len(text) // BYTES_PER_TOKEN
    chain, steps = hashlib.sha256(prompt.root), []
    for end in range(_STEP_BYTES, len(text) + 1, _STEP_BYTES):
        chain.update(text[end - _STEP_BYTES : end])
        steps.append(chain.digest())

    matched = min(len(store.surviving(steps, now)), (tokens - unread_tail) // _STEP_TOKENS) * _STEP_TOKENS
    read = matched if matched >= terms.minimum_tokens else 0
    writes = [Write(step, lifetime, True) for step in steps] if tokens >= terms.minimum_tokens else []
    return Receipt(Usage(tokens, read, {}, tokens - read + terms.read_price * read), writes, now)
