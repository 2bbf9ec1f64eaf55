"""Whether anybody listens to a signal yet. The global provider may be set at any time."""

from collections.abc import Callable

# The API's own providers are placeholders that record nothing.
_API_MODULES = ("opentelemetry.trace", "opentelemetry.metrics")


class ProviderWatch:
    def __init__(self, given: object, get_global: Callable[[], object]) -> None:
        self._found = given is not None
        self._get_global = get_global

    def found(self) -> bool:
        if not self._found:
            self._found = not type(self._get_global()).__module__.startswith(_API_MODULES)
        return self._found
