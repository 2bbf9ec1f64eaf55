"""Claude on Bedrock's InvokeModel: the Messages body, with the model in the path."""

import re
from collections.abc import Mapping

from .._model.json import Json, child
from .._model.models import Model
from .._model.usage import Usage
from .anthropic import AnthropicMessages

_METRICS = {
    "inputTokenCount": "uncached",
    "outputTokenCount": "output",
    "cacheReadInputTokenCount": "read",
    "cacheWriteInputTokenCount": "write",
}


class BedrockInvoke(AnthropicMessages):
    name = "bedrock_invoke"
    path_endings = ("/invoke", "/invoke-with-response-stream")
    path_pattern = r"/model/(?P<model>.{1,2048})/invoke(?:-with-response-stream)?"
    top_level_marker = False
    usage_hint = re.compile(rb'"usage"|invocationMetrics"')

    def carries(self, spans: Mapping[str, object]) -> bool:
        # Judged by the body, since an inference profile's ARN does not name its model.
        return "anthropic_version" in spans and "messages" in spans

    def provider(self, model: Model, path: str, key_prefix: str) -> str:
        return "aws.bedrock"

    def read_usage(self, document: Json, usage: Usage) -> None:
        # Claude's own events say more; Bedrock's closing metrics fill what they left out.
        missing = {theirs: ours for theirs, ours in _METRICS.items() if getattr(usage, ours) is None}
        usage.count(child(document, "amazon-bedrock-invocationMetrics"), missing)
        super().read_usage(document, usage)
