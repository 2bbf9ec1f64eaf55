"""Chat Completions turned into a Messages request, with markers landing where LiteLLM puts them."""

from .validation import Json, as_object, as_objects, as_parts, messages_of

_SHARED_FIELDS = ("cache_control", "thinking", "speed", "output_config", "max_tokens", "stream")


def to_messages_request(chat: Json) -> Json:
    system: list[Json] = []
    messages: list[Json] = []
    for index, message in enumerate(messages_of(chat)):
        path, role = f"messages.{index}", message.get("role")
        if role in ("system", "developer") and not messages:  # a later one stays where it is
            system += _content(message, path)
        elif role in ("tool", "function"):
            _extend(messages, "user", [_tool_result(message, path)])
        else:
            thinking = as_objects(message.get("thinking_blocks"), f"{path}.thinking_blocks")
            calls = as_objects(message.get("tool_calls"), f"{path}.tool_calls")
            _extend(messages, role, [*thinking, *_content(message, path), *(_tool_use(call) for call in calls)])

    request = {field: chat[field] for field in _SHARED_FIELDS if field in chat}
    if chat.get("tool_choice") not in (None, "auto"):
        request["tool_choice"] = _tool_choice(chat["tool_choice"])
    if effort := chat.get("reasoning_effort"):
        request.setdefault("thinking", {"type": "enabled", "effort": effort})
    tools = [_tool(tool) for tool in as_objects(chat.get("tools"), "tools")]
    return {**request, "tools": tools, "system": system, "messages": messages}


def _tool_choice(choice: object) -> Json:
    if isinstance(choice, str):
        return {"type": "any" if choice == "required" else choice}
    return {"type": "tool", "name": choice}


def _marker(*holders: Json) -> Json:
    return next(({"cache_control": holder["cache_control"]} for holder in holders if holder.get("cache_control")), {})


def _extend(messages: list[Json], role: object, blocks: list[Json]) -> None:
    if messages and messages[-1]["role"] == role:
        messages[-1]["content"] += blocks
    else:
        messages.append({"role": role, "content": blocks})


def _content(message: Json, path: str) -> list[Json]:
    """A message's own marker counts only when its content is a string. Empty text is dropped, marker and all."""
    parts = as_parts(message.get("content"), f"{path}.content")
    if isinstance(message.get("content"), str):
        parts = [{**parts[0], **_marker(message)}]
    return [_block(part) for part in parts if part.get("text") != ""]


def _block(part: Json) -> Json:
    if part.get("type") == "text":
        return {"type": "text", "text": part.get("text"), **_marker(part)}
    if part.get("type") == "image_url":
        return {"type": "image", "source": part.get("image_url"), **_marker(part)}
    return part


def _tool_result(message: Json, path: str) -> Json:
    content = message.get("content")
    if not isinstance(content, str):
        content = [_block(part) for part in as_objects(content, f"{path}.content")]
    return {"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": content, **_marker(message)}


def _tool_use(call: Json) -> Json:
    function = as_object(call.get("function"), "tool_calls.function")
    use = {"type": "tool_use", "id": call.get("id"), "name": function.get("name"), "input": function.get("arguments")}
    return {**use, **_marker(call)}


def _tool(tool: Json) -> Json:
    if "function" not in tool:
        return tool
    function = as_object(tool["function"], "tools.function")
    return {
        "name": function.get("name"),
        "description": function.get("description"),
        "input_schema": function.get("parameters"),
        **({"defer_loading": True} if tool.get("defer_loading") else {}),
        **_marker(tool, function),
    }
