"""What a model's name says about its cache."""

import re
from functools import lru_cache

from .._model.models import CacheRules, Model

MAX_NAME_LENGTH = 2048  # the longest Bedrock ARN

_CLAUDE = re.compile(
    r"claude[-_ ](?:(\d)(?:[-.](\d))?-)?(opus|sonnet|haiku|fable|mythos)(?:[-_ ](\d)(?!\d)(?:[-.](\d)(?!\d))?)?"
)
_NAMED_AFTER = re.compile(r"distill|gguf|llama|qwen")  # open models often carry the name of the one that they copy
_OPENAI = re.compile(r"(?:(?:openrouter/)?openai/|azure/|ft:)?(gpt-\d.*|gpt-audio.*|chatgpt-.*|o\d(?:-.*)?|codex-.*)")
_GPT_VERSION = re.compile(r"gpt-(\d)\.?(\d*)")
_SNAPSHOT = re.compile(r"(?:-(?:\d{4}-\d\d-\d\d|\d{8}|\d{4}))?(?::.*|$)")

# Below version 5, by (line, major, minor). The rest take 1,024.
_CLAUDE_MINIMUMS = {
    ("opus", 4, 7): 2048,
    ("opus", 4, 6): 4096,
    ("opus", 4, 5): 4096,
    ("haiku", 4, 5): 4096,
    ("haiku", 3, 5): 2048,
    ("haiku", 3, 0): 2048,
    ("mythos", 0, 0): 2048,
}
_CLAUDE_READ_PRICES = {
    ("fable", 5, 1): 0.025,
    ("fable", 5, 2): 0.025,
    ("mythos", 5, 1): 0.025,
    ("mythos", 5, 2): 0.025,
    ("opus", 5, 5): 0.05,
    ("sonnet", 5, 5): 0.05,
}


@lru_cache(maxsize=512)
def identify(name: str) -> Model:
    lowered = name.lower()
    family = _SNAPSHOT.sub("", lowered.removeprefix("ft:").rpartition("/")[2])
    if _NAMED_AFTER.search(lowered):
        return Model(name, None, family)
    if claude := _CLAUDE.search(lowered):
        line, major, minor = claude[3], int(claude[1] or claude[4] or 0), int(claude[2] or claude[5] or 0)
        key = line, major, minor
        minimum = 512 if major >= 5 and key != ("sonnet", 5, 0) else _CLAUDE_MINIMUMS.get(key, 1024)
        rules = CacheRules("markers", minimum, read_price=_CLAUDE_READ_PRICES.get(key, 0.1))
        return Model(name, "anthropic", family, (major, minor), rules)
    if "claude" in lowered:
        return Model(name, "anthropic", family)
    if (hosted := _OPENAI.fullmatch(lowered)) or family == "computer-use-preview":
        gpt = hosted and _GPT_VERSION.match(hosted[1])
        return Model(name, "openai", family, (int(gpt[1]), int(gpt[2][:2] or 0)) if gpt else (0, 0))
    return Model(name, "google" if "gemini" in lowered else None, family)
