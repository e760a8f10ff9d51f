"""`harmony-sse replay`: a saved response through the real middleware, with nothing generated again."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from typing import BinaryIO

import anyio
from rich.console import Console
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from ..base.codec import Json, as_text, dumps
from ..base.sse import DONE
from ..exchange.library import is_local
from ..exchange.messages import fetch, local_scope, with_json_body
from ..middleware import HarmonyMiddleware
from ..repairs import Report
from ..settings import Settings
from .display import comparison
from .pasted import Pasted, Unreadable, read_pasted
from .seen import assemble

_SETTINGS = Settings(engine="generic", retries=0, metrics=False)
_MAX_REPAIRED_BYTES = 1 << 32


def run(file: BinaryIO, tools: list[str] | None, as_json: bool) -> None:
    """`tools`: None where none were offered; empty where some were, but their names are not known."""
    data = file.read(_SETTINGS.max_body_bytes + 1)
    if len(data) > _SETTINGS.max_body_bytes:
        raise Unreadable(f"the input is larger than {_SETTINGS.max_body_bytes} bytes")
    pasted = read_pasted(data)
    body = _body_of(pasted)
    reports: list[Report] = []
    before = assemble(body)
    after = assemble(anyio.run(_repair, pasted, body, tools, reports))
    repairs = [repair.value for report in reports for repair in report.repairs]
    if as_json:
        print(json.dumps({"input": pasted.form, "before": asdict(before), "after": asdict(after), "repairs": repairs}))
        return
    console = Console()
    console.print(comparison(f"Replayed as {pasted.form}", before, after, repairs))
    has_answer = after.content or after.tool_calls
    ran_out_of_tokens = after.finish_reason in ("length", "incomplete")
    if not has_answer and not ran_out_of_tokens:
        console.print("The turn has no answer. In a server, the middleware would go on to tap, resume or retry it.")


def _body_of(pasted: Pasted) -> bytes:
    if pasted.form == "sse":
        events = (b"data: %b\n\n" % json.dumps(payload).encode() for payload in pasted.payloads)
        return b"".join(events) + (DONE if pasted.done else b"")
    if pasted.form == "json":
        return json.dumps(pasted.payloads[0]).encode()
    choice = {"index": 0, "message": {"role": "assistant", "content": pasted.text}}
    return dumps({"choices": [choice]})


async def _repair(pasted: Pasted, body: bytes, tools: list[str] | None, reports: list[Report]) -> bytes:
    settings = replace(_SETTINGS, engine=_engine_for(body), on_repair=reports.append)
    middleware = HarmonyMiddleware(_upstream_for(pasted, body), settings)
    request = dumps(_request_for(pasted, tools))
    scope = local_scope("POST", _path_for(pasted), with_json_body([], len(request)))
    _, repaired = await fetch(middleware, scope, request, _MAX_REPAIRED_BYTES)
    return repaired


def _engine_for(body: bytes) -> str:
    """Saved token ids are worth a tap, where that needs no download."""
    if b'"completion_token_ids": [' in body:
        engine = "dynamo"
    elif b'"token_ids": [' in body:
        engine = "vllm"
    else:
        return "generic"
    return engine if is_local() else "generic"


def _upstream_for(pasted: Pasted, body: bytes) -> ASGIApp:
    """An app that answers every POST with the saved response."""
    is_error_body = pasted.form == "json" and pasted.payloads[0].get("error")
    status = 500 if is_error_body and pasted.status == 200 else pasted.status
    media_type = "text/event-stream" if pasted.form == "sse" else "application/json"

    async def upstream(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST":
            response = Response(body, status, media_type=media_type)
        else:
            response = Response(status_code=404)
        await response(scope, receive, send)

    return upstream


def _request_for(pasted: Pasted, tools: list[str] | None) -> Json:
    request: Json = {"model": "gpt-oss", "stream": pasted.form == "sse"}
    if tools is not None:
        names = tools or [""]
        request["tools"] = [{"type": "function", "function": {"name": name}} for name in names]
    return request


def _path_for(pasted: Pasted) -> str:
    first = pasted.payloads[0] if pasted.payloads else {}
    is_responses = as_text(first.get("type")).startswith("response.") or "output" in first
    return "/v1/responses" if is_responses else "/v1/chat/completions"
