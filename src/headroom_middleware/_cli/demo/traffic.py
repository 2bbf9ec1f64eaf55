"""The demo's traffic: one generator for each habit that gateways see. No request carries a cache field."""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial

from . import prompts
from .prompts import AgentTurn, Json, Tool, ToolCall, claude_request, prose, text

_TOOL_NAMES = ("read_file", "search", "run_tests", "edit_file", "list_orders", "refund", "send_mail", "open_ticket")
_MESSAGES = "/v1/messages"


@dataclass(frozen=True)
class Request:
    time: float
    body: Json
    after_eviction: bool = False  # the provider drops its cache just before this request


@dataclass(frozen=True)
class Scenario:
    title: str
    team: str
    path: str
    requests: list[Request]


Habit = Callable[[random.Random, float], Iterator[Request]]


def scenarios(start: float) -> list[Scenario]:
    """The same on every run. Each starts when the one before it has ended."""
    habits: list[tuple[str, str, str, Habit]] = [
        ("Agent, Messages", "coding", _MESSAGES, partial(_shuffling_agents, prompts.as_messages)),
        ("Agent, Chat Completions", "coding", "/v1/chat/completions", partial(_shuffling_agents, prompts.as_chat)),
        ("Agent, Responses", "coding", "/v1/responses", partial(_shuffling_agents, prompts.as_responses)),
        ("Agent with mishaps", "operations", _MESSAGES, _agent_with_mishaps),
        ("Clock in system prompt", "sales", _MESSAGES, _clock_in_system),
        ("Ticket id in a string", "support", _MESSAGES, _ticket_inside_a_string),
        ("Questions on documents", "legal", _MESSAGES, _document_questions),
        ("One-off summaries", "research", _MESSAGES, _one_off_summaries),
        ("Chat with long pauses", "sales", _MESSAGES, _slow_chats),
    ]
    made = []
    for title, team, path, habit in habits:
        requests = sorted(habit(random.Random(title), start), key=lambda request: request.time)
        made.append(Scenario(title, team, path, requests))
        start = requests[-1].time + 60
    return made


def _tool(rng: random.Random, name: str) -> Tool:
    properties = {field: {"type": "string", "description": prose(rng, 20)} for field in ("target", "reason", "limit")}
    return Tool(name, prose(rng, 100), {"type": "object", "properties": properties})


def _agent_turns(rng: random.Random, tasks: int, steps: int) -> Iterator[AgentTurn]:
    system, tools = prose(rng, 1500), [_tool(rng, name) for name in _TOOL_NAMES]
    for _ in range(tasks):
        turn = AgentTurn(system, tools, prose(rng, 80), [])
        for _ in range(steps):
            yield turn
            call = ToolCall(f"call_{rng.getrandbits(32):x}", rng.choice(_TOOL_NAMES), prose(rng, 400))
            turn = replace(turn, calls=[*turn.calls, call])


def _shuffling_agents(as_request: Callable[[AgentTurn], Json], rng: random.Random, start: float) -> Iterator[Request]:
    """Tools arrive in a new order each time, as they do when gathered from several MCP servers."""
    for step, turn in enumerate(_agent_turns(rng, tasks=2, steps=8)):
        shuffled = rng.sample(turn.tools, len(turn.tools))
        yield Request(start + 15 * step, as_request(replace(turn, tools=shuffled)))


def _agent_with_mishaps(rng: random.Random, start: float) -> Iterator[Request]:
    """What no middleware can prevent: a tool added midway, an eviction, and a lunch break."""
    late_tool = _tool(rng, "browse")
    for step, turn in enumerate(_agent_turns(rng, tasks=1, steps=14)):
        tools = [*turn.tools, late_tool] if step >= 4 else turn.tools
        time = start + 15 * step + (4000 if step >= 11 else 0)
        yield Request(time, prompts.as_messages(replace(turn, tools=tools)), after_eviction=step == 8)


def _chats(rng: random.Random, start: float, count: int, turns: int, pause: int) -> Iterator[tuple[float, list[Json]]]:
    for chat in range(count):
        messages: list[Json] = []
        for turn in range(turns):
            messages = [*messages, {"role": "user", "content": prose(rng, 150)}]
            yield start + pause * (chat * turns + turn), messages
            messages = [*messages, {"role": "assistant", "content": prose(rng, 450)}]


def _clock_in_system(rng: random.Random, start: float) -> Iterator[Request]:
    rules = text(prose(rng, 3000))
    for time, messages in _chats(rng, start, count=5, turns=4, pause=30):
        clock = text(f"Current time: {datetime.fromtimestamp(time, UTC).isoformat(timespec='seconds')}")
        yield Request(time, claude_request([rules, clock], messages))


def _ticket_inside_a_string(rng: random.Random, start: float) -> Iterator[Request]:
    """One short line varies, and no marker can reach the rules below it."""
    lines = [prose(rng, 50) for _ in range(80)]
    for number in range(30):
        system = "\n".join([*lines[:2], f"Ticket: req_{number}", *lines[2:]])
        yield Request(start + 60 * number, claude_request(system, [{"role": "user", "content": prose(rng, 60)}]))


def _document_questions(rng: random.Random, start: float) -> Iterator[Request]:
    system = prose(rng, 100)
    for number in range(6):
        document = text(prose(rng, 4000))
        for question in range(5):
            message = {"role": "user", "content": [document, text(prose(rng, 30))]}
            yield Request(start + 40 * (5 * number + question), claude_request(system, [message]))


def _one_off_summaries(rng: random.Random, start: float) -> Iterator[Request]:
    system = prose(rng, 60)
    for number in range(40):
        yield Request(start + 120 * number, claude_request(system, [{"role": "user", "content": prose(rng, 2000)}]))


def _slow_chats(rng: random.Random, start: float) -> Iterator[Request]:
    system = prose(rng, 1500)
    for time, messages in _chats(rng, start, count=3, turns=8, pause=600):
        yield Request(time, claude_request(system, messages))
