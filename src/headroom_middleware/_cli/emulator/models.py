"""What differs between models. Prices are multiples of the model's plain input price."""

import re
from dataclasses import dataclass

Version = tuple[int, int]

# Both orders occur: claude-sonnet-4-5-20250929 and claude-3-5-haiku. A date is not a minor version.
_CLAUDE_FAMILY = re.compile(r"opus|sonnet|haiku|fable|mythos")
_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)")
_GPT_VERSION = re.compile(r"gpt-(\d)(?:\.(\d{1,2}))?(?!\d)")
_GEMINI_VERSION = re.compile(r"gemini-(\d)(?:\.(\d{1,2}))?(?!\d)")
_QUARTER_PRICE_READS = re.compile(r"gpt-4\.1|\bo3(?!-mini)|\bo4-mini")


@dataclass(frozen=True, slots=True)
class Terms:
    minimum_tokens: int
    read_price: float
    sells_hour: bool = True
    surcharges_writes: bool = True


def is_claude(model: str) -> bool:
    return "claude" in model.lower()


def is_nova(model: str) -> bool:
    return "amazon.nova" in model.lower()


def claude_version(model: str) -> Version | None:
    return _version(_CLAUDE_VERSION, model.lower())


def claude_terms(model: str) -> Terms:
    """A model newer than these rules gets its family's latest terms, and an unknown one the commonest."""
    name = model.lower()
    family = found[0] if (found := _CLAUDE_FAMILY.search(name)) else None
    version = claude_version(name) or (0, 0)
    match family:
        case "fable" | "mythos" if version >= (5, 1):
            return Terms(512, 0.025)
        case "opus" | "sonnet" if version >= (5, 5):
            return Terms(512, 0.05)
        case "opus" | "fable" | "mythos" | "haiku" if version >= (5, 0):
            return Terms(512, 0.1)
        case "opus" | "haiku" if version in ((4, 5), (4, 6)):
            return Terms(4096, 0.1)
        case "opus" if version == (4, 7):
            return Terms(2048, 0.1)
        case "haiku" | "mythos":
            return Terms(2048, 0.1)
        case _:
            return Terms(1024, 0.1)


def gpt_version(model: str) -> Version:
    return _version(_GPT_VERSION, model.lower()) or (0, 0)


def openai_terms(model: str) -> Terms:
    """Other vendors' models, which reach us in OpenAI's format, get OpenAI's smallest discount."""
    version = gpt_version(model)
    if version >= (6, 1):
        return Terms(1024, 0.05)
    if version >= (5, 0):
        return Terms(1024, 0.1)
    return Terms(1024, 0.25 if _QUARTER_PRICE_READS.search(model.lower()) else 0.5)


def gemini_version(model: str) -> Version:
    """A name without a version, such as gemini-flash-latest, counts as Gemini 3."""
    return _version(_GEMINI_VERSION, model.lower()) or (3, 0)


def gemini_terms(model: str) -> Terms | None:
    """None before Gemini 2.5, which brought implicit caching."""
    version = gemini_version(model)
    if version >= (4, 0):
        return Terms(4096, 0.05)
    if version >= (3, 0):
        return Terms(4096, 0.1)
    return Terms(2048, 0.1) if version >= (2, 5) else None


def _version(pattern: re.Pattern[str], name: str) -> Version | None:
    found = pattern.search(name)
    return (int(found[1]), int(found[2] or 0)) if found else None
