"""Small requests in each wire format."""

import json

from tests.support.harness import CHAT, MESSAGES, RESPONSES, Answer

CLAUDE, GPT = "claude-sonnet-4-5", "gpt-4o"
PATHS = [MESSAGES, CHAT, RESPONSES]
MARKER = {"type": "ephemeral"}
SCHEMA = {"type": "object", "properties": {"why": {"type": "string"}, "answer": {"type": "number"}}}


def accept(call):
    """A gateway that takes anything, so that no retry hides what was forwarded."""
    return Answer()


def compact(value):
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode()


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


def tool_use(call_id, **fields):
    return {"type": "tool_use", "id": call_id, "name": "read", "input": {"path": "a.txt", "limit": 5}, **fields}


def tool_result(call_id, content="done", **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def dialogue(turns, topic="tea"):
    """Ends with the user's message number `turns`."""
    pairs = [(user(f"Question {turn} on {topic}"), assistant(f"Answer {turn} on {topic}")) for turn in range(turns)]
    return [message for pair in pairs for message in pair][:-1]


def tool(path, name, schema=SCHEMA, **fields):
    described = {"name": name, "description": f"Does {name}."}
    if path == MESSAGES:
        return {**described, "input_schema": schema, **fields}
    if path == CHAT:
        return {"type": "function", "function": {**described, "parameters": schema, **fields}}
    return {"type": "function", **described, "parameters": schema, "strict": False, **fields}


def tools(path, *names):
    return [tool(path, name) for name in names]


def definition_of(tool):
    return tool.get("function") or tool.get("custom") or tool


def schema_of(tool):
    return tool.get("input_schema") or definition_of(tool)["parameters"]


def tool_names(body):
    return [definition_of(tool).get("name") for tool in body["tools"]]


def request(path, messages=None, system=None, **fields):
    messages = dialogue(1) if messages is None else messages
    if path == MESSAGES:
        head = {} if system is None else {"system": system}
        return {"model": CLAUDE, "max_tokens": 64, **head, "messages": messages, **fields}
    if path == CHAT:
        head = [] if system is None else [{"role": "system", "content": system}]
        return {"model": GPT, "messages": head + messages, **fields}
    head = {} if system is None else {"instructions": system}
    return {"model": GPT, **head, "input": messages, **fields}


def editable(path=MESSAGES, **fields):
    """A request that every stabilizer of its API has work to do on."""
    return request(path, dialogue(3), "Be brief.", tools=tools(path, "write", "read")) | fields
