"""Bedrock Converse: where a `cachePoint` may stand, and the Messages request that the body amounts to."""

from .claude import bill_claude
from .clouds import bedrock_terms, caches_on_bedrock, unsupported_model
from .models import Terms, is_claude, is_nova
from .store import Receipt, Store
from .validation import Json, Refused, as_object, as_objects, messages_of

_POINT = "cachePoint"
_NOVA_TERMS = Terms(1000, 0.25, sells_hour=False, surcharges_writes=False)
_CLAUDES_NAMES = {"reasoningContent": "thinking", "toolResult": "tool_result"}
_REMOVE_IT = "Please remove the invalid cache point and try again."


def bill_converse(store: Store, body: Json, model: str, now: float) -> Receipt:
    tool_config = as_object(body.get("toolConfig"), "toolConfig")
    request = {
        **as_object(body.get("additionalModelRequestFields"), "additionalModelRequestFields"),
        "tool_choice": _tool_choice(as_object(tool_config.get("toolChoice"), "toolConfig.toolChoice")),
        "tools": _blocks(tool_config.get("tools"), "toolConfig.tools", model),
        "system": _blocks(body.get("system"), "system", model),
        "messages": [
            {"role": message.get("role"), "content": _blocks(message.get("content"), f"messages.{n}.content", model)}
            for n, message in enumerate(messages_of(body))
        ],
    }
    if "cache_control" in request:
        raise Refused("cache_control: Extra inputs are not permitted")
    # A model that takes no point has none by now, so its terms do not matter.
    return bill_claude(store, request, model, _NOVA_TERMS if is_nova(model) else bedrock_terms(model), now)


def _tool_choice(choice: Json) -> Json | None:
    return {"type": "tool" if "tool" in choice else "any", **choice} if choice.keys() - {"auto"} else None


def _blocks(listed: object, path: str, model: str) -> list[Json]:
    """A list of elements as blocks, each point having become a marker on the block before it."""
    elements = as_objects(listed, path)
    blocks: list[Json] = []
    for index, element in enumerate(elements):
        if _POINT in element:
            _check_place(elements, index, path, model)
            blocks[-1]["cache_control"] = _marker(element[_POINT], f"{path}.{index}.{_POINT}", model)
        else:
            blocks.append(_block(element, f"{path}.{index}"))
    return blocks


def _block(element: Json, path: str) -> Json:
    result = as_object(element.get("toolResult"), f"{path}.toolResult")
    if any(_POINT in inner for inner in as_objects(result.get("content"), f"{path}.toolResult.content")):
        raise Refused(f"{path}.toolResult.content: a ToolResultContentBlock cannot be a {_POINT}.")
    if "cache_control" in element:
        raise _extraneous("cache_control", path)
    kind = next(iter(element), "")
    return {"type": _CLAUDES_NAMES.get(kind, kind), **element}


def _marker(point: object, path: str, model: str) -> Json:
    fields = as_object(point, path)
    if fields.get("type") != "default":
        raise Refused(f"Value at '{path}.type' failed to satisfy constraint: Member must be one of [default]")
    if fields.get("ttl") == "1h" and is_nova(model):
        raise Refused("Extended TTL prompt caching is only supported for Anthropic models")
    return {"type": "ephemeral", "ttl": fields.get("ttl")}


def _check_place(elements: list[Json], index: int, path: str, model: str) -> None:
    if not (is_nova(model) or (is_claude(model) and caches_on_bedrock(model))):
        raise unsupported_model()
    if len(elements[index]) > 1:
        raise Refused(f"ContentBlock object at {path}.{index} can only set one of its keys.")
    if index == 0 or _POINT in (before := elements[index - 1]):
        raise Refused(f"There is nothing available to cache. {_REMOVE_IT}")
    if "reasoningContent" in before:
        raise Refused(f"Cache point cannot be inserted after reasoning block. {_REMOVE_IT}")
    if "document" in before:
        is_pdf = as_object(before["document"], f"{path}.{index - 1}.document").get("format") == "pdf"
        if not is_pdf or all("document" in element or _POINT in element for element in elements):
            raise Refused(f"The model returned the following errors: {path}.{index}.type: Field required")
    if is_nova(model) and before.keys() & {"toolSpec", "systemTool", "toolUse", "toolResult"}:
        raise _extraneous(_POINT, f"{path}.{index - 1}")


def _extraneous(key: str, path: str) -> Refused:
    return Refused(
        f"The model returned the following errors: Malformed input request: #/{path.replace('.', '/')}: "
        f"extraneous key [{key}] is not permitted, please reformat your input and try again."
    )
