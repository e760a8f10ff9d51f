"""The gRPC service. Each call becomes one unstreamed request to the same ASGI app that serves HTTP."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from starlette.types import ASGIApp

from ..base.codec import Json, dumps, load_object
from ..base.errors import OwnFailure
from ..base.http import with_json_body
from ..base.upstream_errors import error_text_in, failure_in
from ..upstream.calls import fetch, local_scope
from . import convert

_Code = grpc.StatusCode
_CODE_OF = {
    400: _Code.INVALID_ARGUMENT, 401: _Code.UNAUTHENTICATED, 403: _Code.PERMISSION_DENIED, 404: _Code.NOT_FOUND,
    405: _Code.UNIMPLEMENTED, 408: _Code.DEADLINE_EXCEEDED, 409: _Code.ABORTED, 413: _Code.RESOURCE_EXHAUSTED,
    422: _Code.INVALID_ARGUMENT, 429: _Code.RESOURCE_EXHAUSTED, 499: _Code.CANCELLED, 501: _Code.UNIMPLEMENTED,
    502: _Code.UNAVAILABLE, 503: _Code.UNAVAILABLE, 504: _Code.DEADLINE_EXCEEDED,
}  # fmt: skip
_PASSED_ON = ("authorization", "x-request-id", "traceparent", "tracestate")
_MAX_MESSAGE_BYTES = 2**31 - 1  # gRPC holds the limit in an int32
_MAX_DETAILS = 600  # characters; they travel percent-encoded in a header of 8 KiB


@contextlib.asynccontextmanager
async def serving(app: ASGIApp, address: str, limit: int, stopping: asyncio.Event, grace: float) -> AsyncIterator[None]:
    """Serve until `stopping` is set. Open calls then get `grace` seconds."""
    server = _build_server(app, limit)
    checks = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    await checks.set(convert.SERVICE, health_pb2.HealthCheckResponse.SERVING)
    server.add_insecure_port(address)
    await server.start()

    async def stop() -> None:
        await stopping.wait()
        await checks.enter_graceful_shutdown()
        await server.stop(grace + 1)  # the relay cuts them first, with a clearer error

    stopper = asyncio.create_task(stop())
    try:
        yield
    finally:
        stopping.set()
        await stopper


def _build_server(app: ASGIApp, limit: int) -> grpc.aio.Server:
    size = min(limit, _MAX_MESSAGE_BYTES)
    options = [("grpc.max_receive_message_length", size), ("grpc.max_send_message_length", size)]
    chat = _method(app, "/v1/chat/completions", convert.ChatRequest, convert.chat_request, convert.chat_reply, limit)
    text = _method(app, "/v1/completions", convert.TextRequest, convert.text_request, convert.text_reply, limit)
    methods = {"CreateChatCompletion": chat, "CreateCompletion": text}
    server = grpc.aio.server(options=options)
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(convert.SERVICE, methods)])
    return server


def _method(
    app: ASGIApp, path: str, kind: Any, to_json: Callable[[Any], Json], from_json: Callable[[Json], Any], limit: int
) -> grpc.RpcMethodHandler[Any, Any]:
    # A deadline or a cancellation cancels this task, and with it the upstream request.
    async def call(data: bytes, context: Any) -> Any:
        metadata = context.invocation_metadata() or ()
        headers = [(key.encode(), value.encode()) for key, value in metadata if key in _PASSED_ON]
        try:
            body = dumps(to_json(kind.FromString(data)))
            scope = local_scope("POST", path, with_json_body(headers, len(body)))
            status, answer = await fetch(app, scope, body, limit)
            reply = load_object(answer) or {}
        except DecodeError:
            await context.abort(_Code.INVALID_ARGUMENT, "the request is not a valid protobuf message for this method")
        except OwnFailure as own:
            status = own.failure.status
            reply = own.failure.body()
        if status == 200 and reply.get("choices"):
            with contextlib.suppress(TypeError, ValueError):
                return from_json(reply)
        return await context.abort(_code(status, reply), _details(status, reply))

    return grpc.unary_unary_rpc_method_handler(call, None, lambda reply: reply.SerializeToString())


def _code(status: int, reply: Json) -> grpc.StatusCode:
    failure = failure_in(reply)
    if failure and failure.code == "limit_exceeded":
        return _Code.RESOURCE_EXHAUSTED
    return _CODE_OF.get(status, _Code.INTERNAL)


def _details(status: int, reply: Json) -> str:
    details = error_text_in(reply) or f"the upstream answered HTTP {status} with no usable reply"
    return details[:_MAX_DETAILS].encode(errors="replace").decode()
