"""Mounted, the middleware answers on no path that the host does not serve."""

import anyio
import pytest
from fastapi import APIRouter, FastAPI
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

from harmony_sse import HarmonyMiddleware
from tests.support.harness import CHAT, RESPONSES, Upstream, post, request_with, stream
from tests.support.messages import MESSAGES

REQUESTS = {
    MESSAGES: request_with({"max_tokens": 9}),
    f"{MESSAGES}/count_tokens": request_with(),
    RESPONSES: request_with({"messages": None, "input": "Go.", "store": False}),
}
PATHS = pytest.mark.parametrize("path", REQUESTS)


async def not_found(_=None):
    return Response(status_code=404)


def hiding(app):
    return lambda scope, receive, send: app(scope, receive, send)


def chat_and(*routes):
    upstream = Upstream([stream("Hi")])
    return upstream, [Route(CHAT, upstream), *routes]


def added(routes, *layers, kind=Starlette, **settings):
    app = kind(routes=routes)
    for layer in layers:
        app.add_middleware(layer)
    app.add_middleware(HarmonyMiddleware, **settings)
    return app


HOSTS = {
    "added": added,
    "FastAPI": lambda routes: added(routes, kind=FastAPI),
    "over a layer that hides its app": lambda routes: added(routes, hiding),
    "wrapped": lambda routes: HarmonyMiddleware(Starlette(routes=routes)),
    "in a sub-application": lambda routes: added([Mount("", Starlette(routes=routes))]),
}


@PATHS
@pytest.mark.parametrize("host", HOSTS)
@pytest.mark.parametrize("others", [[], [Route("/{rest:path}", not_found, methods=["POST"])]], ids=["", "wildcard"])
def test_a_path_that_was_a_404_stays_one(path, host, others):
    upstream, routes = chat_and(*others)
    assert anyio.run(post, HOSTS[host](routes), REQUESTS[path], path).status == 404
    assert upstream.requests == []


@PATHS
@pytest.mark.parametrize("host", HOSTS)
def test_a_route_that_the_host_serves_is_bridged(path, host):
    _, routes = chat_and(Route(path, not_found, methods=["POST"]))
    assert anyio.run(post, HOSTS[host](routes), REQUESTS[path], path).status == 200


def test_a_route_from_an_included_router_is_bridged():
    router = APIRouter(prefix="/v1")
    router.post("/messages")(not_found)
    app = added(chat_and()[1], kind=FastAPI)
    app.include_router(router)
    assert [anyio.run(post, app, REQUESTS[path], path).status for path in (MESSAGES, RESPONSES)] == [200, 404]


@PATHS
def test_the_setting_bridge_adds_the_route(path):
    app = added(chat_and()[1], messages="bridge", responses="bridge")
    assert anyio.run(post, app, REQUESTS[path], path).status == 200


def test_an_app_with_no_table_serves_every_route_even_inside_one_that_has():
    app = Starlette(routes=[Mount("/llm", HarmonyMiddleware(Upstream([stream("Hi")])))])
    assert anyio.run(post, app, REQUESTS[MESSAGES], f"/llm{MESSAGES}").status == 200
