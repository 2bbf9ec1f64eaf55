"""One file for each wire format: where its parts are, how it is marked, how it reports usage."""

from .._model.api import Api
from .anthropic import AnthropicMessages
from .bedrock import BedrockInvoke
from .chat import ChatCompletions
from .converse import BedrockConverse
from .gemini import GeminiGenerate
from .responses import Responses
from .vertex import VertexClaude

_FORMATS = (
    AnthropicMessages(),
    ChatCompletions(),
    Responses(),
    BedrockInvoke(),
    VertexClaude(),
    BedrockConverse(),
    GeminiGenerate(),
)
APIS: dict[str, Api] = {api.name: api for api in _FORMATS}
