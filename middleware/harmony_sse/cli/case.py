"""A recorded turn as a conformance case. CONTRIBUTING.md has the format."""

from __future__ import annotations

from ..base.codec import Json, as_object, as_objects, as_text
from ..harmony.header import opens_with_header
from ..harmony.markers import CHANNEL, HEADER_IDS, MARKER_OF, MESSAGE
from ..request.prompt import Library
from ..request.upstream_request import COMPLETIONS
from ..settings import Settings
from ..wires.chat.ids import take_ids
from .forms.found import Unreadable
from .recorded import Answered, Recording, repaired

_FIELDS = ("role", "reasoning", "reasoning_content", "content", "tool_calls")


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
        "request": recording.request.fields(),
        **dict(zip(("upstream", "retry"), scripts, strict=False)),
    }
    return case | {"expect": _expected(case["request"], scripts, Settings(engine="generic", **settings))}


def _script(answered: Answered, library: Library | None) -> Json:
    payloads = answered.payloads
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
    if answered.route == COMPLETIONS:
        text = "".join(as_text(choice.get("text")) for _, choice in choices)
        goes_on_in_the_answer = answered.step == "resume" and not opens_with_header(text)
        return f"{CHANNEL}final{MESSAGE}{text}" if goes_on_in_the_answer else text
    ids = [id for payload, choice in choices for id in take_ids(payload, choice, hide=False)]
    if library and not HEADER_IDS.isdisjoint(ids):
        parts = (MARKER_OF[id].encode() if id in MARKER_OF else library.vocabulary.bytes_of[id] for id in ids)
        return b"".join(parts).decode(errors="replace")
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
    seen, _ = repaired(list(map(_as_played, scripts)), request | {"stream": True}, settings)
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
