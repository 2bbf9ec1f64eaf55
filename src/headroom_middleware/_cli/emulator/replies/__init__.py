"""What the emulated provider answers, one module per wire format."""

from collections.abc import Callable

from ..provider import Api
from ..validation import Refused
from . import aws, bedrock, chat, converse, gemini, messages, responses
from .common import Call, Reply

# How each API answers, and how it refuses.
FORMATS: dict[Api, tuple[Callable[[Call], Reply], Callable[[Refused], Reply]]] = {
    "anthropic_messages": (messages.answer, messages.refuse),
    "vertex_predict": (messages.answer, messages.refuse),
    "bedrock_invoke": (bedrock.answer, aws.refuse),
    "bedrock_converse": (converse.answer, aws.refuse),
    "gemini_generate": (gemini.answer, gemini.refuse),
    "openai_chat": (chat.answer, chat.refuse),
    "openai_responses": (responses.answer, chat.refuse),
}
