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
    if len(filled) > 2 and lines[filled[0]].startswith("```") and lines[filled[-1]].strip() == "```":
        lines[filled[0]] = lines[filled[-1]] = ""  # copied with its code fence
    text = "\n".join(lines[start : max((at for at in filled if lines[at]), default=0) + 1])
    first = text.lstrip().partition("\n")[0]
    if not first:
        raise Unreadable(f"line {start + 1}: there is nothing to replay")
    if _SSE_LINE.match(first) or (_HAS_DATA.search(text) and not MARKER.search(first)):
        return _read_stream(lines, start, status)
    if first.startswith("{") and not text.rstrip().endswith("|>"):
        payload = _parse(text, start + 1)
        if not (as_objects(payload.get("choices")) or isinstance(payload.get("output"), list) or failure_in(payload)):
            raise Unreadable(f"line {start + 1}: this JSON is no response: it has no choices, output or error")
        return _without_completions(Pasted("json", [payload], status=status))
    if (inner := _RESPONSE_KEY.search(text)) and not MARKER.search(text, 0, inner.start()):
        raise Unreadable(f"line {filled[0] + 1}: other text stands before the JSON response; remove it")
    if not MARKER.search(text) and spelling_of(text.lstrip()) not in ("stripped", "tags"):
        raise Unreadable(f"line {start + 1}: this is no SSE stream, no JSON response, and holds no Harmony")
    if _PROMPT.match(text.lstrip()):
        text = _PROMPT.split(text)[-1].partition("<|end|>")[2]  # the turn after the last message to the model
    return Pasted("text", [], text.lstrip("\n"))


def _decode(data: bytes) -> str:
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else json.detect_encoding(data)
    try:
        return data.decode(encoding).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"line {line}: not valid {encoding}; save the file as UTF-8") from None


def _skip_http_headers(lines: list[str]) -> tuple[int, int]:
    """`curl -i` prints a block for each response, 100 Continue included."""
    status, at = 200, 0
    while True:
        ahead = next((n for n in range(at, len(lines)) if lines[n].strip()), at)
        if ahead >= len(lines) or not (found := _STATUS_LINE.match(lines[ahead])):
            return status, at
        status, at = int(found[1]), ahead + 1
        while at < len(lines) and re.match(r"\s*(?!data:|event:)[\w-]+:", lines[at]):
            at += 1


def _read_stream(lines: list[str], start: int, status: int) -> Pasted:
    payloads, done, pending, began = [], False, list[str](), 0
    for number, line in enumerate([*lines[start:], ""], start + 1):
        field = _SSE_LINE.match(line)
        if line.strip() and not field:
            if line.startswith("curl: (") and not pending:
                continue  # curl's own word on a cut connection
            raise Unreadable(f"line {number}: not a line of an SSE stream, which begins with data:, event: or a colon")
        if field and field[1] == "data" and field[2].strip() == "[DONE]" and not pending:
            done = True
        elif field and field[1] == "data" and field[2].strip():
            began = began if pending else number
            pending.append(field[2])
        # Blank lines get lost in pasting, so an event ends where its JSON does.
        if pending and (not line.strip() or line.rstrip().endswith("}")):
            try:
                payloads.append(_parse("\n".join(pending), began))
                pending = []
            except Unreadable:
                if not line.strip() or len(pending) > _MAX_DATA_LINES:
                    raise
    if not payloads:
        raise Unreadable(f"line {start + 1}: the stream holds no event")
    return _without_completions(Pasted("sse", payloads, done=done, status=status))


def _parse(text: str, first_line: int) -> Json:
    try:
        value: Any = json.loads(text)
    except json.JSONDecodeError as error:
        raise Unreadable(
            f"line {first_line + error.lineno - 1}: invalid or cut-off JSON ({error.msg}: column {error.colno})"
        ) from None
    except (RecursionError, ValueError):
        raise Unreadable(f"line {first_line}: the JSON is nested too deeply, or holds too long a number") from None
    if not isinstance(value, dict):
        raise Unreadable(f"line {first_line}: the data is not a JSON object")
    return value


def _without_completions(pasted: Pasted) -> Pasted:
    """A response from /v1/completions is raw text in an envelope."""
    if pasted.payloads[0].get("object") != "text_completion":
        return pasted
    for payload in pasted.payloads:
        for choice in as_objects(payload.get("choices")):
            choice["delta" if pasted.form == "sse" else "message"] = {"content": as_text(choice.pop("text", ""))}
    return pasted
