"""What lies around the history. A conversation's next request repeats it, and so need not be split again."""

from hashlib import sha256

from msgspec import Struct

from .._apis.models import MAX_NAME_LENGTH, identify
from .._apis.routes import Match
from .._model.api import Api
from .._model.caller import Caller
from .._model.json import Json, Span, UnreadableError, expect
from .._model.prompt import SHORT_DIGEST_BYTES, Call
from .session import session_in_body
from .splice import SEED, encode_sorted, fingerprint, members, parse


class Part(Struct, gc=False):
    """The tools or the system prompt."""

    start: int  # negative, and so counted from the end, if it follows the history
    length: int
    key: tuple[object, ...]  # in its memo


class Outline(Struct, gc=False):
    api: Api
    call: Call
    tools: Part | None
    system: Part | None
    before: int  # how many bytes precede the history
    after: int
    rest: list[tuple[bytes, int]]  # all the other bytes, and where each run of them starts


def read_outline(data: bytes, route: Match, caller: Caller, aliases: dict[str, str]) -> Outline:
    spans, api = members(data, (0, len(data))), route.api
    if not api.carries(spans):
        raise UnreadableError("other_model")
    large = ("tools", api.system_field, api.history_field)
    fields = {key: parse(data[start:end]) for key, (start, end) in spans.items() if key not in large}
    for key, kinds in api.field_types.items():
        if fields.get(key) is not None:
            expect(fields[key], kinds)
    api, call = _read_call(fields, route, caller, aliases)
    if api.history_field not in spans:
        raise UnreadableError("wrong_shape")
    before, history_end = spans[api.history_field]
    holes = [(before, history_end)]

    def place(start: int) -> int:
        return start if start < before else start - len(data)

    def part(span: Span | None, *context: object) -> Part | None:
        if span is None or data.startswith(b"null", span[0]):
            return None
        holes.append(span)
        start, end = span
        return Part(place(start), end - start, (api, fingerprint(memoryview(data)[start:end], SEED), *context))

    tools = part(spans.get("tools"), api.forces_tool(fields.get("tool_choice")))
    system = part(spans.get(api.system_field)) if api.system_field else None
    edges = [0, *(edge for hole in sorted(holes) for edge in hole), len(data)]
    rest = [(data[start:end], place(start)) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return Outline(api, call, tools, system, before, len(data) - history_end, rest)


def _read_call(fields: Json, route: Match, caller: Caller, aliases: dict[str, str]) -> tuple[Api, Call]:
    """Return the dialect that the body is in, too."""
    api = route.api
    requested = (api.path_pattern and route.model) or fields.get("model") or route.model
    if not requested or len(requested) > MAX_NAME_LENGTH:
        raise UnreadableError("wrong_shape")
    model = identify(aliases.get(requested, requested))
    provider = route.provider or api.provider(model, route.path, caller.key_prefix)
    api = api.dialect(model, provider)

    parameters = {}
    salts = {
        "tools": f"{provider}\0{api.name}\0{model.name}\0".encode(errors="replace"),
        "system": b"",
        "messages": b"",
    }
    for name, level in api.parameters.items():
        if (value := fields.get(name)) is not None and value != api.parameter_defaults.get(name):
            parameters[name] = sha256(encode_sorted(value)).digest()[:SHORT_DIGEST_BYTES]
            salts[level] += name.encode() + parameters[name]
    if server_history := api.server_history(fields):  # the same words mean something else after another history
        salts["messages"] += encode_sorted(server_history)
    return api, Call(
        fields,
        requested,
        model,
        provider,
        api.cache_rules(model, provider, fields),
        parameters,
        (salts["tools"], salts["system"], salts["messages"]),
        bool(server_history),
        api.follow_ups_must_match(fields),
        session_in_body(fields),
        api.server_conversation(fields),
    )
