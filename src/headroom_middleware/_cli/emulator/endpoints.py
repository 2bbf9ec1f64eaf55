"""Which API a path belongs to, and what the path itself says about the request."""

import re
from dataclasses import dataclass
from urllib.parse import unquote

from .provider import Api

_PATHS: dict[Api, re.Pattern[str]] = {
    "anthropic_messages": re.compile(r"/v1/messages$"),
    "openai_chat": re.compile(r"(?:/deployments/(?P<deployment>[^/]+))?/chat/completions$"),
    "openai_responses": re.compile(r"/responses$"),
    "bedrock_invoke": re.compile(r"/model/(?P<model>.+)/invoke(?P<stream>-with-response-stream)?$"),
    "vertex_predict": re.compile(
        r"/publishers/anthropic/models/(?!count-tokens:)(?P<model>[^/]+):(?:rawPredict|(?P<stream>streamRawPredict))$"
    ),
    "bedrock_converse": re.compile(r"/model/(?P<model>.+)/converse(?P<stream>-stream)?$"),
    "gemini_generate": re.compile(r"/models/(?P<model>[^/]+):(?:generateContent|(?P<stream>streamGenerateContent))$"),
}


@dataclass(frozen=True, slots=True)
class Endpoint:
    api: Api
    model: str | None
    deployment: str | None  # Azure's stand-in for a model that the body leaves out
    streams: bool


def find_endpoint(path: str) -> Endpoint | None:
    for api, pattern in _PATHS.items():
        if found := pattern.search(unquote(path)):
            named = found.groupdict()
            return Endpoint(api, named.get("model"), named.get("deployment"), bool(named.get("stream")))
    return None
