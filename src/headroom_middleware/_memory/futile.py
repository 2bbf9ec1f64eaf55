"""The errors for which a second try has been of no use. Each caller's are its own."""

from cachetools import LRUCache
from msgspec import Struct

from .._model.errors import ErrorKind
from .._model.request import Request

_REMEMBERED_FOR = 300.0
_KINDS = 8  # for each caller, route and model
_CALLERS = 1024


class _Futile(Struct, gc=False):
    kind: ErrorKind
    until: float
    varies: bool = False  # it has come in two wordings, so a third is the same error too


class FutileRetries:
    """Local to the process. Not thread-safe."""

    def __init__(self) -> None:
        self._alike: LRUCache[bytes, list[_Futile]] = LRUCache(_CALLERS)
        self._unlike_until: LRUCache[bytes, float] = LRUCache(_CALLERS)

    def includes(self, request: Request, kind: ErrorKind) -> bool:
        return any(each.kind == kind or (each.varies and each.kind.is_like(kind)) for each in self._current(request))

    def failed_alike(self, request: Request, kind: ErrorKind) -> None:
        """The original got the same error, so that is not ours."""
        known = self._current(request)
        varies = any(each.kind != kind and each.kind.is_like(kind) for each in known)
        self._alike[request.caller_on_route] = [
            _Futile(kind, request.now + _REMEMBERED_FOR, varies),
            *known[: _KINDS - 1],
        ]

    def failed_otherwise(self, request: Request) -> bool:
        """The original failed too, with another error. Return whether that has happened before, lately."""
        key = request.caller_on_route
        again = request.now < self._unlike_until.get(key, request.now)
        self._unlike_until[key] = request.now + _REMEMBERED_FOR
        return again

    def _current(self, request: Request) -> list[_Futile]:
        return [each for each in self._alike.get(request.caller_on_route, ()) if request.now < each.until]
