"""Reads what people paste into bug reports: an SSE stream, a JSON response or raw Harmony text."""

from __future__ import annotations

import codecs
import json
import re
from dataclasses import dataclass
from typing import Any, Literal

from ..base.codec import Json, as_objects, as_text
from ..base.upstream_errors import failure_in
from ..harmony.markers import MARKER
from ..harmony.spellings import spelling_of

_STATUS_LINE = re.compile(r"\s*HTTP/[\d.]+ (\d{3})")
_HEADER_LINE = re.compile(r"\s*(?!data:|event:)[\w-]+:")
_SSE_LINE = re.compile(r"\s*(data|event|id|retry|):\s?(.*)", re.DOTALL)
_HAS_DATA = re.compile(r"^[ \t]*data:\s*(\{|\[DONE\])", re.MULTILINE)
_PROMPT = re.compile(r"<\|start\|>(?:system|developer|user|functions\.)")
_RESPONSE_KEY = re.compile(r'"(?:choices|output)"\s*:\s*\[')
_MAX_DATA_LINES = 1000  # of one event


class Unreadable(Exception):
    """The message names the line and the cause."""


@dataclass(frozen=True)
class Pasted:
    form: Literal["sse", "json", "text"]
    payloads: list[Json]
    text: str = ""
    done: bool = False
    status: int = 200


def read_pasted(data: bytes) -> Pasted:
    lines = re.split(r"\r+\n|\r|\n", _decode(data))
    status, start = _skip_http_headers(lines)
    filled = [at for at in range(start, len(lines)) if lines[at].strip()]
    if not filled:
        raise Unreadable(f"line {start + 1}: there is nothing to replay")
    end = filled[-1] + 1
    if _is_fenced([lines[at] for at in filled]):
        # Blanked and not removed, so that line numbers stay right.
        lines[filled[0]] = ""
        lines[filled[-1]] = ""
        end = filled[-2] + 1
    text = "\n".join(lines[start:end])
    if _is_stream(text):
        return _read_stream(lines, start, status)
    if _is_json(text):
        return _read_json(text, start + 1, status)
    if _has_text_before_json(text):
        raise Unreadable(f"line {filled[0] + 1}: other text stands before the JSON response; remove it")
    return _read_harmony(text, start + 1)


def _decode(data: bytes) -> str:
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_utf16 else json.detect_encoding(data)
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"line {line}: not valid {encoding}; save the file as UTF-8") from None


def _skip_http_headers(lines: list[str]) -> tuple[int, int]:
    """The last status, and where the body starts. `curl -i` prints a block for each response, 100 Continue included."""
    status = 200
    start = 0
    in_headers = False
    for at, line in enumerate(lines):
        if in_headers and _HEADER_LINE.match(line):
            start = at + 1
        elif status_line := _STATUS_LINE.match(line):
            status = int(status_line[1])
            start = at + 1
            in_headers = True
        elif line.strip():
            break
        else:
            in_headers = False
    return status, start


def _is_fenced(lines: list[str]) -> bool:
    """Whether the text was copied with its Markdown code fence."""
    return len(lines) > 2 and lines[0].startswith("```") and lines[-1].strip() == "```"


def _is_stream(text: str) -> bool:
    first_line = text.lstrip().partition("\n")[0]
    if _SSE_LINE.match(first_line):
        return True
    return bool(_HAS_DATA.search(text)) and not MARKER.search(first_line)


def _is_json(text: str) -> bool:
    ends_with_marker = text.rstrip().endswith("|>")
    return text.lstrip().startswith("{") and not ends_with_marker


def _has_text_before_json(text: str) -> bool:
    key = _RESPONSE_KEY.search(text)
    return key is not None and not MARKER.search(text, 0, key.start())


def _read_json(text: str, first_line: int, status: int) -> Pasted:
    payload = _parse(text, first_line)
    has_choices = bool(as_objects(payload.get("choices")))
    has_output = isinstance(payload.get("output"), list)
    if not (has_choices or has_output or failure_in(payload)):
        raise Unreadable(f"line {first_line}: this JSON is no response: it has no choices, output or error")
    return _without_completions(Pasted("json", [payload], status=status))


def _read_harmony(text: str, first_line: int) -> Pasted:
    holds_harmony = MARKER.search(text) or spelling_of(text.lstrip()) in ("stripped", "tags")
    if not holds_harmony:
        raise Unreadable(f"line {first_line}: this is no SSE stream, no JSON response, and holds no Harmony")
    if _PROMPT.match(text.lstrip()):
        # The model's turn follows the last message to it.
        last_message_and_turn = _PROMPT.split(text)[-1]
        text = last_message_and_turn.partition("<|end|>")[2]
    return Pasted("text", [], text.lstrip("\n"))


def _read_stream(lines: list[str], start: int, status: int) -> Pasted:
    reader = _StreamReader()
    for number, line in enumerate(lines[start:], start + 1):
        reader.feed(line, number)
    reader.finish()
    if not reader.payloads:
        raise Unreadable(f"line {start + 1}: the stream holds no event")
    return _without_completions(Pasted("sse", reader.payloads, done=reader.done, status=status))


class _StreamReader:
    """Blank lines get lost in pasting, so an event ends where its JSON does."""

    def __init__(self) -> None:
        self.payloads: list[Json] = []
        self.done = False
        self._data: list[str] = []  # of the unfinished event
        self._first_line = 0

    def feed(self, line: str, number: int) -> None:
        if not line.strip():
            self._end_event()
        elif field := _SSE_LINE.match(line):
            if field[1] == "data":
                self._add_data(field[2], number)
            if line.rstrip().endswith("}"):
                self._end_event_if_complete()
        elif not self._is_curl_error(line):
            raise Unreadable(f"line {number}: not a line of an SSE stream, which begins with data:, event: or a colon")

    def finish(self) -> None:
        self._end_event()

    def _is_curl_error(self, line: str) -> bool:
        """curl reports a cut connection after the last event."""
        return line.startswith("curl: (") and not self._data

    def _add_data(self, data: str, number: int) -> None:
        if not data.strip():
            return
        if self._data:
            self._data.append(data)
        elif data.strip() == "[DONE]":
            self.done = True
        else:
            self._data = [data]
            self._first_line = number

    def _end_event(self) -> None:
        if self._data:
            self.payloads.append(_parse("\n".join(self._data), self._first_line))
            self._data = []

    def _end_event_if_complete(self) -> None:
        try:
            self._end_event()
        except Unreadable:
            if len(self._data) > _MAX_DATA_LINES:
                raise


def _parse(text: str, first_line: int) -> Json:
    try:
        value: Any = json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise Unreadable(f"line {line}: invalid or cut-off JSON ({error.msg}: column {error.colno})") from None
    except (RecursionError, ValueError):
        raise Unreadable(f"line {first_line}: the JSON is nested too deeply, or holds too long a number") from None
    if not isinstance(value, dict):
        raise Unreadable(f"line {first_line}: the data is not a JSON object")
    return value


def _without_completions(pasted: Pasted) -> Pasted:
    """A response from /v1/completions is raw text in an envelope."""
    if pasted.payloads[0].get("object") != "text_completion":
        return pasted
    key = "delta" if pasted.form == "sse" else "message"
    for payload in pasted.payloads:
        for choice in as_objects(payload.get("choices")):
            text = as_text(choice.pop("text", ""))
            choice[key] = {"content": text}
    return pasted
