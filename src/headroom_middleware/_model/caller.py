"""Who is calling."""

from collections.abc import Mapping

from msgspec import Struct

Headers = Mapping[str, str]  # by lower-case name

CREDENTIAL_HEADERS = frozenset(
    {"authorization", "proxy-authorization", "cookie", "x-api-key", "api-key", "x-goog-api-key", "x-litellm-api-key"}
)


class Caller(Struct, gc=False):
    id: bytes  # a digest of the credential
    key_prefix: str  # which provider's key it is, if any's
    account: str  # the same for all who share one upstream cache


class Auth(Struct, frozen=True):
    mode: str
    proven: bool = False
    by_jwt: bool = False  # the guess that a gateway's own login can trip
