"""Small builders of request bodies."""

MARK = {"type": "ephemeral"}
MARK_1H = {"type": "ephemeral", "ttl": "1h"}
POINT = {"cachePoint": {"type": "default"}}
POINT_1H = {"cachePoint": {"type": "default", "ttl": "1h"}}
BREAKPOINT = {"mode": "explicit"}


def words(tokens, word="one"):
    """About this many tokens, for a three-letter word."""
    return f"{word} " * tokens


def text(value, marker=None):
    return {"type": "text", "text": value} | ({"cache_control": marker} if marker else {})


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def claude(*messages, model="claude-sonnet-4-5", **fields):
    return {"model": model, "max_tokens": 16, "messages": list(messages), **fields}


def chat(*messages, model="gpt-5", **fields):
    return {"model": model, "messages": list(messages), **fields}


def function(name, properties=("a", "b")):
    parameters = {"type": "object", "properties": {field: {"type": "string"} for field in properties}}
    return {"type": "function", "function": {"name": name, "description": words(600), "parameters": parameters}}
