"""Prompts with a long shared part, in each format that can be split."""

from dataclasses import dataclass
from random import Random

from tests.support.bodies import CLAUDE, user
from tests.support.harness import CHAT, MESSAGES, RESPONSES

_WORDS = ["tea", "leaf", "water", "kettle", "steep", "pour", "cup", "warm", "green", "black", "morning", "slowly"]


def page(seed, lines=90):
    """Some 1,600 tokens by default, in lines that each end with a newline."""
    random = Random(seed)
    return "".join(" ".join(random.choices(_WORDS, k=12)) + "\n" for _ in range(lines))


RULES = page("rules")


def pieces(content):
    return [content] if isinstance(content, str) else [block["text"] for block in content if "text" in block]


@dataclass(frozen=True)
class Format:
    path: str
    model: str | None
    history: str = "messages"
    text_type: str | None = "text"

    def block(self, words):
        return {"type": self.text_type, "text": words} if self.text_type else {"text": words}

    def content(self, value):
        return [self.block(value)] if isinstance(value, str) and not self.text_type else value

    def body(self, system, messages=None, **fields):
        turns = [{**each, "content": self.content(each["content"])} for each in messages or [user("Hi")]]
        if self.path in (CHAT, RESPONSES):
            return {"model": self.model, self.history: [{"role": "system", "content": system}, *turns], **fields}
        body = {"system": self.content(system), "messages": turns}
        if self.model:
            return {"model": self.model, "max_tokens": 64, **body, **fields}
        return {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 64, **body} if self.text_type else body

    def contents(self, body):
        """Of the system prompt, and then of each message."""
        return [*([body["system"]] if "system" in body else []), *(each["content"] for each in body[self.history])]


_ON_BEDROCK = "/model/us.anthropic.claude-sonnet-4-5-20250929-v1:0"
ANTHROPIC = Format(MESSAGES, CLAUDE)
FORMATS = {
    "messages": ANTHROPIC,
    "claude_on_chat": Format(CHAT, CLAUDE),
    "claude_on_responses": Format(RESPONSES, CLAUDE, "input", "input_text"),
    "gpt_on_responses": Format(RESPONSES, "gpt-5.6", "input", "input_text"),
    "bedrock": Format(f"{_ON_BEDROCK}/invoke", None),
    "converse": Format(f"{_ON_BEDROCK}/converse", None, text_type=None),
}


def ask(front, system, messages=None, headers=None, after=10, **fields):
    return front.post(MESSAGES, ANTHROPIC.body(system, messages, **fields), headers, after=after)


def clocks(front, count=3, **how):
    """The last of some requests whose system prompt ends with a line that varies."""
    return [ask(front, f"{RULES}Request {number}", **how) for number in range(count)][-1]


def was_split(outcome):
    return "split_text" in outcome.result.edits
