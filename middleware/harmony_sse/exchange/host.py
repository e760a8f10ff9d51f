"""Tells an engine from a gateway. Both may list the same models, but a gateway's chat route does work of its own."""

from __future__ import annotations

from starlette.types import ASGIApp, Scope

from ..engines import Engine


class Forwarder:
    """The base of an app that only passes requests on, as the proxy does."""


def is_next_to_engine(app: ASGIApp, scope: Scope, engine: Engine) -> bool:
    """Whether the app is a forwarder, or serves this path with the engine's own code."""
    if isinstance(app, Forwarder):
        return True
    if not engine.package:
        return False
    host = app if hasattr(app, "routes") else scope.get("app")  # `add_middleware` gives us an inner layer
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    for route in getattr(host, "routes", ()):
        if getattr(route, "path", None) == path:
            module: str = getattr(getattr(route, "endpoint", None), "__module__", "")
            return module.partition(".")[0] == engine.package
    return False
