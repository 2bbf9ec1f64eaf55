"""Claude on Vertex AI: the Messages body, with the model in the path."""

from .._model.models import Model
from .anthropic import AnthropicMessages


class VertexClaude(AnthropicMessages):
    name = "vertex_claude"
    path_endings = (":rawPredict", ":streamRawPredict")
    path_pattern = r"/publishers/anthropic/models/(?!count-tokens:)(?P<model>[^/:]+):(?:raw|streamRaw)Predict"
    stream_endings = (":streamRawPredict",)

    def provider(self, model: Model, path: str, key_prefix: str) -> str:
        return "gcp.vertex_ai"
