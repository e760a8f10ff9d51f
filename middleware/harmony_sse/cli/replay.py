"""`harmony-sse replay`: a saved response through the real middleware, with nothing generated again."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict, replace
from typing import BinaryIO

from rich.console import Console
from rich.text import Text

from .. import engines
from ..base.codec import Json, as_object, as_objects, as_text, dumps
from ..base.sse import DONE
from ..engines import Tap
from ..request.prompt import Library
from ..settings import Settings
from ..upstream.vocabulary import NoVocabulary, local_library
from .display import Seen, assemble, comparison, printable
from .pasted import ollama, read_pasted
from .pasted.found import Pasted, Unreadable
from .recorded import Recording, Saved, case_of, recording_in, repaired, replayed

_SETTINGS = Settings(retries=0, on_empty="pass")


def run(file: BinaryIO, tools: list[str] | None, as_json: bool, as_case: bool = False) -> None:
    """`tools`: None where none were offered; empty where some were, but their names are not known."""
    data = file.read(_SETTINGS.max_body_bytes + 1)
    if len(data) > _SETTINGS.max_body_bytes:
        raise Unreadable(f"the input is larger than {_SETTINGS.max_body_bytes} bytes")
    if recording := recording_in(data):
        _show_recording(recording, as_json=as_json, as_case=as_case)
    elif as_case:
        raise Unreadable("--case needs a file that `record` has written, and this is none")
    else:
        _show_pasted(read_pasted(data), tools, as_json)


def _show_recording(recording: Recording, *, as_json: bool, as_case: bool) -> None:
    has_ids = any(b'token_ids":[' in answered.as_saved().body for answered in recording.responses)
    library = _library(has_ids=has_ids)
    if any(answered.shortened for answered in recording.responses):
        print("A response was too long to record whole, so its end is missing here.", file=sys.stderr)
    if as_case:
        print(json.dumps(case_of(recording, library)))
        return
    before = assemble(recording.turns[0].as_saved().body)
    after, repairs = replayed(recording, library)
    if as_json:
        recorded = {"outcome": recording.outcome, "cause": recording.cause}
        _print_json("recording", before, after, repairs, recorded=recorded)
        return
    title = printable(f"{recording.model} on {recording.engine}, {recording.time}")
    console = Console()
    console.print(comparison(title, before, after, repairs))
    console.print(Text(printable(f"At the time: {recording.outcome}, with the cause {recording.cause}.")))


def _show_pasted(turns: list[Pasted], tools: list[str] | None, as_json: bool) -> None:
    taps = list(map(_tap_of, turns))
    may_use_ids = any(taps) and _library(has_ids=True) is not None
    for number, (pasted, tap) in enumerate(zip(turns, taps, strict=True), 1):
        saved = _as_saved(pasted)
        before = assemble(saved.body)
        if lines := _raw_lines(pasted):
            saved = Saved.of_lines(engines.OLLAMA_GENERATE, lines)
        is_ollamas = saved.route in engines.NDJSON_ROUTES
        engine = engines.OLLAMA if is_ollamas else engines.engine_with(tap if may_use_ids else None)
        request: Json = {"stream": saved.is_stream} | ({} if tools is None else {"tools": tools})
        after, repairs = repaired([saved], request, replace(_SETTINGS, engine=engine.name))
        if as_json:
            _print_json(pasted.form, before, after, repairs)
        else:
            which = f"Turn {number} of {len(turns)}, replayed" if len(turns) > 1 else "Replayed"
            _print_table(f"{which} as {pasted.form}", before, after, repairs)


def _raw_lines(pasted: Pasted) -> list[Json]:
    """Where it holds Ollama's raw output. Most engines' logprobs leave some tokens out."""
    if pasted.form == "ndjson":
        return pasted.payloads if ollama.is_raw(pasted.payloads) else []
    is_ollamas = pasted.form == "sse" and "system_fingerprint" in pasted.payloads[0]
    return ollama.raw_lines_in(pasted.payloads) if is_ollamas else []


def _library(*, has_ids: bool) -> Library | None:
    """The middleware would wait only for a moment."""
    try:
        return local_library()
    except NoVocabulary as problem:
        if has_ids:
            print(f"The saved token ids are ignored, because {problem}", file=sys.stderr)
        return None


def _print_json(form: str, before: Seen, after: Seen, repairs: list[str], **more: object) -> None:
    print(json.dumps({"input": form, "before": asdict(before), "after": asdict(after), "repairs": repairs, **more}))


def _print_table(title: str, before: Seen, after: Seen, repairs: list[str]) -> None:
    console = Console()
    console.print(comparison(title, before, after, repairs))
    has_answer = after.content or after.tool_calls
    ran_out_of_tokens = after.finish_reason in ("length", "incomplete")
    if not has_answer and not ran_out_of_tokens:
        console.print("The turn has no answer. In a server, the middleware would go on to tap, resume or retry it.")


def _as_saved(pasted: Pasted) -> Saved:
    if pasted.form == "ndjson":
        return Saved.of_lines(engines.OLLAMA_CHAT, list(map(ollama.as_chat_line, pasted.payloads)))
    first = pasted.payloads[0] if pasted.payloads else {}
    is_responses = as_text(first.get("type")).startswith("response.") or "output" in first
    is_error_body = pasted.form == "json" and first.get("error")
    status = 500 if is_error_body and pasted.status == 200 else pasted.status
    return Saved("responses" if is_responses else "chat/completions", status, _body_of(pasted), pasted.form == "sse")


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


def _tap_of(pasted: Pasted) -> Tap | None:
    """How its token ids were saved, if they were."""
    choices = [choice for payload in pasted.payloads for choice in as_objects(payload.get("choices"))]
    if any(as_object(payload.get("nvext")).get("completion_token_ids") for payload in pasted.payloads):
        return Tap.NVEXT
    return Tap.TOKEN_IDS if pasted.ids or any(choice.get("token_ids") for choice in choices) else None
