"""The records by which a request finds the earlier ones that it resembles. Their JSON form is the Redis format."""

from typing import Annotated

from msgspec import Meta, Struct, field

Size = Annotated[int, Meta(ge=0)]
Name = Annotated[str, Meta(pattern="^[0-9a-f]{0,32}$")]  # of an application


class Template(Struct, gc=False, omit_defaults=True):
    """The tools and system prompt of one request. Digests and pieces are packed, four bytes to each."""

    sent_at: float = field(name="seen")
    application: Name
    since: float  # when the application got its name
    model: bytes
    system: bytes
    pieces: bytes = b""  # of the system prompt
    gist: bytes | None = None  # where it differs from those
    gist_size: Size = 0
    tool_names: bytes = b""
    tool_contents: bytes = b""
    tools_forwarded: bytes = b""
    tools_sorted: bytes = b""
    tool_pieces: bytes = b""  # only where the tools had changed
    parameters: bytes = b""
    circumstances: bytes = b""
    repeated: Size = 0  # how many of its bytes had been sent before
    strays: Size = 0  # how many requests in a row each shared only a part with the one before
    adopted: bool = False  # that alone gave it its application


class Sketch(Struct, gc=False, omit_defaults=True):
    """The history of one request."""

    sent_at: float = field(name="seen")
    application: Name
    model: bytes
    messages: bytes  # a short digest for each
    repeated: Size = 0
    pieces: dict[int, bytes] = {}  # of the messages that were new, by their place among those digests
