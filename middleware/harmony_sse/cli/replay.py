"""`harmony-sse replay`: a saved response through the real middleware, with nothing generated again."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import BinaryIO, NamedTuple

import anyio
from rich.console import Console
from rich.text import Text
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from .. import engines
from ..base.codec import Json, as_object, as_objects, as_text, dumps
from ..base.http import with_json_body
from ..base.sse import DONE
from ..middleware import HarmonyMiddleware
from ..repairs import Report
from ..request.prompt import Library
from ..settings import Settings
from ..upstream.calls import fetch, local_scope
from ..upstream.vocabulary import NoVocabulary, local_library
from .display import Seen, assemble, comparison, printable
from .pasted import read_pasted
from .pasted.found import Pasted, Unreadable
from .recorded import Recording, case_of, recording_in, replayed

_SETTINGS = Settings(engine="generic", retries=0, on_empty="pass", metrics=False)
_MAX_REPAIRED_BYTES = 1 << 32


class _Replayed(NamedTuple):
    before: Seen
    after: Seen
    repairs: list[str]


def run(file: BinaryIO, tools: list[str] | None, as_json: bool, as_case: bool = False) -> None:
    """`tools`: None where none were offered; empty where some were, but their names are not known."""
    data = file.read(_SETTINGS.max_body_bytes + 1)
    if len(data) > _SETTINGS.max_body_bytes:
        raise Unreadable(f"the input is larger than {_SETTINGS.max_body_bytes} bytes")
    if recording := recording_in(data):
        show_recording(recording, as_json=as_json, as_case=as_case)
    elif as_case:
        raise Unreadable("--case needs a file that `record` has written, and this is none")
    else:
        _show_pasted(read_pasted(data), tools, as_json)


def _show_pasted(turns: list[Pasted], tools: list[str] | None, as_json: bool) -> None:
    may_use_ids = _wait_for_vocabulary(turns)
    for number, pasted in enumerate(turns, 1):
        replayed = _replay(pasted, tools, may_use_ids)
        if as_json:
            _print_json(pasted, replayed)
        else:
            which = f"Turn {number} of {len(turns)}, replayed" if len(turns) > 1 else "Replayed"
            _print_table(f"{which} as {pasted.form}", replayed)


def _wait_for_vocabulary(turns: list[Pasted]) -> bool:
    """Whether saved token ids can be used. The middleware would wait only for a moment."""
    if not any(map(_engine_of_ids, turns)):
        return False
    try:
        local_library()
    except NoVocabulary as problem:
        print(f"The saved token ids are ignored, because {problem}", file=sys.stderr)
        return False
    return True


def _replay(pasted: Pasted, tools: list[str] | None, may_use_ids: bool) -> _Replayed:
    body = _body_of(pasted)
    reports: list[Report] = []
    settings = replace(_SETTINGS, engine=_engine_for(pasted, may_use_ids), on_repair=reports.append)
    repaired = anyio.run(_repair, pasted, body, tools, settings)
    repairs = [repair.value for report in reports for repair in report.repairs]
    return _Replayed(assemble(body), assemble(repaired), repairs)


def _print_json(pasted: Pasted, replayed: _Replayed) -> None:
    before, after, repairs = replayed
    print(json.dumps({"input": pasted.form, "before": asdict(before), "after": asdict(after), "repairs": repairs}))


def _print_table(title: str, replayed: _Replayed) -> None:
    before, after, repairs = replayed
    console = Console()
    console.print(comparison(title, before, after, repairs))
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
    choice: Json = {"index": 0, "message": {"role": "assistant", "content": pasted.text}}
    if pasted.ids:
        choice["token_ids"] = pasted.ids
        choice["finish_reason"] = "stop"  # engines leave the stop token out
    return dumps({"choices": [choice]})


async def _repair(pasted: Pasted, body: bytes, tools: list[str] | None, settings: Settings) -> bytes:
    middleware = HarmonyMiddleware(_upstream_for(pasted, body), settings)
    request = dumps(_request_for(pasted, tools))
    scope = local_scope("POST", _path_for(pasted), with_json_body([], len(request)))
    _, repaired = await fetch(middleware, scope, request, _MAX_REPAIRED_BYTES)
    return repaired


def _engine_for(pasted: Pasted, may_use_ids: bool) -> str:
    """Saved tokens are worth a tap."""
    if _has_ollama_tokens(pasted):
        return "ollama"
    engine = _engine_of_ids(pasted) if may_use_ids else None
    return engine or "generic"


def _engine_of_ids(pasted: Pasted) -> str | None:
    if any(as_object(payload.get("nvext")).get("completion_token_ids") for payload in pasted.payloads):
        return "dynamo"
    has_ids = pasted.ids or any(choice.get("token_ids") for choice in _choices_of(pasted))
    return "vllm" if has_ids else None


def _has_ollama_tokens(pasted: Pasted) -> bool:
    """Other engines' logprobs leave tokens out."""
    is_ollama = pasted.form == "sse" and pasted.payloads[0].get("system_fingerprint") == engines.LOGPROBS_FINGERPRINT
    return is_ollama and any(choice.get("logprobs") for choice in _choices_of(pasted))


def _choices_of(pasted: Pasted) -> Iterator[Json]:
    for payload in pasted.payloads:
        yield from as_objects(payload.get("choices"))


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
    request: Json = {"model": "gpt-oss", "messages": [{"role": "user", "content": "?"}], "stream": pasted.form == "sse"}
    if _has_ollama_tokens(pasted):
        request["logprobs"] = True
    if tools is not None:
        names = tools or [""]
        request["tools"] = [{"type": "function", "function": {"name": name}} for name in names]
    return request


def _path_for(pasted: Pasted) -> str:
    first = pasted.payloads[0] if pasted.payloads else {}
    is_responses = as_text(first.get("type")).startswith("response.") or "output" in first
    return "/v1/responses" if is_responses else "/v1/chat/completions"


def show_recording(recording: Recording, *, as_json: bool, as_case: bool) -> None:
    library = None
    try:
        library = local_library()
    except NoVocabulary as problem:
        if any(b'token_ids":[' in answered.as_bytes() for answered in recording.responses):
            _note(f"The saved token ids are ignored, because {problem}")
    if any(answered.shortened for answered in recording.responses):
        _note("A response was too long to record whole, so its end is missing here.")
    if as_case:
        print(json.dumps(case_of(recording, library)))
    else:
        _show(recording, library, as_json)


def _show(recording: Recording, library: Library | None, as_json: bool) -> None:
    before = assemble(recording.turns[0].as_bytes())
    after, repairs = replayed(recording, library)
    if as_json:
        shown = {"input": "recording", "before": asdict(before), "after": asdict(after), "repairs": repairs}
        print(json.dumps(shown | {"recorded": {"outcome": recording.outcome, "cause": recording.cause}}))
        return
    title = printable(f"{recording.model} on {recording.engine}, {recording.time}")
    console = Console()
    console.print(comparison(title, before, after, repairs))
    console.print(Text(printable(f"At the time: {recording.outcome}, with the cause {recording.cause}.")))


def _note(text: str) -> None:
    print(text, file=sys.stderr)
