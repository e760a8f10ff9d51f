"""The lines of /api/chat into facts."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.codec import Json, as_count, as_object, as_objects, as_text
from ...harmony.events import CallDelta, Delta
from ...harmony.read.engine_text import Content
from ...request.upstream_request import UpstreamRequest
from ...stream.facts import Fact, Finish, Output, ResponseEnd
from ...stream.protocols import FastSource, Setup
from ...stream.slots import Kind, SlotFinder
from ..chat.generate import durations_in, usage_in
from ..chat.history import read_call
from ..openai_fields import CHAT_USAGE

_SLOTS = SlotFinder({"content": Kind.TEXT, "thinking": Kind.TEXT, "created_at": Kind.OTHER})


class Line(Output, gc=False):
    """One line of a stream, or an unstreamed response."""

    payload: Json

    @property
    def logprobs(self) -> list[Json]:
        return as_objects(self.payload.get("logprobs"))

    def show_only(self, answer: str) -> None:
        if self.payload.pop("logprobs", None):
            self.raw = b""


class OllamaSource(FastSource):
    may_cut_a_failed_turn = True  # at about the 32nd equal token in a row

    def __init__(self, setup: Setup, request: UpstreamRequest) -> None:
        self.content = Content.ANY_SPELLING if setup.options.is_claimed_by_name else Content.MAYBE_RAW
        self._usage = setup.usage

    def feed(self, raw: bytes, payload: Json) -> Sequence[Fact]:
        return self._facts_in(Line(raw, delta_in(payload), 0, False, True, payload))

    def feed_whole(self, body: bytes, payload: Json) -> Sequence[Fact] | None:
        if not is_a_turn(payload):
            return None
        found = self._facts_in(Line(body, delta_in(payload), 0, True, False, payload))
        return [*found, ResponseEnd(is_complete=False)]  # for one that is not done

    def finder_for(self, output: Output) -> SlotFinder | None:
        return None if output.logprobs else _SLOTS

    def skip(self, delta: Delta, count: int, last: bytes) -> Delta:
        return delta

    def _facts_in(self, line: Line) -> list[Fact]:
        payload = line.payload
        if not payload.get("done"):
            return [line]
        self._usage.note(CHAT_USAGE.read(usage_in(payload)))
        return [Finish(0, as_text(payload.get("done_reason")) or "stop"), line, durations_in(payload), ResponseEnd()]


class OllamaPeeker:
    may_pass = True

    def first_text(self, payload: Json, *, whole: bool) -> str | None:
        if not is_a_turn(payload):
            return None
        delta = delta_in(payload)
        return delta.reasoning or delta.content


def is_a_turn(payload: Json) -> bool:
    return isinstance(payload.get("done"), bool) and isinstance(payload.get("message"), dict)


def delta_in(payload: Json) -> Delta:
    message = as_object(payload.get("message"))
    calls = list(map(_call_in, as_objects(message.get("tool_calls"))))
    return Delta(as_text(message.get("thinking")), as_text(message.get("content")), calls)


def _call_in(entry: Json) -> CallDelta:
    call = read_call(entry)
    index = as_count(as_object(entry.get("function")).get("index"))
    return CallDelta(index, call.id, call.name, call.arguments or "{}", whole=True)
