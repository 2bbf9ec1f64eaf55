"""The settings, with their defaults and what each may be."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta

from .caller import Headers

Mode = Literal["active", "observe"]
SchemaOrder = Literal["all", "keep_properties", "off"]
Placement = Literal["adaptive", "fixed", "off"]
MaxTtl = Literal["5m", "1h"]
CacheKey = Literal["auto", "always", "off"]
AuthMode = Literal["payg", "oauth", "subscription"]
CacheScope = Literal["gateway", "credential"]


def _plain(default: Any, kind: Any, expected: str, *, or_callable: bool = False) -> Any:
    """A setting that the environment can give too."""
    return field(default=default, metadata={"kind": kind, "expected": expected, "or_callable": or_callable})


def _choice(default: str | None, kind: Any, *, or_callable: bool = False) -> Any:
    expected = "one of " + ", ".join(map(repr, kind.__args__)) + (", or a callable" if or_callable else "")
    return _plain(default, kind | None if default is None else kind, expected, or_callable=or_callable)


@dataclass(frozen=True, slots=True, repr=False)  # no repr: the store's URL may hold a password
class Settings:
    mode: Mode = _choice("active", Mode)
    sort_tools: bool = _plain(True, bool, "true or false")
    sort_schemas: SchemaOrder = _choice("all", SchemaOrder)
    placement: Placement = _choice("adaptive", Placement)
    stable_history: int = _plain(2, Annotated[int, Meta(ge=0)], "a whole number, 0 or more")
    max_ttl: MaxTtl = _choice("1h", MaxTtl)
    respell_strings: bool = _plain(True, bool, "true or false")
    cache_key: CacheKey = _choice("auto", CacheKey)
    retry_refused: bool = _plain(True, bool, "true or false")
    auth_mode: AuthMode | Callable[[Headers], str | None] | None = _choice(None, AuthMode, or_callable=True)
    cache_scope: CacheScope | Callable[[Headers], str | None] | None = _choice(None, CacheScope, or_callable=True)
    routes: Sequence[Any] = ()
    model_aliases: Mapping[str, str] | None = _plain(None, dict[str, str] | None, "a mapping of names to names")
    holdout: float = _plain(0.0, Annotated[float, Meta(ge=0, le=1)], "a share from 0 to 1")
    store: str | None = _plain(None, Annotated[str, Meta(pattern="^rediss?://")] | None, "a redis:// or rediss:// URL")
    store_timeout: float = _plain(0.025, Annotated[float, Meta(gt=0, le=60)], "seconds, above 0 and at most 60")
    max_body_bytes: int = _plain(64 * 2**20, Annotated[int, Meta(gt=0)], "a whole number of bytes, above 0")
    tracer_provider: Any = None
    meter_provider: Any = None
    clock: Callable[[], float] = time.time
