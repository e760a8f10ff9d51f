"""Recorded turns, and their stored format.

Only fields that are known to be the model's output are copied. So a prompt stays out, wherever an engine repeats it.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..base.codec import Json, as_object, dumps, load_object
from ..base.errors import Failure, OwnFailure
from ..base.http import READABLE, Inflater, header
from ..base.ndjson import lines_in
from ..base.sse import data_of, events_in, is_done
from ..base.upstream_errors import failure_in, failure_of, parse_failure_in, refusal_in
from ..engines import NDJSON_ROUTES
from ..repairs import Report
from ..request.conversation import Options
from ..request.upstream_request import UpstreamRequest
from ..settings import Settings
from .causes import cause_of_failure

MAX_BYTES = 8 << 20  # of one response; the rest is left out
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
_LINE: Kept = dict.fromkeys(
    ("model", "created_at", "message", "response", "logprobs", "done", "done_reason", "prompt_eval_count", "eval_count")
)
_MAX_WAITING = 16  # turns; past that the disk is too slow, and more are not recorded
_OURS = "turn-????????T*.json"


class ResponseCopy:
    """What the upstream sends for one request, kept in case the turn has to be recorded."""

    def __init__(self, route: str, step: str | None) -> None:
        self.route = route
        self.step = step
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.body = bytearray()
        self.is_shortened = False
        self.raised: Failure | None = None

    def note(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.headers = list(message.get("headers", ()))
        elif len(self.body) < MAX_BYTES:
            self.body += message.get("body", b"")
        else:
            self.is_shortened = True

    def note_exception(self, failure: Failure) -> None:
        self.raised = failure


def copying(app: ASGIApp, copies: list[ResponseCopy] | None, request: UpstreamRequest) -> ASGIApp:
    """The app, for one request. With no `copies` it is the app itself, so that costs an event nothing."""
    if copies is None:
        return app
    copy = ResponseCopy(request.route, request.step)
    copies.append(copy)

    async def noting_app(scope: Scope, receive: Receive, send: Send) -> None:
        async def noting_send(message: Message) -> None:
            copy.note(message)
            await send(message)

        try:
            await app(scope, receive, noting_send)
        except Exception as exception:
            copy.note_exception(failure_of(exception))
            raise

    return noting_app


def recording_of(report: Report, options: Options, copies: list[ResponseCopy], time: str) -> Json:
    return {
        MARK: VERSION,
        "time": time,
        **{key: getattr(report, key) for key in ("id", "request_id", "api", "model", "engine", "observed")},
        "request": {
            "stream": options.stream,
            "tools": sorted(options.tools.names) if options.tools.offered else None,
            "forced_tools": sorted(options.contract.forced),
        },
        **{key: getattr(report, key) for key in ("outcome", "cause", "repairs", "recoveries")},
        "responses": [_response(copy) for copy in copies],
    }


def _response(copy: ResponseCopy) -> Json:
    response: Json = {"route": copy.route, "step": copy.step, "status": copy.status, "shortened": copy.is_shortened}
    try:
        response |= _content(copy.status, _body(copy), is_ndjson=copy.route in NDJSON_ROUTES)
    except OwnFailure:
        response["shortened"] = True
    return response | {"raised": _error(copy.raised) if copy.raised else None}


def _body(copy: ResponseCopy) -> bytes:
    is_compressed = header(copy.headers, b"content-encoding").strip().lower() in READABLE
    return Inflater().feed(bytes(copy.body), MAX_BYTES, "a recording") if is_compressed else bytes(copy.body)


def _content(status: int, body: bytes, *, is_ndjson: bool) -> Json:
    """An event that is no JSON object is null."""
    if status != 200:
        return {"body": {"error": _error(parse_failure_in(status, body) or refusal_in(status, body))}} if status else {}
    if is_ndjson:
        return {"events": [_payload(load_object(line), _LINE) for line in lines_in(body)]}
    if whole := load_object(body):
        return {"body": _payload(whole)}
    datas = map(data_of, events_in(body))
    return {"events": [DONE if is_done(data) else _payload(load_object(data)) for data in datas if data is not None]}


def _payload(payload: Json | None, fields: Kept = _EVENT) -> Json | None:
    if payload is None:
        return None
    kept: Json = _only(payload, fields)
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


class Recorder:
    """Writes recorded turns to a folder, in a thread of its own. What goes wrong there costs only recordings."""

    def __init__(self, settings: Settings, warn_once: Callable[[str], None]) -> None:
        self._folder = Path(settings.record)
        self._max_files = settings.max_recorded_files
        self._max_bytes = settings.max_recorded_bytes
        self._warn_once = warn_once
        self._places = threading.Semaphore(_MAX_WAITING)
        self._thread = ThreadPoolExecutor(1, "harmony-sse recorder")

    def keep(self, report: Report, options: Options, copies: list[ResponseCopy]) -> None:
        if options.echoes_prompt:
            return
        if self._places.acquire(blocking=False):
            self._thread.submit(self._write_safely, report, options, copies)
        else:
            self._warn_once("a turn was not recorded, as the disk is not keeping up")

    def _write_safely(self, report: Report, options: Options, copies: list[ResponseCopy]) -> None:
        try:
            now = datetime.now(UTC)
            data = dumps(recording_of(report, options, copies, now.isoformat()))
            self._write(f"turn-{now:%Y%m%dT%H%M%S.%f}-{report.cause}-{os.urandom(3).hex()}.json", data)
        except OSError as error:
            self._warn_once(f"a turn was not recorded: {error.strerror}")
        except Exception as error:
            self._warn_once(f"a turn was not recorded: {type(error).__name__}")
        finally:
            self._places.release()

    def _write(self, name: str, data: bytes) -> None:
        if len(data) > self._max_bytes:
            self._warn_once(f"a turn was not recorded, as it is over max_recorded_bytes={self._max_bytes}")
            return
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        self._make_room(len(data))
        unfinished = self._folder / f".{name}"  # so that nobody reads half a file
        try:
            with open(unfinished, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                file.write(data)
            unfinished.rename(self._folder / name)
        finally:
            unfinished.unlink(missing_ok=True)

    def _make_room(self, size: int) -> None:
        """The oldest go. The folder is read each time, as other workers write to it too."""
        for count, path in enumerate(sorted(self._folder.glob(_OURS), reverse=True), 2):
            with suppress(FileNotFoundError):
                size += path.stat().st_size
                if count > self._max_files or size > self._max_bytes:
                    path.unlink()
