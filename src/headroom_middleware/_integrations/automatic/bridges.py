"""A WSGI application may run under an ASGI one. Tell its middleware when one outside already has the request."""

from functools import partial, wraps
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

from ..._exchange import ACTIVE_KEY

# Each has a `build_environ` that takes the scope: as a function of the module, or as a method of this class.
_BRIDGES = {"a2wsgi.wsgi": None, "asgiref.wsgi": "WsgiToAsgiInstance", "starlette.middleware.wsgi": None}


def carry_mark_over_bridges() -> None:
    for module, class_name in _BRIDGES.items():
        register_post_import_hook(partial(_patch, class_name), module)


def _patch(class_name: str | None, module: ModuleType) -> None:
    owner: Any = getattr(module, class_name, None) if class_name else module
    original = getattr(owner, "build_environ", None)
    if original is None:  # a version that we do not know, whose import must not fail for it
        return

    @wraps(original)
    def build_environ(*args: Any, **kwargs: Any) -> Any:
        environ = original(*args, **kwargs)
        if any(isinstance(scope, dict) and ACTIVE_KEY in scope for scope in args):
            environ[ACTIVE_KEY] = True
        return environ

    owner.build_environ = build_environ
