"""A Responses stream or body from the upstream, into facts. Each of its items is one message of the turn."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ...base.codec import Json, as_count, as_object, as_objects, as_text
from ...base.errors import Failure, LimitExceeded
from ...base.upstream_errors import failure_in
from ...harmony.events import Answer, CallDelta, Delta
from ...harmony.read.engine_text import Content
from ...harmony.tools import is_complete
from ...request.upstream_request import UpstreamRequest
from ...stream import facts
from ...stream.facts import Fact, Output
from ...stream.protocols import FastSource, Setup
from ...stream.slots import Kind, SlotFinder
from ..openai_fields import RESPONSES_USAGE
from .built_in import Unoffered
from .items import (
    ADDED,
    ARGUMENTS_DELTA,
    DELTA_OF,
    DONE,
    KIND_OF,
    TEXT_DELTAS,
    Final,
    ItemEvent,
    Opening,
    OtherEvent,
    Stage,
    UpstreamItem,
    text_of,
)

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_OPENINGS = ("response.created", "response.queued", "response.in_progress")
_SLOTS = SlotFinder({"delta": Kind.TEXT, "sequence_number": Kind.SEQUENCE, "obfuscation": Kind.OTHER})
_NOTHING = Delta()
_FAILED = Failure("the upstream's response failed", "upstream_error")


class ResponsesSource(FastSource):
    content = Content.PARSED
    may_cut_a_failed_turn = True  # as older vLLM does, behind a proxy
    arguments_event = b"arguments.delta"

    def __init__(self, setup: Setup, request: UpstreamRequest) -> None:
        self._setup = setup
        self._open: list[UpstreamItem] = []  # llama.cpp ends all its items together
        self._latest: UpstreamItem | None = None
        self._types = Counter[str]()  # of messages and calls
        self._ids: set[str] = set()
        self._has_cut_item = False
        self._unoffered = Unoffered(setup)

    def feed(self, raw: bytes, payload: Json) -> Sequence[Fact]:
        kind = as_text(payload.get("type"))
        if kind in _ENDINGS:
            return self._end(Final(raw, as_object(payload.get("response")), payload), kind.removeprefix("response."))
        if kind in _OPENINGS:
            self._unoffered.note_response(as_object(payload.get("response")))
            return [Opening(raw, payload)]
        respelled = self._unoffered.respelled(kind, payload)
        if respelled is not payload:
            return self._done(b"", respelled, None) if respelled else []
        if kind == ADDED:
            return self._add(raw, payload, as_object(payload.get("item")), is_announced=True)
        item = self._owner(payload)
        if kind == DONE:
            return self._done(raw, payload, item)
        if kind in TEXT_DELTAS:
            return self._text(raw, payload, item)
        if item:
            return self._other_event(raw, payload, item)
        return [] if "item_id" in payload else [OtherEvent(raw, payload)]

    def feed_whole(self, body: bytes, payload: Json) -> Sequence[Fact] | None:
        """Read as the events that would have streamed it. They have no bytes, so their index is left wrong."""
        status = as_text(payload.get("status")) or "completed"
        if not isinstance(payload.get("output"), list) or status not in ("completed", "incomplete"):
            return None
        self._unoffered.note_response(payload)
        found: list[Fact] = [Opening(b"", {"response": {**payload, "status": "in_progress", "output": []}})]
        for fields in as_objects(payload["output"]):
            for event in _events_of(fields):
                found += self.feed(b"", {**event, "output_index": None})
        return [*found, *self._end(Final(body, payload, None), status)]

    def finish(self) -> Sequence[Fact]:
        items = self._open
        self._open = []
        return [fact for item in items for fact in self._break_off(item)]

    def finder_for(self, output: Output) -> SlotFinder | None:
        return _SLOTS

    def skip(self, delta: Delta, count: int, last: bytes) -> Delta:
        if self._latest:
            self._latest.add_text(delta.text)
        return delta

    def _owner(self, event: Json) -> UpstreamItem | None:
        """The open item that an event is about: by its id, else by its type, else the latest."""
        named = as_object(event.get("item"))
        ids = [id for id in (event.get("item_id"), named.get("id"), named.get("call_id")) if id]
        for item in self._open:
            if item.has_one_of(ids):
                return item
        if named:
            return next((item for item in self._open if item.fields.get("type") == named.get("type")), None)
        is_about_an_item = bool(ids) or "output_index" in event or "delta" in event
        return self._open[-1] if self._open and is_about_an_item else None

    def _event(self, item: UpstreamItem, stage: Stage, raw: bytes, payload: Json, delta: Delta = _NOTHING) -> ItemEvent:
        is_current_text = item is self._latest and item.kind is not None
        ends_message = is_current_text and stage in (Stage.DONE, Stage.OVERTAKEN, Stage.BROKEN_OFF)
        may_repeat = is_current_text and stage is Stage.TEXT
        return ItemEvent(raw, delta, 0, ends_message, may_repeat, item, stage, payload)

    def _add(self, raw: bytes, payload: Json, fields: Json, *, is_announced: bool) -> list[Fact]:
        limit = self._setup.settings.max_calls
        if len(self._open) > limit + 2:
            raise LimitExceeded("the number of open items", f"max_calls={limit}")
        found = self._overtake(self._open[-1]) if self._open else []
        type = as_text(fields.get("type"))
        item = UpstreamItem(fields, self._types[type], is_announced=is_announced)
        previous = self._latest
        # The calls of a turn share one reader, which numbers them.
        if not (item.is_call and previous and previous.is_call):
            content = Content.PARSED if previous else self._first_content()
            found.append(facts.MessageStart(b"", _NOTHING, 0, False, False, content, self._has_cut_item))
        if item.kind or item.is_call:
            self._types[type] += 1
        self._ids.add(as_text(fields.get("id")))
        self._open.append(item)
        self._latest = item
        return [*found, self._event(item, Stage.ADDED, raw, payload)]

    def _first_content(self) -> Content:
        return Content.ANY_SPELLING if self._setup.options.is_claimed_by_name else Content.MAYBE_RAW

    def _overtake(self, item: UpstreamItem) -> list[Fact]:
        if item.kind:
            return [self._event(item, Stage.OVERTAKEN, b"", {})]
        return [] if item.is_call else [facts.OtherOutput(0, item.is_answer)]

    def _text(self, raw: bytes, payload: Json, item: UpstreamItem | None) -> list[Fact]:
        found: list[Fact] = []
        if item is None:
            fields = {"type": "message" if payload["type"] == DELTA_OF[Answer] else "reasoning"}
            found = self._add(b"", {}, fields, is_announced=False)
            item = self._open[-1]
        if item.kind is None:
            return self._other_event(raw, payload, item)
        text = as_text(payload.get("delta"))
        item.add_text(text)
        found.append(self._event(item, Stage.TEXT, raw, payload, _delta_of(item, text)))
        return found

    def _other_event(self, raw: bytes, payload: Json, item: UpstreamItem) -> list[Fact]:
        kind = as_text(payload.get("type"))
        if item.is_call and kind == ARGUMENTS_DELTA:
            limit = self._setup.settings.max_arguments_bytes
            if item.add_arguments(as_text(payload.get("delta"))) > limit:
                raise LimitExceeded("a tool call's arguments", f"max_arguments_bytes={limit}")
        event = self._event(item, Stage.OTHER, raw, payload)
        return [facts.OtherOutput(0), event] if item.kind and kind.startswith("response.refusal") else [event]

    def _done(self, raw: bytes, payload: Json, item: UpstreamItem | None) -> list[Fact]:
        fields = as_object(payload.get("item"))
        found: list[Fact] = []
        if item is None:
            if as_text(fields.get("id")) in self._ids - {""}:
                return []  # it has been ended before
            found = self._add(b"", {}, fields, is_announced=False)
            item = self._open[-1]
        self._open.remove(item)
        self._has_cut_item |= fields.get("status") == "incomplete"
        if item.is_call:
            streamed = item.arguments
            arguments = streamed if is_complete(streamed) else text_of(fields) or streamed
            return [*found, self._event(item, Stage.DONE, raw, payload, _call(item, item.fields | fields, arguments))]
        return [*found, *self._only_in_done(item, fields), self._event(item, Stage.DONE, raw, payload)]

    def _only_in_done(self, item: UpstreamItem, fields: Json) -> list[Fact]:
        if item.kind is None:
            return [facts.OtherOutput(0, item.is_answer)]
        found: list[Fact] = []
        if text := item.beyond_the_deltas(text_of(fields)):
            found.append(self._event(item, Stage.UNSTREAMED_TEXT, b"", {}, _delta_of(item, text)))
        if any("refusal" in part for part in as_objects(fields.get("content"))):
            found.append(facts.OtherOutput(0))
        return found

    def _break_off(self, item: UpstreamItem) -> list[Fact]:
        if item.is_call:
            self._has_cut_item = True
            return [self._event(item, Stage.BROKEN_OFF, b"", {}, _call(item, item.fields, item.arguments))]
        event = self._event(item, Stage.BROKEN_OFF, b"", {})
        return [event] if item.kind else [facts.OtherOutput(0, item.is_answer), event]

    def _end(self, final: Final, status: str) -> list[Fact]:
        response = final.response
        found = [*self.finish(), facts.Leftovers(self._never_streamed(response)), final]
        if usage := as_object(response.get("usage")):
            self._setup.usage.note(RESPONSES_USAGE.read(usage))
        if status == "completed":  # the response in a `completed` event may say otherwise
            status = as_text(response.get("status")) or status
        if status not in ("completed", "incomplete"):
            return [*found, facts.ResponseEnd(failure_in(response) or _FAILED)]
        budget = as_count(response.get("max_output_tokens"))
        return [*found, facts.Finish(0, _reason(response, status), self._has_cut_item, budget), facts.ResponseEnd()]

    def _never_streamed(self, response: Json) -> list[Fact]:
        missing = [type for type in ("message", "function_call") if not self._types[type]]
        items = [fields for fields in as_objects(response.get("output")) if fields.get("type") in missing]
        return [fact for fields in items for fact in self._done(b"", {"item": fields}, None)]


class ResponsesPeeker:
    def __init__(self) -> None:
        self.may_pass = True

    def first_text(self, payload: Json, *, whole: bool) -> str | None:
        kind = as_text(payload.get("type"))
        if kind == ADDED:
            self.may_pass = False  # the item may have to be another
        if kind in TEXT_DELTAS:
            return as_text(payload.get("delta"))
        if kind.endswith((".delta", ".done")):
            return None
        output = as_objects(payload.get("output"))
        return text_of(output[0]) if output else ""


def _events_of(fields: Json) -> list[Json]:
    text = text_of(fields)
    kind = DELTA_OF.get(KIND_OF.get(as_text(fields.get("type"))), ARGUMENTS_DELTA)
    deltas = [{"type": kind, "delta": text}] if text else []
    return [{"type": ADDED, "item": fields}, *deltas, {"type": DONE, "item": fields}]


def _delta_of(item: UpstreamItem, text: str) -> Delta:
    return Delta(content=text) if item.kind is Answer else Delta(reasoning=text)


def _call(item: UpstreamItem, fields: Json, arguments: str) -> Delta:
    id = as_text(fields.get("call_id"))
    name = as_text(fields.get("name"))
    return Delta(calls=[CallDelta(item.number, id, name, arguments, fields, whole=True)])


def _reason(response: Json, status: str) -> str:
    if status == "completed":
        return "stop"
    is_filtered = as_object(response.get("incomplete_details")).get("reason") == "content_filter"
    return "content_filter" if is_filtered else "length"
