"""The settings that a replay tries, each in an arm of its own."""

from collections.abc import Mapping
from typing import Any, NamedTuple

_HOLD_SECONDS = 30

ARMS: dict[str, dict[str, Any]] = {
    "as_sent": {"mode": "observe"},
    "fixed": {"placement": "fixed"},
    "adaptive": {},
}


class Option(NamedTuple):
    """A setting that is off by default. Its arm has the setting's name."""

    value: object
    baseline: str  # the arm that differs in this setting alone


OPTIONS = {
    "split_text": Option(True, "adaptive"),
    "hold_cold": Option(_HOLD_SECONDS, "overlapping"),
    "client_markers": Option("complete", "adaptive"),
}
OPTION_ARMS: dict[str, dict[str, Any]] = {
    "overlapping": {},
    **{name: {name: option.value} for name, option in OPTIONS.items()},
}
OVERLAPPING_ARMS = ("overlapping", "hold_cold")  # here an answer takes time even if the log does not say how much


class Plan(NamedTuple):
    """What one replay was asked for."""

    aliases: Mapping[str, str]
    tries_options: bool
    assumed_wait: float

    @property
    def arms(self) -> dict[str, dict[str, Any]]:
        return ARMS | OPTION_ARMS if self.tries_options else ARMS
