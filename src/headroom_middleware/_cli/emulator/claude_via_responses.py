"""A Responses request turned into Chat Completions, which is LiteLLM's first step on the way to Claude."""

from .validation import Json, as_object, as_objects

_SHARED_FIELDS = ("cache_control", "thinking", "tool_choice", "stream")
_MARKER = "cache_control"


def to_chat_request(body: Json) -> Json:
    messages: list[Json] = []
    if instructions := body.get("instructions"):
        messages.append({"role": "system", "content": instructions})
    if stored_history := body.get("previous_response_id"):
        messages.append({"role": "user", "content": str(stored_history)})  # stands in for text that is not sent
    items = body.get("input")
    listed = [{"role": "user", "content": items}] if isinstance(items, str) else as_objects(items, "input")
    for index, item in enumerate(listed):
        if item.get("type") != "reasoning":
            messages.append(_message(item, f"input.{index}"))
    return {
        **{field: body[field] for field in _SHARED_FIELDS if field in body},
        "reasoning_effort": as_object(body.get("reasoning"), "reasoning").get("effort"),
        "tools": [_tool(tool) for tool in as_objects(body.get("tools"), "tools")],
        "messages": messages,
    }


def _message(item: Json, path: str) -> Json:
    kind, marker = str(item.get("type")), item.get(_MARKER)
    if kind.endswith("_call"):
        function = {"name": item.get("name"), "arguments": item.get("arguments", item.get("input"))}
        return {"role": "assistant", "tool_calls": [{"id": item.get("call_id"), "function": function, _MARKER: marker}]}
    if kind.endswith("_call_output"):
        output = item.get("output")
        if isinstance(output, list):  # a marker on one of its parts is dropped
            output = [_without_marker(_part(part)) for part in as_objects(output, f"{path}.output")]
        return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output or "", _MARKER: marker}

    content = item.get("content")
    if not isinstance(content, str):
        content = [_part(part) for part in as_objects(content, f"{path}.content")]
        if content and marker:
            content[-1] = {_MARKER: marker, **content[-1]}
    return {"role": item.get("role") or "user", "content": content, _MARKER: marker}


def _part(part: Json) -> Json:
    if part.get("type") in ("input_text", "output_text"):
        return {**part, "type": "text"}
    if part.get("type") == "input_image":
        return {**part, "type": "image_url"}
    return part


def _without_marker(part: Json) -> Json:
    return {key: value for key, value in part.items() if key != _MARKER}


def _tool(tool: Json) -> Json:
    return {"function": tool} if tool.get("type") == "function" else tool
