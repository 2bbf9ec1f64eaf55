"""Whether an error shows that a content filter spoke, or that the model ran. Neither may be tried again."""

import re
from itertools import islice

from .reading import ErrorText


def _any_of(*patterns: str) -> re.Pattern[str]:
    """For lower-case text. A space stands for any way to join two words, as in `content_filter` or `ContentFilter`."""
    return re.compile("|".join(patterns).replace(" ", "[ _-]?"))


# Only a filter says these, unless they are quoted from the request.
_VERDICT = _any_of(
    r"content (?:filter|policy|management|moderation|safety|exists risk)",
    r"(?:prohibited|inappropriate|harmful|unsafe|sensitive|offensive) (?:content|word|generation|text)",
    r"(?:usage|safety|acceptable use|cyber|bio) (?:polic|guideline|system|filter|violation|check|reason)",
    r"(?:by|violated) (?:the |a )?(?:guardrail|moderation)|guardrail (?:interven|violat|trigger|block)",
    r"prompt (?:injection|shield|attack)|responsible ai|data inspection|model armor|filter matched",
    r"flagged (?:as|by|for)|considered high risk|new sensitive",
    r"敏感(?:词|詞|内容|內容|信息)|内容(?:安全|审核|审查|过滤|违规)|违禁",
)
# A filter says these, but so may a validator that lists its fields, or a rule against unknown ones.
_MENTION = _any_of(
    r"guardrail|moderation|flagged|jailbreak|censorship|toxicity|profanity|invalid_prompt|\b(?:banned|pii|dlp)\b",
    r"(?:policy|security|guard) violation|violat\w+ (?:\w+\W){0,3}(?:polic|guideline|terms)|safety setting",
    r"blocked (?:by|due to|for|under)|(?:prompt|content|request|input|output|response) (?:was |is |has been )?blocked",
    r"(?:violations?|attack|threat|secrets?) detected|(?:allow|deny) pattern|hooks? failed|judge rejected",
    r"违规|不安全|コンテンツ フィルタ|ポリシー.?違反|不適切|콘텐츠 (?:필터|정책)|부적절",
    r"inhalts(?:filter|richtlinie)|(?:filtr|pol[ií]ti)\w+ de conte[nú]|mod[eé]ra(?:tion|ci[oó]n|ção)|модераци",
)
# A verdict, unlike a list of the guardrails that ran.
_FILTER_KEYS = _any_of(
    r"(?:is )?(?:filtered|flagged|blocked$)|block reason|guardrail (?:name|action|response)|(?:in|out)put sensitive$"
)
_ABOUT_THE_FORM = _any_of(
    r"prompt caching|invalid union|invalid responses api request|extra (?:inputs|fields|forbidden)|extraneous key",
    r"(?:unknown|unrecognized|unsupported|unexpected) (?:param|field|key|name|propert|request argument)",
)
_CONTEXT = 8  # characters beside a phrase that the request must have too, for it to count as quoted
_MAX_QUOTES = 8  # each is sought in the whole request

# Counts that a provider gives only for work done, and output that only a model can have made.
_COUNT = r"(?:input|output|prompt|completion|candidates|total)_?token(?:s|_?count)"
_COUNT_KEYS = re.compile(_COUNT)
_OUTPUT_KEYS = _any_of(r"failed generation|(?:finish|stop) reason")
_OUTPUT_IN_TEXT = _any_of(
    r"failed_generation|tool_use_failed|json_validate_failed|output_parse_failed",
    r"model produced invalid",
    rf"""["']{_COUNT}\\*["']:\s*[1-9]""",  # in a document that was cut short, or is quoted in a sentence
)


def filter_spoke(error: ErrorText, request: bytes, model: str, *, names_an_edit: bool) -> bool:
    if any(each.value and _FILTER_KEYS.match(each.key.lower()) for each in error.members):
        return True
    text = error.text.lower()
    if names_an_edit or _ABOUT_THE_FORM.search(text):
        # To take this for a filter would fail every request like it, so it takes a verdict in the error's own words.
        as_written = error.text if len(error.text) == len(text) else text
        return any(not _is_quoted(as_written, each, request) for each in islice(_VERDICT.finditer(text), _MAX_QUOTES))
    if _MENTION.search(model.lower()) or _VERDICT.search(model.lower()):
        text = re.sub(rf"(?<![\w-]){re.escape(model.lower())}(?![\w-])", " ", text)
    return bool(_VERDICT.search(text) or _MENTION.search(text))


def _is_quoted(text: str, phrase: re.Match[str], request: bytes) -> bool:
    start, end = phrase.span()
    with_context = text[max(start - _CONTEXT, 0) : end], text[start : end + _CONTEXT]
    return any(len(each) == end - start + _CONTEXT and each.encode() in request for each in with_context)


def model_ran(error: ErrorText) -> bool:
    for member in error.members:
        key = member.key.lower()
        counts_tokens = not isinstance(member.value, str) and _COUNT_KEYS.fullmatch(key)
        if member.value and (counts_tokens or _OUTPUT_KEYS.fullmatch(key)):
            return True
    return bool(_OUTPUT_IN_TEXT.search(error.text.lower()))
