"""A prompt as a cache sees it: blocks in prefix order, each with a digest of everything up to its end."""

import hashlib
import json
import re
from dataclasses import dataclass

BYTES_PER_TOKEN = 4

# An image is billed by its pixels, up to about 1,600 tokens, however long its base64 is.
_ATTACHMENT_BYTES = 1600 * BYTES_PER_TOKEN
_LARGE_ATTACHMENT = re.compile(rb'(?:"data": "|"bytes": "|;base64,)[\w+/=-]{%d,}' % _ATTACHMENT_BYTES)


@dataclass(frozen=True, slots=True)
class Block:
    text: bytes
    prefix: bytes
    start: int  # tokens before this block
    end: int  # tokens up to and including it


class Prompt:
    def __init__(self, *settings: object) -> None:
        self.blocks: list[Block] = []
        self._chain = hashlib.sha256()
        self.depend_on(*settings)
        self.root = self._chain.digest()

    @property
    def tokens(self) -> int:
        return self.blocks[-1].end if self.blocks else 0

    @property
    def last(self) -> int:
        return len(self.blocks) - 1

    def depend_on(self, *settings: object) -> None:
        """Tie every later block to settings that cost no tokens."""
        self._chain.update(json.dumps(settings, sort_keys=True).encode())

    def append(self, role: object, content: object, hidden_tokens: int = 0) -> None:
        """Add a block, with the tokens that the provider puts before it. The order of its keys is part of it."""
        encoded = json.dumps([role, content], ensure_ascii=False).encode(errors="surrogatepass")
        text = _LARGE_ATTACHMENT.sub(_stand_in, encoded)
        self._chain.update(text)
        end = self.tokens + hidden_tokens + len(text) // BYTES_PER_TOKEN
        self.blocks.append(Block(text, self._chain.digest(), self.tokens, end))


def _stand_in(attachment: re.Match[bytes]) -> bytes:
    return hashlib.shake_128(attachment[0]).digest(_ATTACHMENT_BYTES)
