"""Who is calling."""

import re
from collections.abc import Mapping

from msgspec import Struct

Headers = Mapping[str, str]  # by lower-case name

# Such as x-litellm-api-key, helicone-auth or cf-aig-authorization.
CREDENTIAL_HEADER = re.compile(r"(?:^|[-_])(?:api[-_]?key|subscription-key|auth|authorization|token|secret|cookie)$")


class Caller(Struct, gc=False):
    id: bytes  # a digest of the credential
    key_prefix: str  # which provider's key it is, if any's
    account: str  # the same for all who share one upstream cache
    affinity_id: bytes  # a digest of the credential in a provider's header, or of none
    name: str | None = None  # on spans


class Auth(Struct, frozen=True):
    mode: str
    proven: bool = False
    by_jwt: bool = False  # the guess that a gateway's own login can trip
