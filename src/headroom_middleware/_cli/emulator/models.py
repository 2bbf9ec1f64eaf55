"""What differs between models. Prices are multiples of the model's plain input price."""

import re
from dataclasses import dataclass, replace

Version = tuple[int, int]

# Both orders occur: claude-sonnet-4-5-20250929 and claude-3-5-haiku. A date is not a minor version.
_CLAUDE_FAMILY = re.compile(r"opus|sonnet|haiku|fable|mythos")
_CLAUDE_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d{1,2})(?:[-.](\d{1,2}))?(?!\d)")
_GPT_VERSION = re.compile(r"gpt-(\d)(?:\.(\d{1,2}))?(?!\d)")
_GEMINI_VERSION = re.compile(r"gemini-(\d)(?:\.(\d{1,2}))?(?!\d)")
_QUARTER_PRICE_READS = re.compile(r"gpt-4\.1|\bo3(?!-mini)|\bo4-mini")
_EXTENDED_RETENTION = re.compile(r"(?<!openai\.)gpt-(?:4\.1|5)(?!.*-(?:mini|nano))")  # Bedrock's have none
_OTHER_VENDORS = re.compile(r"deepseek|grok|[a-z]stral|pixtral|qwen|glm|kimi|llama|gpt-oss")
_GEMINI_STEP_TOKENS = 1024  # not documented; recorded reads stop up to this far short of the shared text


@dataclass(frozen=True, slots=True)
class Terms:
    minimum_tokens: int
    read_price: float
    step_tokens: int = 128  # an automatic cache reads multiples of this
    sells_hour: bool = True
    surcharges_writes: bool = True
    tool_prompt_tokens: int = 0  # of the instructions that the provider adds to a request with tools


def is_claude(model: str) -> bool:
    return "claude" in model.lower()


def is_nova(model: str) -> bool:
    return "amazon.nova" in model.lower()


def claude_version(model: str) -> Version | None:
    return _version(_CLAUDE_VERSION, model.lower())


def claude_terms(model: str) -> Terms:
    """A model newer than these rules gets its family's latest terms, and an unknown one the commonest."""
    family, version = _claude_family(model), claude_version(model) or (0, 0)
    return replace(_claude_cache_terms(family, version), tool_prompt_tokens=_tool_prompt_tokens(family, version))


def drops_earlier_thinking(model: str) -> bool:
    """Whether a plain user turn takes the thinking before it out of the prompt."""
    version = claude_version(model)
    return version is not None and version < ((4, 5) if _claude_family(model) == "opus" else (4, 6))


def default_thinking(model: str) -> str:
    return (
        "adaptive" if _claude_family(model) != "haiku" and (claude_version(model) or (0, 0)) >= (5, 0) else "disabled"
    )


def default_effort(model: str) -> str:
    return "medium" if (_claude_family(model), claude_version(model)) == ("opus", (5, 5)) else "high"


def _claude_family(model: str) -> str | None:
    return found[0] if (found := _CLAUDE_FAMILY.search(model.lower())) else None


def _tool_prompt_tokens(family: str | None, version: Version) -> int:
    match family, version:
        case "opus", (4, 7):
            return 675
        case _, (4, 5) | (4, 6):
            return 496
        case "sonnet", _ if version >= (5, 0):
            return 354
        case _ if version >= (4, 8):
            return 286
        case "haiku", _:
            return 264
        case _:
            return 313


def _claude_cache_terms(family: str | None, version: Version) -> Terms:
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


def has_extended_retention(model: str) -> bool:
    return bool(_EXTENDED_RETENTION.search(model.lower()))


def is_other_vendors(model: str) -> bool:
    return bool(_OTHER_VENDORS.search(model.lower()))


def is_gemini(model: str) -> bool:
    return "gemini" in model.lower()


def openai_terms(model: str) -> Terms:
    """Other vendors' models, which reach us in OpenAI's format, get OpenAI's smallest discount."""
    version = gpt_version(model)
    if is_other_vendors(model):
        return Terms(128, 0.5)
    if version >= (6, 1):
        return Terms(1024, 0.05)
    if version >= (5, 0):
        return Terms(1024, 0.1, step_tokens=2048 if version == (5, 5) else 128)
    return Terms(1024, 0.25 if _QUARTER_PRICE_READS.search(model.lower()) else 0.5)


def gemini_version(model: str) -> Version:
    """A name without a version, such as gemini-flash-latest, counts as Gemini 3."""
    return _version(_GEMINI_VERSION, model.lower()) or (3, 0)


def gemini_terms(model: str) -> Terms | None:
    """None before Gemini 2.5, which brought implicit caching."""
    version = gemini_version(model)
    if version >= (4, 0):
        return Terms(4096, 0.05, _GEMINI_STEP_TOKENS)
    if version >= (3, 0):
        return Terms(4096, 0.1, _GEMINI_STEP_TOKENS)
    return Terms(2048, 0.1, _GEMINI_STEP_TOKENS) if version >= (2, 5) else None


def _version(pattern: re.Pattern[str], name: str) -> Version | None:
    found = pattern.search(name)
    return (int(found[1]), int(found[2] or 0)) if found else None
