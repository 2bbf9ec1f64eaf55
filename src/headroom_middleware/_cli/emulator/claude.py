"""Claude's Messages API: how a request becomes a prompt, and where its cache looks."""

from collections.abc import Iterator

from .breakpoint_cache import bill_breakpoints
from .claude_markers import Placed, marker_lifetimes
from .models import Terms, default_effort, default_thinking, drops_earlier_thinking
from .prompt import Prompt
from .store import Receipt, Store
from .validation import Json, Refused, as_object, as_objects, as_parts, messages_of

_LOOKBACK = 20
_THINKING = ("thinking", "redacted_thinking")
_BILLING_BLOCK = "x-anthropic-billing-header:"


def bill_claude(store: Store, body: Json, model: str, terms: Terms, now: float) -> Receipt:
    if "prompt_cache_key" in body:
        raise Refused("prompt_cache_key: Extra inputs are not permitted")
    if is_prewarm(body) and (conflict := _conflict_with_prewarm(body)):
        raise Refused(f"max_tokens: 0 is not supported {conflict}")
    prompt = Prompt(model)
    markers = marker_lifetimes(list(_lay_out(body, model, terms, prompt)), body.get("cache_control"), terms.sells_hour)
    in_reach = (
        index
        for marker in markers
        if prompt.blocks[marker].end >= terms.minimum_tokens
        for index in range(max(0, marker - _LOOKBACK + 1), marker + 1)
    )
    return bill_breakpoints(store, prompt, terms, now, write_at=markers, look_at=in_reach)


def is_prewarm(body: Json) -> bool:
    """Whether the request asks for its cache writes alone, and no output."""
    return body.get("max_tokens") == 0


def _conflict_with_prewarm(body: Json) -> str | None:
    if body.get("stream"):
        return "when stream is true"
    if as_object(body.get("thinking"), "thinking").get("type") == "enabled":
        return "when thinking is enabled"
    if as_object(body.get("output_config"), "output_config").get("format"):
        return "with output_config.format"
    if as_object(body.get("tool_choice"), "tool_choice").get("type") in ("any", "tool"):
        return "when tool_choice forces tool use"
    return None


def without_billing_block(body: Json) -> Json:
    """Anthropic's own API drops the block that Claude Code puts first. Other hosts read it as prompt text."""
    system = body.get("system")
    if isinstance(system, list) and system and _is_billing_block(as_object(system[0], "system.0")):
        return {**body, "system": system[1:]}
    return body


def _is_billing_block(block: Json) -> bool:
    return str(block.get("text")).startswith(_BILLING_BLOCK)


def _lay_out(body: Json, model: str, terms: Terms, prompt: Prompt) -> Iterator[Placed]:
    """Fill the prompt, and yield every part that could hold a marker."""

    def place(role: object, part: Json, path: str) -> Placed:
        bare = {key: value for key, value in part.items() if key != "cache_control"}
        if bare.keys() == {"type", "text"}:
            bare = {"type": bare["type"], "text": bare["text"]}
        if "signature" in bare:
            prompt.depend_on(bare.pop("signature"))
        prompt.append(role, bare, terms.tool_prompt_tokens if role == "tool" and not prompt.blocks else 0)
        return Placed(part, path, prompt.last)

    for index, tool in enumerate(as_objects(body.get("tools"), "tools")):
        path = f"tools.{index}"
        # A deferred tool sits outside the prefix.
        yield Placed(tool, path, prompt.last) if tool.get("defer_loading") else place("tool", tool, path)

    prompt.depend_on(body.get("speed") or "standard")
    for index, block in enumerate(as_parts(body.get("system"), "system")):
        yield place("system", block, f"system.{index}")

    history = list(_history(body))
    prompt.depend_on(*_message_settings(body, model), any(_shows_image(block) for _, block, _ in history))
    thinking_kept_from = _latest_plain_turn(body) if drops_earlier_thinking(model) else 0
    for index, (role, block, path) in enumerate(history):
        is_dropped = index < thinking_kept_from and block.get("type") in _THINKING
        yield Placed(block, path, prompt.last) if is_dropped else place(role, block, path)


def _latest_plain_turn(body: Json) -> int:
    """How many blocks of the history come before the last user message that holds no tool result."""
    blocks = latest = 0
    for message in messages_of(body):
        parts = as_parts(message.get("content"), "messages.content")
        if message.get("role") == "user" and not any(part.get("type") == "tool_result" for part in parts):
            latest = blocks
        blocks += len(parts)
    return latest


def _history(body: Json) -> Iterator[tuple[object, Json, str]]:
    for number, message in enumerate(messages_of(body)):
        if "cache_control" in message:
            raise Refused(f"messages.{number}.cache_control: Extra inputs are not permitted")
        path = f"messages.{number}.content"
        for index, block in enumerate(as_parts(message.get("content"), path)):
            yield message.get("role"), block, f"{path}.{index}"


def _message_settings(body: Json, model: str) -> tuple[object, ...]:
    """Parameters whose change loses the cached messages. Stating a default is the same as omitting it."""
    output = as_object(body.get("output_config"), "output_config")
    return (
        body.get("tool_choice") or {"type": "auto"},
        body.get("thinking") or {"type": default_thinking(model)},
        output.get("effort") or default_effort(model),
        output.get("format"),
    )


def _shows_image(block: Json) -> bool:
    nested = block.get("content")
    parts = [block, *nested] if isinstance(nested, list) else [block]
    return any(isinstance(part, dict) and part.get("type") == "image" for part in parts)
