"""A recorded turn, read back: what is made of it today, and the conformance case that it gives."""

from __future__ import annotations

import asyncio
import json
from dataclasses import replace
from typing import NamedTuple

from msgspec import Struct, ValidationError, convert
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ..apis.chat.ids import take_ids
from ..base import sse
from ..base.codec import Json, as_object, as_objects, as_text, dumps
from ..base.http import EVENT_STREAM, JSON, NDJSON, with_json_body
from ..base.ndjson import line_of
from ..engines import (
    COMPLETIONS,
    ENGINES,
    GENERIC,
    NDJSON_ROUTES,
    OLLAMA,
    OLLAMA_CHAT,
    OLLAMA_GENERATE,
    RAW_ROUTES,
    path_of,
)
from ..harmony.grammar.header import opens_with_header
from ..harmony.markers import CHANNEL, HEADER_IDS, MESSAGE
from ..harmony.read.tokens import TURN_START
from ..middleware import HarmonyMiddleware
from ..repairs import Repair, Report
from ..request.prompt import Library
from ..settings import Settings
from ..telemetry.recording import DONE, MARK, VERSION
from ..upstream.calls import QUESTION, REPEAT, fetch, local_scope
from .display import Seen, assemble
from .pasted import ollama
from .pasted.found import Unreadable

_MAX_REPAIRED_BYTES = 1 << 32
_PROMPT = {"prompt_token_ids": TURN_START}  # none is recorded, and a resume needs one
_PROMPT_AS_TEXT = {"prompt": "<|start|>user<|message|>?<|end|><|start|>assistant"}
_FIELDS = ("role", "reasoning", "reasoning_content", "content", "tool_calls")


class Saved(NamedTuple):
    """A response that can be played again."""

    route: str
    status: int
    body: bytes
    is_stream: bool

    @classmethod
    def of_lines(cls, route: str, lines: list[Json], status: int = 200) -> Saved:
        return cls(route, status, b"".join(map(line_of, lines)), is_stream=status == 200)

    def as_response(self) -> Response:
        stream_type = NDJSON if self.route in NDJSON_ROUTES else EVENT_STREAM
        return Response(self.body, self.status, media_type=(stream_type if self.is_stream else JSON).decode())


class Answered(Struct):
    """One response of the upstream's, as it was recorded."""

    route: str
    status: int
    step: str | None = None
    body: Json | None = None
    events: list[Json | str | None] | None = None
    raised: Json | None = None
    shortened: bool = False

    @property
    def is_a_turn(self) -> bool:
        error = self.raised or (self.body or {}).get("error") or {}
        return self.status == 200 or (isinstance(error, dict) and error.get("cause") == "parse_error")

    @property
    def payloads(self) -> list[Json]:
        """An exception stands as the error event that it means."""
        sent = [event for event in self.events or [self.body] if isinstance(event, dict)]
        return [*sent, {"error": self.raised}] if self.raised else sent

    @property
    def has_done(self) -> bool:
        return DONE in (self.events or ()) or any(payload.get("done") for payload in self.payloads)

    def as_saved(self) -> Saved:
        payloads = self.payloads
        if self.route in NDJSON_ROUTES:
            return Saved.of_lines(self.route, payloads, self.status or 500)
        if payloads and "choices" in payloads[0]:
            payloads[0] = payloads[0] | _PROMPT
        if self.events is None:
            body = dumps(payloads[-1] if payloads else {})
        else:
            body = b"".join(map(sse.event_of, payloads)) + (sse.DONE if self.has_done else b"")
        return Saved(self.route, self.status or 500, body, is_stream=self.events is not None)


class Asked(Struct):
    stream: bool
    tools: list[str] | None
    forced_tools: list[str]

    def fields(self) -> Json:
        """As a conformance case has them."""
        fields: Json = {} if self.tools is None else {"tools": self.tools}
        if len(self.forced_tools) == 1 < len(self.tools or ()):
            return fields | {"tool_choice": {"type": "function", "function": {"name": self.forced_tools[0]}}}
        return fields | {"tool_choice": "required"} if self.forced_tools else fields


class Recording(Struct):
    time: str
    model: str
    engine: str
    request: Asked
    outcome: str
    cause: str
    repairs: list[str]
    responses: list[Answered]
    api: str = "chat"

    @property
    def turns(self) -> list[Answered]:
        return [answered for answered in self.responses if answered.is_a_turn] or self.responses[-1:]

    def request_fields(self) -> Json:
        """A client's schemas are not recorded, so only the repairs show that it asked for JSON."""
        asked_for_json = Repair.BAD_ANSWER in self.repairs or Repair.FENCED_JSON in self.repairs
        return self.request.fields() | ({"response_format": {"type": "json_schema"}} if asked_for_json else {})


def recording_in(data: bytes) -> Recording | None:
    """None for any other input. A recording is found however it was saved: with a BOM, say, or as UTF-16."""
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(fields, dict) or MARK not in fields:
        return None
    if fields.get(MARK) != VERSION:
        raise Unreadable(f"this recording is not of version {VERSION}; a later harmony-sse may read it")
    try:
        recording = convert(fields, Recording)
    except ValidationError as error:
        raise Unreadable(f"this recording is damaged: {error}") from None
    if not recording.responses:
        raise Unreadable("this recording holds no response")
    return recording


def repaired(
    responses: list[Saved], request: Json, settings: Settings, *, is_native: bool = False
) -> tuple[Seen, list[str]]:
    """What a client gets of these responses through the real middleware, and the repairs.

    `is_native`: the client has used Ollama's own API.
    """
    reports: list[Report] = []
    played: list[Saved] = []

    async def upstream(scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get(REPEAT) == QUESTION:
            response = Response(dumps(_PROMPT_AS_TEXT if ENGINES.get(settings.engine, GENERIC).takes_text else _PROMPT))
        else:
            response = _answer_to(scope, responses, played)
        await response(scope, receive, send)

    middleware = HarmonyMiddleware(upstream, replace(settings, metrics=False, on_repair=reports.append))
    route = OLLAMA_CHAT if is_native else responses[0].route
    body = dumps(_whole_request(request))
    scope = local_scope(
        "POST", path_of("chat/completions" if route in RAW_ROUTES else route), with_json_body([], len(body))
    )
    _, answer = asyncio.run(fetch(middleware, scope, body, _MAX_REPAIRED_BYTES))
    return assemble(answer), [repair.value for report in reports for repair in report.repairs]


def _answer_to(scope: Scope, responses: list[Saved], played: list[Saved]) -> Response:
    if scope.get(REPEAT) == "stand_in" and played:
        played.pop()  # it is refused in the same way
    saved = responses[len(played)] if len(played) < len(responses) else None
    if saved is None or scope["path"] != path_of(saved.route):
        return Response(status_code=503 if REPEAT in scope else 404)
    played.append(saved)
    return saved.as_response()


def replayed(recording: Recording, library: Library | None) -> tuple[Seen, list[str]]:
    """By today's rules, and with no settings but those that the recording shows."""
    turns = recording.turns
    saved = [turn.as_saved() for turn in turns]
    if recording.engine == OLLAMA.name and (lines := ollama.raw_lines_in(turns[0].payloads)):
        saved[0] = Saved.of_lines(OLLAMA_GENERATE, lines)
    engine = ENGINES.get(recording.engine)
    is_usable = engine is not None and (library is not None or not engine.needs_vocabulary)
    raw_source = "completions" if saved[0].route == COMPLETIONS else "auto"  # that one renders the prompt here
    is_raw = saved[0].route in RAW_ROUTES
    needs_a_retry_left = is_raw and engine is not None and engine.checks_every_call  # or chat would serve it
    settings = Settings(
        engine=recording.engine if is_usable else GENERIC.name,
        source=raw_source if is_raw else "chat",
        responses="repair",
        retries=max(len(turns) - 1, int(needs_a_retry_left)),
        on_bad_call="recover" if "bad_call" in recording.repairs else "auto",
    )
    request = recording.request_fields() | {"stream": saved[0].is_stream}
    is_native = recording.api == "ollama" and saved[0].route in NDJSON_ROUTES
    if is_native and "response_format" in request:
        request["format"] = "json"
    return repaired(saved, request, settings, is_native=is_native)


def _whole_request(fields: Json) -> Json:
    request = {"model": "gpt-oss", "messages": [{"role": "user", "content": "?"}], **fields}
    if "tools" in fields:
        request["tools"] = [{"type": "function", "function": {"name": name}} for name in fields["tools"] or [""]]
    return request


def case_of(recording: Recording, library: Library | None) -> Json:
    """What it expects is what happens today, for whoever reports a bug to correct."""
    first, *later = recording.turns
    if first.route == "responses":
        raise Unreadable("a case is a chat turn, and this is a Responses stream; send the recording itself")
    settings: Json = {"on_bad_call": "recover"} if "bad_call" in recording.repairs else {}
    scripts = [_script(answered, library) for answered in (first, *later[:1])]
    case: Json = {
        "id": f"recorded-{recording.cause}".replace("_", "-"),
        "source": f"recorded on {recording.engine}, {recording.time[:10]}",
        "settings": settings,
        "request": recording.request_fields(),
        **dict(zip(("upstream", "retry"), scripts, strict=False)),
    }
    return case | {"expect": _expected(case["request"], scripts, Settings(engine=GENERIC.name, **settings))}


def _script(answered: Answered, library: Library | None) -> Json:
    payloads = list(map(ollama.as_chunk, answered.payloads))
    choices = [(payload, choice) for payload in payloads for choice in as_objects(payload.get("choices"))[:1]]
    text = _model_text(answered, choices, library)
    script: Json = {"deltas": [_delta(choice) for _, choice in choices]} if text is None else {"text": text}
    reasons = (choice.get("finish_reason") for _, choice in choices)
    script["finish_reason"] = next(filter(None, reasons), None)
    if errors := [payload["error"] for payload in payloads if "error" in payload]:
        script["error"] = errors[0]
    if answered.status >= 400:
        script["status"] = answered.status
    if answered.events is not None and not answered.has_done:
        script["done"] = False
    return script


def _model_text(answered: Answered, choices: list[tuple[Json, Json]], library: Library | None) -> str | None:
    """The raw output, where the response shows it."""
    if answered.route in RAW_ROUTES:
        text = "".join(as_text(choice.get("text")) for _, choice in choices)
        goes_on_in_the_answer = answered.step == "resume" and not opens_with_header(text)
        return f"{CHANNEL}final{MESSAGE}{text}" if goes_on_in_the_answer else text
    ids = [id for payload, choice in choices for id in take_ids(payload, choice, hide=False)]
    if library and not HEADER_IDS.isdisjoint(ids):
        return library.vocabulary.spell(ids).decode(errors="replace")
    scores = (as_objects(as_object(choice.get("logprobs")).get("content")) for _, choice in choices)
    text = "".join(as_text(score.get("token")) for entries in scores for score in entries)
    return text if opens_with_header(text) else None


def _delta(choice: Json) -> Json:
    message = as_object(choice.get("delta") or choice.get("message"))
    delta = {key: message[key] for key in _FIELDS if message.get(key)}
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": at, **call} for at, call in enumerate(as_objects(delta["tool_calls"]))]
    return delta


def _expected(request: Json, scripts: list[Json], settings: Settings) -> Json:
    seen, _ = repaired([_as_played(script).as_saved() for script in scripts], request | {"stream": True}, settings)
    turn = {"reasoning": seen.reasoning, "content": seen.content, "tool_calls": seen.tool_calls}
    finish = "error" if seen.error else seen.finish_reason
    expect = {key: value for key, value in turn.items() if value} | {"finish_reason": finish}
    return expect if scripts[0]["finish_reason"] in ("stop", "tool_calls") else expect | {"streamed_only": True}


def _as_played(script: Json) -> Answered:
    if "status" in script:
        return Answered("chat/completions", script["status"], body={"error": script.get("error")})
    deltas = [{"content": script["text"]}] if "text" in script else script["deltas"]
    choices = [*({"delta": delta} for delta in deltas), {"delta": {}, "finish_reason": script["finish_reason"]}]
    events: list[Json | str | None] = [{"choices": [{"index": 0, **choice}]} for choice in choices]
    if "error" in script:
        events.append({"error": script["error"]})
    return Answered("chat/completions", 200, events=[*events, "[DONE]"] if script.get("done", True) else events)
