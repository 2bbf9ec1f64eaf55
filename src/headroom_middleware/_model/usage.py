"""Token counts as a provider reports them."""

from typing import Any

from msgspec import Struct

_MAX_COUNT = 2**53
_MAX_LABEL = 256


class Usage(Struct, gc=False):
    """None means not reported, which is not zero."""

    input: int | None = None  # cache reads and writes included
    uncached: int | None = None  # where the provider reports this instead of the total
    output: int | None = None
    read: int | None = None
    write: int | None = None
    short_write: int | None = None
    long_write: int | None = None
    several_passes: bool = False  # server-side tools ran, so the counts exceed the prompt that was sent
    response_id: str | None = None
    response_model: str | None = None
    finish_reasons: list[str] | None = None
    diagnostic: str | None = None
    error: str | None = None  # the type of an error that came under a 2xx status

    @property
    def inconsistent(self) -> bool:
        cached, by_lifetime = (self.read or 0) + (self.write or 0), (self.short_write or 0) + (self.long_write or 0)
        return (self.input is not None and cached > self.input) or (self.write is not None and by_lifetime > self.write)

    def count(self, reported: dict[str, Any], names: dict[str, str]) -> None:
        """`names` maps the provider's to ours. A later count replaces an earlier one, unless it is null or nonsense."""
        for theirs, ours in names.items():
            if type(value := reported.get(theirs)) is int and 0 <= value < _MAX_COUNT:
                setattr(self, ours, value)

    def describe(self, response: dict[str, Any]) -> None:
        if (name := response.get("id")) and type(name) is str:
            self.response_id = name[:_MAX_LABEL]
        if (model := response.get("model")) and type(model) is str:
            self.response_model = model[:_MAX_LABEL]

    def diagnosed(self, reason: Any) -> None:
        if reason and type(reason) is str:
            self.diagnostic = reason[:_MAX_LABEL]

    def finished(self, *reasons: Any) -> None:
        if named := [reason[:_MAX_LABEL] for reason in reasons if type(reason) is str]:
            self.finish_reasons = named
