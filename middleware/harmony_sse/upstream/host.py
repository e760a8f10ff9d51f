"""What can be seen of the app that the middleware is mounted in: its routes, and whose code serves them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

from starlette import routing
from starlette.applications import Starlette
from starlette.middleware.exceptions import ExceptionMiddleware
from starlette.types import ASGIApp, Scope

from ..base.http import header
from ..engines import Engine
from ..request.routing import Mount
from .calls import Scopes

_FRAMEWORKS = frozenset(("starlette", "fastapi", "harmony_sse"))
_MAX_LAYERS = 64
_MAX_PATHS = 256


class Forwarder:
    """The base of an app that only passes requests on, as the proxy does. Nothing is mounted in it."""


class Served(Enum):
    BY_NAME = auto()  # or the app has no table of routes, and is taken to serve them all
    BY_WILDCARD = auto()
    NOT = auto()


class _Way(NamedTuple):
    """What a request passes between the middleware and its endpoint."""

    served: Served
    packages: frozenset[str] = frozenset()  # whose code runs on the way, the endpoint's too
    endpoint: str = ""  # its package


class Host:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._ways: dict[tuple[str, str, bytes], _Way] = {}

    @property
    def is_mounted(self) -> bool:
        return not isinstance(self._app, Forwarder)

    def served(self, scope: Scope) -> Served:
        return self._way(scope).served if self.is_mounted else Served.BY_NAME

    def mount(self, scopes: Scopes, route: str, engine: Engine, *, is_named: bool) -> Mount:
        """For a request to that route. `is_named`: the operator has named the engine, and so ruled out a guardrail."""
        if not self.is_mounted:
            return Mount()
        way = self._way(scopes.beside(route))
        completions = self._way(scopes.beside(engine.raw_route)).served
        is_all_the_engines = way.endpoint in engine.packages and way.packages <= _FRAMEWORKS.union(engine.packages)
        may_have_guardrail = not (is_named or is_all_the_engines)
        # A wildcard passes on what the host has not thought of, and so has not guarded.
        is_unguarded = may_have_guardrail and completions is Served.BY_WILDCARD
        return Mount(may_have_guardrail, way.served is not Served.NOT, completions is not Served.NOT, not is_unguarded)

    def _way(self, scope: Scope) -> _Way:
        key = (scope["path"], scope.get("root_path", ""), header(scope["headers"], b"host"))
        if key not in self._ways:
            if len(self._ways) >= _MAX_PATHS:
                self._ways.clear()
            self._ways[key] = self._find_way(dict(scope))
        return self._ways[key]

    def _find_way(self, scope: Scope) -> _Way:
        layers = list(_layers_from(self._app))
        if isinstance(layers[-1], routing.Router):
            return _way_through(layers, scope)
        router = getattr(scope.get("app"), "router", None) if _is_before_routing(scope) else None
        if isinstance(router, routing.Router):
            return _way_through([*layers, router], scope)  # a layer does not show what it wraps
        return _Way(Served.BY_NAME)


def is_inner_layers(app: ASGIApp) -> bool:
    """Whether it is what `add_middleware` gives a middleware: the layers of a Starlette app further in."""
    return any(isinstance(layer, ExceptionMiddleware) for layer in _layers_from(app))


def _is_before_routing(scope: Scope) -> bool:
    """Whether the request is in the layers of `scope["app"]`, and has not been routed by it."""
    return "router" not in scope or scope.get("endpoint") is scope.get("app")


def _layers_from(app: Any) -> Iterator[Any]:
    """Up to a router, or to the first layer that does not show what it wraps."""
    for _ in range(_MAX_LAYERS):
        yield app
        if isinstance(app, routing.Router):
            return
        if isinstance(app, Starlette):
            for layer in app.user_middleware:
                yield from filter(None, (layer.cls, layer.kwargs.get("dispatch")))
        app = app.router if isinstance(app, Starlette) else getattr(app, "app", None)
        if app is None:
            return


def _way_through(layers: list[Any], scope: Scope) -> _Way:
    """The last of the layers is a router."""
    for route in _routes_of(layers[-1]):
        match, changes = route.matches(scope)
        if match is not routing.Match.FULL:
            continue
        if isinstance(getattr(route, "original_route", route), routing.Mount | routing.Host):
            inner = list(_layers_from(route.app))
            has_a_table = isinstance(inner[-1], routing.Router) and len(layers) < _MAX_LAYERS
            return _way_through(layers + inner, {**scope, **changes}) if has_a_table else _Way(Served.BY_WILDCARD)
        is_named = _last_segment(getattr(route, "path", None) or "") == _last_segment(scope["path"])
        endpoint = _packages_of(getattr(route, "endpoint", None))
        packages = frozenset(package for layer in layers for package in _packages_of(layer)).union(endpoint)
        return _Way(Served.BY_NAME if is_named else Served.BY_WILDCARD, packages, endpoint[-1])
    return _Way(Served.NOT)


def _routes_of(router: routing.Router) -> Iterable[Any]:
    """Newer releases of FastAPI keep the routes of an included router behind one entry."""
    unfold = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", list)
    routes: Iterable[Any] = unfold(router.routes)
    return routes


def _last_segment(path: str) -> str:
    return path.rstrip("/").rpartition("/")[2]


def _packages_of(code: Any) -> list[str]:
    """Its own package, and then those of the functions that it runs."""
    inner = None if isinstance(code, type) else _function_run_by(code)
    module = getattr(code, "__module__", None)
    if hasattr(code, "__wrapped__"):  # such a wrapper has taken the name of the function's module
        module = getattr(code, "__globals__", {}).get("__name__")
    package = str(module).partition(".")[0]
    return [package, *_packages_of(inner)] if inner else [package]


def _function_run_by(wrapper: Any) -> Any:
    found = (getattr(wrapper, name, None) for name in ("__wrapped__", "dispatch_func", "dispatch"))
    return next(filter(callable, found), None)
