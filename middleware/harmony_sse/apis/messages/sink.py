"""Writes turn events as a Messages stream or as one message, and failures in Anthropic's shape."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from ... import engines
from ...base.codec import Json, dumps, loads
from ...base.errors import Failure, LimitExceeded
from ...base.sse import event_of
from ...harmony.events import Answer, Event, Reasoning, Text, ToolCall
from ...harmony.read.ending import Ending
from ...stream.facts import Origin, Output, SideEvent, Unread
from ...stream.protocols import FastSink, Setup, Shortcut
from ...stream.usage import Counts

_SIGNATURE = "harmony-sse"  # it proves nothing, but some clients drop thinking that has none
_REASON_OF = {"tool_calls": "tool_use", "content_filter": "refusal"}
_PING = b'event: ping\ndata: {"type":"ping"}\n\n'
_DELTA = (
    b"event: content_block_delta\n"
    b'data: {"type":"content_block_delta","index":%d,"delta":{"type":"%b_delta","%b":%b}}\n\n'
)
_KEY_OF: dict[Text, str] = {Reasoning: "thinking", Answer: "text"}
_TYPE_OF = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_TOO_LONG = "prompt is too long"  # agents shorten their history when they read this


class _Block(NamedTuple):
    fields: Json
    text: bytearray


class MessagesSink(FastSink):
    def __init__(self, setup: Setup, streaming: bool, *, wants_output: bool = True) -> None:
        self._wants_output = wants_output
        self.id = f"msg_{os.urandom(12).hex()}"
        self._setup = setup
        self._streaming = streaming
        self._has_started = False
        self._blocks: list[_Block] = []  # of an unstreamed message
        self._count = 0
        self._open: Text | None = None
        self._room = setup.settings.max_body_bytes

    def feed(self, events: list[Event], origin: Origin, is_undecided: Callable[[], bool]) -> bytes:
        if isinstance(origin, SideEvent):
            return self.keep_alive() if origin.raw.startswith(b":") and isinstance(origin, Unread) else b""
        if isinstance(origin, Output) and self._room < 0:
            raise LimitExceeded("the response", f"max_body_bytes={self._setup.settings.max_body_bytes}")
        return self._write(events if self._wants_output else [])

    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        if ending.failure:
            error = error_body(ending.failure)
            return event_of(error, b"error") if self._streaming else dumps(error)
        stop = _stop_fields(ending if self._wants_output else Ending("length"))
        counts = _usage(usage or Counts())
        if not self._streaming:
            return dumps(self._message() | stop | {"content": list(map(_finished, self._blocks)), "usage": counts})
        out = self._write([]) + self._close()
        return out + _event("message_delta", delta=stop, usage=counts) + _event("message_stop")

    def keep_alive(self) -> bytes:
        return self._write([]) + _PING

    def shortcut(self, origin: Output, event: Reasoning | Answer | None) -> Shortcut:
        return Shortcut(render=partial(self._text, type(event))) if event and self._wants_output else Shortcut()

    def _message(self) -> Json:
        """As it is before any output."""
        return {
            "id": self.id, "type": "message", "role": "assistant", "model": self._setup.options.model, "content": [],
            "stop_reason": None, "stop_sequence": None, "usage": _usage(Counts(self._setup.usage.prompt)),
        }  # fmt: skip

    def _write(self, events: list[Event]) -> bytes:
        out = [] if self._has_started else [_event("message_start", message=self._message())]
        self._has_started = True
        for event in events:
            if isinstance(event, ToolCall):
                out.append(self._call(event))
            elif isinstance(event, Reasoning | Answer):
                out.append(self._text(type(event), event.text))
        return b"".join(out)

    def _text(self, kind: Text, text: str) -> bytes:
        key = _KEY_OF[kind]
        out = b""
        if self._open is not kind:
            out = self._begin({"type": key, key: ""} | ({"signature": ""} if kind is Reasoning else {}))
            self._open = kind
        if not self._streaming:
            self._keep(text)
        name = key.encode()
        return out + _DELTA % (self._count - 1, name, name, dumps(text))

    def _call(self, call: ToolCall) -> bytes:
        out = self._begin({"type": "tool_use", "id": call.id, "name": call.name, "input": {}})
        if not self._streaming:
            self._keep(call.arguments)
        return out + self._delta("input_json_delta", partial_json=call.arguments) + self._stop()

    def _begin(self, fields: Json) -> bytes:
        out = self._close() + _event("content_block_start", index=self._count, content_block=fields)
        self._count += 1
        if not self._streaming:
            self._blocks.append(_Block(fields, bytearray()))
        return out

    def _keep(self, text: str) -> None:
        data = text.encode(errors="surrogatepass")
        self._room -= len(data)
        self._blocks[-1].text.extend(data)

    def _close(self) -> bytes:
        kind = self._open
        self._open = None
        if kind is Reasoning:
            return self._delta("signature_delta", signature=_SIGNATURE) + self._stop()
        return self._stop() if kind else b""

    def _delta(self, kind: str, **fields: str) -> bytes:
        return _event("content_block_delta", index=self._count - 1, delta={"type": kind, **fields})

    def _stop(self) -> bytes:
        return _event("content_block_stop", index=self._count - 1)


def _finished(block: _Block) -> Json:
    kind = block.fields["type"]
    if kind == "tool_use":
        return block.fields | {"input": loads(bytes(block.text))}
    signed = {"signature": _SIGNATURE} if kind == "thinking" else {}
    return {"type": kind, kind: block.text.decode(errors="surrogatepass"), **signed}


def _stop_fields(ending: Ending) -> Json:
    if ending.reason == "stop" and ending.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": ending.stop_string}
    usual = "max_tokens" if ending.is_cut_short else "end_turn"
    return {"stop_reason": _REASON_OF.get(ending.reason, usual), "stop_sequence": None}


def _usage(counts: Counts) -> Json:
    """Anthropic counts cached tokens apart from the input. Its clients refuse a message that leaves a count out."""
    prompt = counts.prompt or 0
    cached = min(counts.cached, prompt)
    details = {"output_tokens_details": {"thinking_tokens": counts.reasoning}} if counts.reasoning else {}
    return details | {
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": counts.generated or 0,
    }


def _event(kind: str, **fields: object) -> bytes:
    return event_of({"type": kind, **fields}, kind.encode())


def error_body(failure: Failure) -> Json:
    usual = "invalid_request_error" if failure.status < 500 else "api_error"
    message = failure.message
    if failure.status == 400 and engines.PROMPT_TOO_LONG.search(message):
        message = f"{_TOO_LONG}: {message}"
    return {"type": "error", "error": {"type": _TYPE_OF.get(failure.status, usual), "message": message}}
