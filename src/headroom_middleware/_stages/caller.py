"""Who is calling: the credential, the upstream account whose cache it uses, and the conversation it names."""

import re
from hashlib import sha256
from urllib.parse import parse_qs

from .._model.caller import CREDENTIAL_HEADER, Caller, Headers
from .._model.prompt import Call
from .._model.settings import Settings

_PROVIDER_KEYS = ("sk-ant-", "sk-proj-", "sk-svcacct-", "sk-or-", "gsk_", "xai-", "AIza")
NO_CREDENTIAL = sha256().digest()[:12]
_SIGNING_KEY = re.compile(r"Credential=([^/,]+)")
_VERTEX_PROJECT = re.compile(r"/projects/([^/]+)/locations/")
_SESSION_HEADERS = (
    "x-session-id",
    "x-claude-code-session-id",
    "x-litellm-session-id",
    "session-id",
    "session_id",
    "thread-id",
    "conversation_id",
    "conversation-id",
    "helicone-session-id",
    "x-session-affinity",
)
_NAMES_A_SESSION = re.compile("session|thread-id|conversation|litellm-trace")


def identify(headers: Headers, settings: Settings, path: str = "") -> Caller:
    secret = _credential(headers)
    hashed = affinity_id = digest(secret)[:12]
    prefix = next(filter(secret.startswith, _PROVIDER_KEYS), "")
    if not secret:
        secret = _gateway_key(headers)
        hashed = digest(secret)[:12]
    name = _name(secret, hashed)
    scope = settings.cache_scope
    if callable(scope) and (named := scope(headers)) is not None:
        return Caller(hashed, prefix, f"named {named}", affinity_id, name)
    own_account = scope == "credential" or (scope != "gateway" and prefix)
    account = hashed.hex() if own_account else "gateway"
    if within := headers.get("anthropic-workspace-id") or _project(path):  # each has a cache of its own
        account += " " + digest(within)[:8].hex()
    return Caller(hashed, prefix, account, affinity_id, name)


def _project(path: str) -> str | None:
    found = _VERTEX_PROJECT.search(path) if "/projects/" in path else None
    return found[1] if found else None


def _gateway_key(headers: Headers) -> str:
    """A key in a header of the gateway's own. A cookie changes too often to name a caller."""
    names = sorted(name for name in headers if name != "cookie" and CREDENTIAL_HEADER.search(name))
    return headers[names[0]].removeprefix("Bearer ") if names else ""


def _credential(headers: Headers) -> str:
    authorization = headers.get("authorization", "")
    if authorization.startswith("AWS4-") and (key := _SIGNING_KEY.search(authorization)):
        return key[1]  # the rest changes with every request
    if authorization[:7].lower() == "bearer ":
        authorization = authorization[7:].strip()
    return headers.get("x-api-key") or headers.get("api-key") or authorization or headers.get("x-goog-api-key", "")


def session_id(headers: Headers, call: Call) -> str | None:
    # OpenRouter's field outranks any header.
    if (call.session and "session_id" in call.fields) or not _NAMES_A_SESSION.search("\n".join(headers)):
        return call.session
    vendors = (name for name in headers if name.startswith("x-") and name.endswith("-session-id"))
    named = map(headers.get, (*_SESSION_HEADERS, *(name for name in vendors if "parent" not in name)))
    return next(filter(None, named), call.session) or headers.get("x-litellm-trace-id") or None


def subagent_id(headers: Headers) -> str:
    return headers.get("x-claude-code-agent-id") or headers.get("thread-id", "")


def digest(*texts: str) -> bytes:
    return sha256("\0".join(texts).encode(errors="replace")).digest()


def caller_name(headers: Headers) -> str | None:
    """For a request that was passed on before it was identified."""
    secret = _credential(headers) or _gateway_key(headers)
    return _name(secret, digest(secret))


def _name(secret: str, hashed: bytes) -> str | None:
    """What an operator can work out from a key. A password is too easy to guess from its digest."""
    if not secret or secret.lower().startswith(("basic ", "digest ")):
        return None
    return hashed[:4].hex()


def with_query_key(headers: Headers, query: str, parameter: str) -> Headers:
    """Google takes its API key in the query string too."""
    keys = parse_qs(query).get(parameter)
    return {"x-goog-api-key": keys[0], **headers} if keys else headers
