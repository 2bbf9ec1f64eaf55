"""Read usage from a copy of the response's chunks. The chunks themselves are never held or changed."""

from collections.abc import Callable
from typing import Any

from ..._model.api import Api
from ..._model.usage import Usage
from .aws import AwsEventStream
from .document import JsonBody
from .encodings import DECODERS, PLAIN, Inflater
from .sse import EventStream


class Tap:
    def __init__(self, api: Api, content_type: str, encoding: str) -> None:
        usage = self.usage = Usage()

        def take(document: Any) -> None:
            if type(document) is dict:
                api.read_usage(document, usage)

        self._framing: AwsEventStream | EventStream | JsonBody
        if "event-stream" in content_type:
            self._framing = EventStream(take, api)
        elif "amazon.eventstream" in content_type:
            self._framing = AwsEventStream(take, api)
        else:
            self._framing = JsonBody(take, api)

        self.feed: Callable[[bytes], None] = self._framing.feed
        self._inflater: Inflater | None = None
        if encoding in DECODERS:
            self._inflater = Inflater(encoding, self._framing.feed)
            self.feed = self._inflater.feed
        elif encoding not in PLAIN:
            self.feed, usage.unreadable = ignore, "its encoding is not gzip, deflate, Brotli or Zstandard"

    def close(self) -> Usage:
        usage = self.usage
        if self._inflater:
            self._inflater.close()
            usage.unreadable = self._inflater.trouble
        self._framing.close()
        usage.unreadable = usage.unreadable or self._framing.trouble
        return usage


def ignore(chunk: bytes) -> None:
    """The tap of a response that we cannot read."""
