"""`harmony-sse replay`: a saved response through the real middleware, with nothing generated again."""

from __future__ import annotations

import json
from dataclasses import asdict, replace
from typing import BinaryIO

import anyio
from rich.console import Console
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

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


def run(file: BinaryIO, tools: list[str] | None, as_json: bool) -> None:
    """`tools`: None where none were offered; empty where some were, but their names are not known."""
    data = file.read(_SETTINGS.max_body_bytes + 1)
    if len(data) > _SETTINGS.max_body_bytes:
        raise Unreadable(f"the input is larger than {_SETTINGS.max_body_bytes} bytes")
    pasted = read_pasted(data)
    body, reports = _body_of(pasted), list[Report]()
    before, after = assemble(body), assemble(anyio.run(_repair, pasted, body, tools, reports))
    repairs = [repair.value for report in reports for repair in report.repairs]
    if as_json:
        print(json.dumps({"input": pasted.form, "before": asdict(before), "after": asdict(after), "repairs": repairs}))
        return
    console = Console()
    console.print(comparison(f"Replayed as {pasted.form}", before, after, repairs))
    if not (after.content or after.tool_calls) and after.finish_reason not in ("length", "incomplete"):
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
    first = pasted.payloads[0] if pasted.payloads else {}
    responses = as_text(first.get("type")).startswith("response.") or "output" in first
    status = 500 if pasted.form == "json" and first.get("error") and pasted.status == 200 else pasted.status
    request: Json = {"model": "gpt-oss", "stream": pasted.form == "sse"}
    if tools is not None:
        request["tools"] = [{"type": "function", "function": {"name": name}} for name in tools or [""]]

    async def upstream(scope: Scope, receive: Receive, send: Send) -> None:
        kind = "text/event-stream" if request["stream"] else "application/json"
        answer = Response(body, status, media_type=kind) if scope["method"] == "POST" else Response(status_code=404)
        await answer(scope, receive, send)

    # Saved token ids are worth a tap, where that needs no download.
    engine = "dynamo" if b'"completion_token_ids": [' in body else "vllm" if b'"token_ids": [' in body else None
    settings = replace(_SETTINGS, engine=engine if engine and is_local() else "generic", on_repair=reports.append)
    path, payload = "/v1/responses" if responses else "/v1/chat/completions", dumps(request)
    scope = local_scope("POST", path, with_json_body([], len(payload)))
    return (await fetch(HarmonyMiddleware(upstream, settings), scope, payload, 1 << 32))[1]
