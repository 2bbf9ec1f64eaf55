"""A cache that keeps every prompt for free and matches in steps: Gemini's, and GPT's before 5.6."""

import hashlib

from .models import Terms
from .prompt import BYTES_PER_TOKEN, Prompt
from .store import Receipt, Store, Usage, Write


def bill_automatic(
    store: Store, prompt: Prompt, terms: Terms, now: float, *, lifetime: int, unread_tail: int = 0
) -> Receipt:
    """Read the longest opening that is held, short of the last `unread_tail` tokens, and keep the whole prompt."""
    text = b"".join(block.text for block in prompt.blocks)
    tokens = len(text) // BYTES_PER_TOKEN
    step_bytes = terms.step_tokens * BYTES_PER_TOKEN
    chain, steps = hashlib.sha256(prompt.root), []
    for end in range(step_bytes, len(text) + 1, step_bytes):
        chain.update(text[end - step_bytes : end])
        steps.append(chain.digest())

    matched = min(len(store.surviving(steps, now)), (tokens - unread_tail) // terms.step_tokens) * terms.step_tokens
    read = matched if matched >= terms.minimum_tokens else 0
    writes = [Write(step, lifetime, True) for step in steps] if tokens >= terms.minimum_tokens else []
    return Receipt(Usage(tokens, read, {}, tokens - read + terms.read_price * read), writes, now)
