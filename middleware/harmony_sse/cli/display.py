"""A response as a plain client assembles it, and two of those side by side."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from rich import box
from rich.table import Table
from rich.text import Text

from ..apis.chat.chunk import read_choice
from ..apis.responses.items import text_of
from ..base.codec import Json, as_object, as_objects, as_text
from ..base.sse import payloads_in
from ..base.upstream_errors import failure_in
from ..harmony.markers import MARKER
from .pasted.ollama import as_chunk

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass
class Seen:
    reasoning: str = ""
    content: str = ""
    tool_calls: list[dict[str, str]] = field(default_factory=list)
    finish_reason: str | None = None
    error: str | None = None


def assemble(body: bytes) -> Seen:
    """From a chat, Responses or Ollama body, streamed or not. Of several choices, the first."""
    assembler = _Assembler()
    for payload in payloads_in(body):
        assembler.feed(as_chunk(payload))
    return assembler.finish()


class _Assembler:
    def __init__(self) -> None:
        self._reasoning: list[str] = []
        self._content: list[str] = []
        self._calls: dict[object, dict[str, list[str]]] = {}
        self._finish_reason: str | None = None
        self._error: str | None = None

    def feed(self, payload: Json) -> None:
        if failure := failure_in(as_object(payload.get("response")) or payload):
            self._error = failure.message
        self._add_responses_payload(payload)
        for choice in as_objects(payload.get("choices")):
            self._add_chat_choice(payload, choice)

    def finish(self) -> Seen:
        calls = [{key: "".join(pieces) for key, pieces in call.items()} for call in self._calls.values()]
        return Seen("".join(self._reasoning), "".join(self._content), calls, self._finish_reason, self._error)

    def _add_chat_choice(self, payload: Json, choice: Json) -> None:
        chunk = read_choice(b"", payload, choice, whole="message" in choice)
        if chunk.choice != 0:
            return
        self._reasoning.append(chunk.delta.reasoning)
        self._content.append(chunk.delta.content)
        self._finish_reason = chunk.finish or self._finish_reason
        for call in chunk.delta.calls:
            self._add_call(len(self._calls) if call.whole else call.index, call.name, call.arguments)

    def _add_responses_payload(self, payload: Json) -> None:
        kind = as_text(payload.get("type"))
        delta = as_text(payload.get("delta"))
        item = as_object(payload.get("item"))
        opens_call = kind.endswith("added") and "call_id" in item
        if kind in ("response.reasoning_text.delta", "response.reasoning.delta"):
            self._reasoning.append(delta)
        elif kind == "response.output_text.delta":
            self._content.append(delta)
        elif opens_call or kind == "response.function_call_arguments.delta":
            self._add_call(str(payload.get("output_index")), as_text(item.get("name")), delta)
        elif kind in ("response.completed", "response.incomplete"):
            self._finish_reason = kind.removeprefix("response.")
        elif "output" in payload:
            self._add_whole_response(payload)

    def _add_whole_response(self, response: Json) -> None:
        self._finish_reason = as_text(response.get("status")) or None
        for index, item in enumerate(as_objects(response["output"])):
            kind = item.get("type")
            if kind == "reasoning":
                self._reasoning.append(text_of(item))
            elif kind == "message":
                self._content.append(text_of(item))
            elif kind == "function_call":
                self._add_call(index, as_text(item.get("name")), text_of(item))

    def _add_call(self, index: object, name: str, arguments: str) -> None:
        call = self._calls.setdefault(index, {"name": [], "arguments": []})
        call["name"].append(name)
        call["arguments"].append(arguments)


def printable(text: str) -> str:
    """Model output must not be able to steer a terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def comparison(title: str, before: Seen, after: Seen, repairs: Iterable[str]) -> Table:
    names = ", ".join(repairs)
    table = Table(
        title=Text(title, "bold"),
        caption=Text(f"repairs: {names}" if names else "no repairs", "yellow"),
        title_justify="left",
        caption_justify="left",
        box=box.ROUNDED,
        expand=True,
    )
    table.add_column(style="dim", width=9)
    table.add_column("without harmony-sse", ratio=1, overflow="fold")
    table.add_column("with harmony-sse", ratio=1, overflow="fold")
    for (name, left), (_, right) in zip(_rows(before), _rows(after), strict=True):
        if left or right:
            table.add_row(name, left or Text("(none)", "dim"), right or Text("(none)", "dim"))
    return table


def _rows(seen: Seen) -> list[tuple[str, Text]]:
    calls = "\n".join(f"{call['name']}({call['arguments']})" for call in seen.tool_calls)
    ending = _marked(f"error: {seen.error}", "bold red") if seen.error else _marked(seen.finish_reason or "", "")
    return [
        ("reasoning", _marked(seen.reasoning, "cyan")),
        ("content", _marked(seen.content, "green")),
        ("calls", _marked(calls, "magenta")),
        ("ending", ending),
    ]


def _marked(text: str, style: str) -> Text:
    marked = Text(printable(text), style)
    marked.highlight_regex(MARKER.pattern, "bold red")
    return marked
