"""OpenAI's formats, and its two caches: the automatic one, and the one with breakpoints that came with GPT-5.6."""

from .automatic_cache import bill_automatic
from .breakpoint_cache import FIVE_MINUTES, HALF_HOUR, TWELVE_HOURS, bill_breakpoints
from .gemini import bill_implicit
from .models import gpt_version, has_extended_retention, is_gemini, openai_terms
from .openai_prompt import OpenAIPrompt, chat_prompt, responses_prompt
from .store import Receipt, Store
from .validation import Json, Refused, as_object

_DAY = 86400
_LONGEST_KEY = 64
_MOST_WRITES = 4
_EARLIER_MESSAGES = 20


def bill_openai(store: Store, body: Json, model: str, now: float, *, responses: bool) -> Receipt:
    key, terms = _cache_key(body), openai_terms(model)
    lay_out = responses_prompt if responses else chat_prompt
    if is_gemini(model):
        return bill_implicit(store, lay_out(body, model, None), model, now)
    if gpt_version(model) < (5, 6):
        # Here a key only steers routing, and the emulator is a single machine.
        return bill_automatic(store, lay_out(body, model, None), terms, now, lifetime=_retention(body, model))

    options = as_object(body.get("prompt_cache_options"), "prompt_cache_options")
    prompt = lay_out(body, model, key)
    implicit = [] if options.get("mode") == "explicit" else _implicit_breakpoint(prompt)
    explicit = [block for block in prompt.breakpoints if block not in implicit]
    write_at = dict.fromkeys([*explicit, *implicit][-_MOST_WRITES:], _lifetime(options, responses))
    look_at = [*prompt.breakpoints[:2], *prompt.breakpoints[-50:]]
    for point in implicit:
        look_at += [point, *[end for end in prompt.message_ends if end < point][-_EARLIER_MESSAGES:]]
        if prompt.developer_end is not None:
            look_at.append(prompt.developer_end)
    return bill_breakpoints(store, prompt, terms, now, write_at=write_at, look_at=look_at)


def _retention(body: Json, model: str) -> int:
    """The default is that of an account without zero data retention."""
    default = "24h" if has_extended_retention(model) else "in_memory"
    return _DAY if (body.get("prompt_cache_retention") or default) == "24h" else FIVE_MINUTES


def _implicit_breakpoint(prompt: OpenAIPrompt) -> list[int]:
    """One at most: a leading developer group is written only when no user message or tool result follows it."""
    return [end for end in (prompt.latest_input_end, prompt.developer_end) if end is not None][:1]


def _lifetime(options: Json, responses: bool) -> int:
    ttl = options.get("ttl")
    if ttl in (None, "30m"):
        return HALF_HOUR
    if ttl == "12h" and responses:
        return TWELVE_HOURS
    raise Refused(f"Invalid value: '{ttl}'.", param="prompt_cache_options.ttl", code="invalid_value")


def _cache_key(body: Json) -> str | None:
    param = "prompt_cache_key"
    key = body.get(param)
    if key is None:
        return None
    if not isinstance(key, str):
        raise Refused(f"Invalid type for '{param}': expected a string.", param=param, code="invalid_type")
    if len(key) > _LONGEST_KEY:
        raise Refused(
            f"Invalid '{param}': string too long. Expected a string with maximum length {_LONGEST_KEY}, "
            f"but got a string with length {len(key)} instead.",
            param=param,
            code="string_above_max_length",
        )
    return key
