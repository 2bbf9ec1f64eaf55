"""One file for each wire format: where its parts are, how it is marked, how it reports usage."""

from .._model.api import Api
from .anthropic import AnthropicMessages
from .bedrock import BedrockInvoke
from .chat import ChatCompletions
from .responses import Responses
from .vertex import VertexClaude

APIS: dict[str, Api] = {
    api.name: api for api in (AnthropicMessages(), ChatCompletions(), Responses(), BedrockInvoke(), VertexClaude())
}
