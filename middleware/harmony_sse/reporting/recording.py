"""The stored format of a recorded turn.

Only fields that are known to be the model's output are copied. So a prompt stays out, wherever an engine repeats it.
"""

from __future__ import annotations

from typing import Any

from ..base.codec import Json, as_object, load_object
from ..base.errors import Failure, Refusal
from ..base.sse import Framer, data_of, is_done
from ..base.upstream_errors import failure_in, parse_failure_in, refusal_in
from ..exchange.inflate import READABLE, Inflater
from ..exchange.messages import header
from ..repairs import Report
from ..request.options import Options
from .causes import cause_of_failure
from .tape import MAX_BYTES, Take, Tape

MARK = "harmony_sse_recording"  # its value is the version
VERSION = 1
DONE = "[DONE]"

# A key stands for its whole value, or for those parts of it that are named in turn.
Kept = dict[str, Any]
_CHOICE: Kept = dict.fromkeys(
    ("index", "delta", "message", "text", "finish_reason", "stop_reason", "matched_stop", "token_ids", "logprobs")
)
_RESPONSE: Kept = dict.fromkeys(("id", "object", "model", "status", "output", "usage", "incomplete_details"))
_OF_AN_ITEM = ("item", "item_id", "output_index", "content_index", "delta", "text", "part", "arguments", "name")
_EVENT: Kept = {
    **_RESPONSE,
    **dict.fromkeys(("created", "type", "sequence_number", *_OF_AN_ITEM)),
    "choices": _CHOICE,
    "nvext": {"completion_token_ids": None},
    "response": _RESPONSE,
}


def recording_of(report: Report, options: Options, tape: Tape, time: str) -> Json:
    return {
        MARK: VERSION,
        "time": time,
        **{key: getattr(report, key) for key in ("id", "request_id", "api", "model", "engine", "observed")},
        "request": {
            "stream": options.stream,
            "tools": sorted(options.tools.names) if options.tools.offered else None,
            "forced_tools": sorted(options.forced_tools),
        },
        **{key: getattr(report, key) for key in ("outcome", "cause", "repairs", "recoveries")},
        "responses": [_response(take) for take in tape],
    }


def _response(take: Take) -> Json:
    response: Json = {"route": take.route, "step": take.step, "status": take.status, "shortened": take.is_shortened}
    try:
        response |= _content(take.status, _body(take))
    except Refusal:
        response["shortened"] = True
    return response | {"raised": _error(take.raised) if take.raised else None}


def _body(take: Take) -> bytes:
    is_compressed = header(take.headers, b"content-encoding").strip().lower() in READABLE
    return Inflater().feed(bytes(take.body), MAX_BYTES, "a recording") if is_compressed else bytes(take.body)


def _content(status: int, body: bytes) -> Json:
    """An event that is no JSON object is null."""
    if status != 200:
        return {"body": {"error": _error(parse_failure_in(status, body) or refusal_in(status, body))}} if status else {}
    if whole := load_object(body):
        return {"body": _payload(whole)}
    datas = (data_of(event) for event in Framer(len(body) + 2).feed(body + b"\n\n"))
    return {"events": [DONE if is_done(data) else _payload(load_object(data)) for data in datas if data is not None]}


def _payload(payload: Json | None) -> Json | None:
    if payload is None:
        return None
    kept: Json = _only(payload, _EVENT)
    if failure := failure_in(payload):
        kept["error"] = _error(failure)
    if failure := failure_in(as_object(payload.get("response"))):
        kept["response"]["error"] = _error(failure)
    return kept


def _only(value: Any, kept: Kept | None) -> Any:
    if kept is None:
        return value
    if isinstance(value, list):
        return [_only(as_object(entry), kept) for entry in value]
    return {key: _only(inner, kept[key]) for key, inner in as_object(value).items() if key in kept}


def _error(failure: Failure) -> Json:
    """A parse error quotes the model. Any other may quote the request or its key, so its message is left out."""
    cause = cause_of_failure(failure)
    if failure.parse_error is None:
        return {"message": cause, "cause": cause}
    generation = failure.parse_error.failed_generation
    error = {"message": failure.message, "code": failure.code, "cause": cause}
    return error | {"failed_generation": generation} if generation else error
