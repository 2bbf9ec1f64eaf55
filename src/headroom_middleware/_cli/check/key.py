"""The user's API key: read from the environment, and kept out of whatever is printed."""

import os
import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from ..messages import Trouble
from .dialects import Dialect

_WORD = re.compile(r"""[^\s"']+""")
_TELLING_RUN = 8  # characters
_MASKED_END = 4  # providers echo a key as sk-...abcd


@dataclass(frozen=True)
class Key:
    variable: str  # where it came from, or where it was looked for
    secret: str = field(default="", repr=False)
    headers: dict[str, str] = field(default_factory=dict, repr=False)

    def hide(self, text: str) -> str:
        """Without any word that shows the key or a telling part of it."""
        if not self.secret:
            return text
        run = min(_TELLING_RUN, len(self.secret))
        parts = {self.secret[start : start + run] for start in range(len(self.secret) - run + 1)}
        parts |= {mask + self.secret[-_MASKED_END:] for mask in "*.…"}

        def shown(word: re.Match[str]) -> str:
            spellings = word[0], unquote(word[0]).replace("\\", "")
            return "[key]" if any(part in spelling for spelling in spellings for part in parts) else word[0]

        return _WORD.sub(shown, text)


def find_key(dialect: Dialect) -> Key:
    """A local server may need none."""
    for variable, header in dialect.keys.items():
        if secret := os.environ.get(variable, "").strip():
            if not (secret.isascii() and secret.isprintable() and _WORD.fullmatch(secret)):
                raise Trouble(f"{variable} holds a space, a quote or another character that no key has")
            return Key(variable, secret, {header.name: header.scheme + secret})
    return Key(next(iter(dialect.keys)))
