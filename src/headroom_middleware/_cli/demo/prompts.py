"""Made-up prompts, and the request that carries one in each API."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

CLAUDE = "claude-sonnet-4-5"
GPT = "gpt-5"

_WORDS = (
    "check",
    "the",
    "order",
    "before",
    "a",
    "refund",
    "and",
    "report",
    "each",
    "open",
    "ticket",
    "to",
    "its",
    "owner",
)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    schema: Json


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    result: str


@dataclass(frozen=True)
class AgentTurn:
    system: str
    tools: Sequence[Tool]
    task: str
    calls: Sequence[ToolCall]


def prose(rng: random.Random, tokens: int) -> str:
    return " ".join(rng.choices(_WORDS, k=tokens * 4 // 5))


def text(value: str) -> Json:
    return {"type": "text", "text": value}


def claude_request(system: str | list[Json], messages: Sequence[Json]) -> Json:
    return {"model": CLAUDE, "max_tokens": 1024, "system": system, "messages": list(messages)}


def as_messages(turn: AgentTurn) -> Json:
    messages: list[Json] = [{"role": "user", "content": turn.task}]
    for call in turn.calls:
        messages += [
            {"role": "assistant", "content": [{"type": "tool_use", "id": call.id, "name": call.name, "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": call.result}]},
        ]
    tools = [{"name": tool.name, "description": tool.description, "input_schema": tool.schema} for tool in turn.tools]
    return {**claude_request(turn.system, messages), "tools": tools, "stream": True}


def as_chat(turn: AgentTurn) -> Json:
    messages: list[Json] = [{"role": "system", "content": turn.system}, {"role": "user", "content": turn.task}]
    for call in turn.calls:
        request = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": "{}"}}
        messages += [
            {"role": "assistant", "tool_calls": [request]},
            {"role": "tool", "tool_call_id": call.id, "content": call.result},
        ]
    tools = [{"type": "function", "function": _function(tool)} for tool in turn.tools]
    return {"model": GPT, "messages": messages, "tools": tools}


def as_responses(turn: AgentTurn) -> Json:
    items: list[Json] = [{"role": "user", "content": turn.task}]
    for call in turn.calls:
        items += [
            {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": "{}"},
            {"type": "function_call_output", "call_id": call.id, "output": call.result},
        ]
    tools = [{"type": "function", **_function(tool)} for tool in turn.tools]
    return {"model": GPT, "instructions": turn.system, "input": items, "tools": tools, "stream": True}


def _function(tool: Tool) -> Json:
    return {"name": tool.name, "description": tool.description, "parameters": tool.schema, "strict": False}
