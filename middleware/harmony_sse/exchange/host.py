"""Tells an engine from a gateway. Both may list the same models, but a gateway's chat route does work of its own."""

from __future__ import annotations

from starlette.routing import BaseRoute, Match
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
    path = scope["path"].removeprefix(scope.get("root_path", ""))
    for route in _routes_of(app, scope):
        if getattr(route, "path", None) == path:
            module: str = getattr(getattr(route, "endpoint", None), "__module__", "")
            return module.partition(".")[0] == engine.package
    return False


def lacks_route(app: ASGIApp, scope: Scope) -> bool:
    """Whether the app has a table of routes, and nothing in it for this request."""
    routes = _routes_of(app, scope)
    return bool(routes) and all(route.matches(scope)[0] is not Match.FULL for route in routes)


def _routes_of(app: ASGIApp, scope: Scope) -> list[BaseRoute]:
    if isinstance(app, Forwarder):
        return []
    host = app if hasattr(app, "routes") else scope.get("app")  # `add_middleware` gives us an inner layer
    routes = getattr(host, "routes", None)
    return [route for route in routes if isinstance(route, BaseRoute)] if isinstance(routes, list) else []
