"""A Responses stream or body from the upstream, repaired in place."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from ...base.codec import Json, as_count, as_object, as_objects, as_text, dumps, load_object
from ...base.errors import CUT_CONNECTION, Failure, LimitExceeded
from ...base.sse import data_of
from ...base.upstream_errors import failure_in
from ...harmony.ending import UNFINISHED, Ending, Stop, conclude, give_up
from ...harmony.events import Answer, Reasoning, Text
from ...harmony.fields import Content
from ...harmony.reader import TurnReader
from ...harmony.turn import Turn
from ...pipeline.fast_path import PROBE, PROBE_NUMBER, Lanes, Render
from ...pipeline.keepalive import KeepAlive
from ...pipeline.reply import Reply
from ...pipeline.usage import Ledger
from ...repairs import Repair
from ...request.options import Asked
from ...request.plan import Leg
from ...settings import Settings
from .items import CallItem, Item, Outbox, TextItem
from .writer import TEXT_DELTAS, TEXT_OF, ResponseWriter, status_of, text_of

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_OPENINGS = ("response.created", "response.queued", "response.in_progress")
_ADDED, _DONE = "response.output_item.added", "response.output_item.done"
_DELTA_OF: dict[Text | None, str] = dict(zip((Answer, Reasoning), TEXT_DELTAS, strict=True))
_HARMLESS = {Repair.HISTORY, Repair.REASONING_EFFORT}  # to the response
KEEP_ALIVE = b": keep-alive\n\n"


class ResponsesReply(Reply):
    api = "responses"

    def __init__(self, asked: Asked, settings: Settings) -> None:
        super().__init__(asked, settings, Ledger("input_tokens", "output_tokens"))
        self.turn = Turn(asked.tools, replace(settings, tool_calls="whole"), self.repairs)
        self.reader = TurnReader(self.turn, Content.PARSED)
        self._writer = ResponseWriter(asked.model, settings.max_body_bytes, asked.exclude_reasoning)
        self._outbox = Outbox(self._writer)
        self._keepalive = KeepAlive(settings.keepalive)
        self._leg = Leg("responses", b"")
        self._trailer: bytes | None = b""  # a [DONE], which some gateways add; None once all else is out
        self._reset()

    def _reset(self) -> None:
        self._reason: str | None = None
        self._has_cut_item = False
        self._open: list[Item] = []  # llama.cpp ends all its items together
        self._types: dict[str, int] = {}  # how many items of each
        self._latest_type = ""
        self._lane_mode: object = None
        self._deltas = 0  # of earlier readers
        self._final: Json | None = None  # the upstream's finished response
        self._final_event: Json | None = None  # None where it came unstreamed
        self._final_raw = b""

    @property
    def id(self) -> str:
        return as_text(self._writer.response.get("id"))

    @property
    def generated(self) -> int:
        return self.ledger.reported or self._deltas + self.reader.deltas

    @property
    def has_finished(self) -> bool:
        return self._final is not None

    def _begin(self, leg: Leg) -> None:
        self._leg, self.reader, self._trailer = leg, TurnReader(self.turn, Content.PARSED), b""
        self._reset()

    def _read(self, raw: bytes, payload: Json) -> bytes:
        self._writer.check()
        kind = as_text(payload.get("type"))
        item = None if kind == _ADDED else self._owner(payload)
        if kind in TEXT_DELTAS and item is None:  # its item was never announced
            item = self._add({"type": "message" if "output_text" in kind else "reasoning"}, announced=False)
        if kind in TEXT_DELTAS and isinstance(item, TextItem):
            text = as_text(payload.get("delta"))
            events, out = item.delta(raw, payload, text), self._outbox.drain()
            self.unwanted = self.turn.has_run_on and not self.asked.runs_on
            if self.streaming and out and item is self._open[-1]:
                if (mode := (item, item.rewritten, out == raw)) != self._lane_mode:
                    self._lane_mode, self._lanes = mode, Lanes()  # a lane is proved for one way of writing
                prove = partial(self._prove_lane, item, out == raw)
                self._splice = self._lanes.enter(raw, item.kind, text, events, self.reader, prove)
        else:
            self._structure(raw, payload, kind, item)
            out = self._outbox.drain()
        out += KEEP_ALIVE if self._keepalive.due(out) else b""
        return out if self.streaming else b""

    def _prove_lane(self, item: TextItem, as_it_came: bool, raw: bytes, field: Text, kind: Text) -> Render | bool:
        probe = load_object(data_of(raw) or b"") or {}
        plain = probe.get("delta") == PROBE and probe.get("sequence_number", PROBE_NUMBER) == PROBE_NUMBER
        return plain and not probe.get("logprobs") and item.fast_path(kind, as_it_came)

    def _owner(self, event: Json) -> Item | None:
        """The open item that an event is about: by its id, else by its type, else the latest."""
        named = as_object(event.get("item"))
        ids = [id for id in (event.get("item_id"), named.get("id"), named.get("call_id")) if id]
        for item in self._open:
            if item.out.fields.get("id") in ids or item.out.fields.get("call_id") in ids:
                return item
        if named:
            return next((item for item in self._open if item.out.fields.get("type") == named.get("type")), None)
        about_an_item = ids or "output_index" in event or "delta" in event
        return self._open[-1] if self._open and about_an_item else None

    def _structure(self, raw: bytes, event: Json, kind: str, item: Item | None) -> None:
        writer, fields = self._writer, as_object(event.get("item"))
        if kind in _ENDINGS:
            self._end_with(raw, event, as_object(event.get("response")), kind.removeprefix("response."))
        elif kind in _OPENINGS:
            if not (self._leg.step and writer.response):
                writer.response = writer.response or as_object(event.get("response"))
                self._outbox.then(partial(writer.forward, raw, event))
        elif kind == _ADDED:
            self._add(fields, announced=True).wait(raw, event)
        elif kind == _DONE and (item or not writer.has_used(fields)):
            item = item or self._add(fields, announced=False)
            self._open.remove(item)
            self._has_cut_item |= fields.get("status") == "incomplete"
            item.done(raw, event)
        elif item:
            item.event(raw, event)
        elif "item_id" not in event and kind != _DONE:
            self._outbox.then(partial(writer.forward, raw, event) if "sequence_number" in event else lambda: raw)

    def _add(self, fields: Json, announced: bool) -> Item:
        turn, outbox, type = self.turn, self._outbox, as_text(fields.get("type"))
        if len(self._open) > (limit := self.settings.max_calls) + 2:
            raise LimitExceeded("the number of open items", f"max_calls={limit}")
        if self._open:
            self._open[-1].move_on()
        if not type == self._latest_type == "function_call":
            self.reader.finish(natural=False, suspect=self._has_cut_item)
            outbox.write(turn.take())
            self._deltas += self.reader.deltas
            first = Content.ANY_SPELLING if self.asked.matched else Content.MAYBE_RAW
            self.reader = TurnReader(turn, Content.PARSED if self._types else first)
        turn.separate()
        if kind := TEXT_OF.get(type):
            item: Item = TextItem(fields, outbox, self.reader, kind)
        elif type == "function_call":
            item = CallItem(fields, outbox, self.reader, self._types.get(type, 0))
        else:
            item, type = Item(fields, outbox, self.reader), "other"
        hidden = kind is Reasoning and self.asked.exclude_reasoning
        if type == "other" and not announced:
            item.wait(b"", {"type": _ADDED, "item": fields, "output_index": None})
        elif type != "other" and (hidden or not announced or self._writer.has_used(fields)):
            item.rewrite()
        self._types[type], self._latest_type = self._types.get(type, 0) + 1, type
        self._open.append(item)
        return item

    def _break_off(self) -> None:
        items, self._open = self._open, []
        for item in items:
            self._has_cut_item |= isinstance(item, CallItem)
            item.break_off()

    def _end_with(self, raw: bytes, event: Json | None, response: Json, status: str) -> None:
        self._break_off()
        if not self.turn.answered and not self.turn.has_call:
            # An answer or call that is in the final response, but was never streamed.
            missing = [kind for kind in ("message", "function_call") if kind not in self._types]
            for fields in as_objects(response.get("output")):
                if fields.get("type") in missing:
                    self._structure(b"", {"item": fields}, _DONE, None)
        self._final, self._final_event, self._final_raw, self.done = response, event, raw, True
        if usage := as_object(response.get("usage")):
            self.ledger.note(usage)
        if status == "completed":  # the response in a `completed` event may say otherwise
            status = as_text(response.get("status")) or status
        if status == "incomplete":
            filtered = as_object(response.get("incomplete_details")).get("reason") == "content_filter"
            self._reason = "content_filter" if filtered else "length"
        elif status == "completed":
            self._reason = "stop"
        else:
            self.error = failure_in(response) or Failure("the upstream's response failed", "upstream_error")

    def _whole(self, body: bytes, payload: Json) -> bytes | None:
        """Read as the events that would have streamed it. They have no bytes, so their index is left wrong."""
        status = as_text(payload.get("status")) or "completed"
        if not isinstance(payload.get("output"), list) or status not in ("completed", "incomplete"):
            return None
        out = [self._writer.start({**payload, "status": "in_progress", "output": []})]
        for fields in as_objects(payload["output"]):
            kind = TEXT_OF.get(as_text(fields.get("type")))
            delta = _DELTA_OF.get(kind, "response.function_call_arguments.delta")
            deltas = [{"type": delta, "delta": text_of(fields)}] if text_of(fields) else []
            events: list[Json] = [{"type": _ADDED, "item": fields}, *deltas, {"type": _DONE, "item": fields}]
            for event in events:
                out.append(self._read(b"", {**event, "output_index": None}))
        self.unwanted = False
        self._end_with(body, None, payload, status)
        return b"".join(out) if self.streaming else b""

    def _unread(self, raw: bytes) -> bytes:
        if b"arguments.delta" in raw:
            self.turn.lose_event(in_call=True)
        return b"" if self.asked.exclude_reasoning and b"reasoning" in raw else raw

    def _done(self, raw: bytes) -> bytes:
        if self._trailer is None:
            return raw
        self._trailer = raw
        return b""

    def _conclude(self) -> Ending:
        self._break_off()
        budget = self._leg.budget or as_count((self._final or {}).get("max_output_tokens"))
        out_of_tokens = bool(budget and self.generated >= budget)
        stop = Stop(self._reason, error=self.error, out_of_tokens=out_of_tokens, odd_stop=self._has_cut_item)
        ending = conclude(self.reader, stop)
        if ending.recoverable and not ending.failure and stop.out_of_tokens:
            return Ending("length")
        # Behind a proxy, older vLLM reports a Harmony error here only by cutting the connection.
        if ending.failure and (ending.failure is UNFINISHED or ending.failure.code == CUT_CONNECTION):
            return replace(ending, recoverable=True)
        return ending

    def _give_up(self, ending: Ending) -> Ending:
        self._break_off()
        return give_up(self.reader, ending)

    def _make_way_for(self, leg: Leg) -> bytes:
        self.reader.abandon()
        self._outbox.write(self.turn.take())
        out = self._outbox.drain() + self._writer.close()
        return out if self.streaming else b""

    def finish(self, ending: Ending) -> bytes:
        writer, final, status = self._writer, self._final or {}, status_of(ending)
        self._outbox.write(self.turn.take())
        out = self._outbox.drain() + writer.close(cut=status != "completed")
        if self.asked.exclude_reasoning and final.get("output_messages"):  # vLLM's copy of the raw turn
            final, self._final = {**final, "output_messages": None}, None
        same_form = (self._final_event is not None) == self.streaming
        same_output = _summary(as_objects(final.get("output"))) == _summary(writer.output)
        same_status = self._final is not None and (final.get("status") or status) == status
        unchanged = same_form and same_output and same_status and not self._leg.step and not self.repairs - _HARMLESS
        if not (unchanged or self.repairs or self._leg.step or ending.failure or self.asked.exclude_reasoning):
            self.repairs.add(Repair.RESPONSE_SHAPE)
        if self._leg.step:
            final = final | ({"max_output_tokens": self.asked.budget} if self.asked.budget else {})
            if not self.streaming and final.get("id"):
                writer.response["id"] = final["id"]  # the one that an upstream with a store knows the answer by
        usage = self.ledger.total(self.generated) if self.ledger.latest or Repair.SALVAGED in self.repairs else None
        trailer, self._trailer = self._trailer or b"", None
        if not self.streaming and ending.failure:
            return self.abort(ending.failure)
        if not self.streaming:
            return self._final_raw if unchanged else dumps(writer.final(ending, usage, final))
        if unchanged and self._final_event:
            return out + writer.forward(self._final_raw, self._final_event) + trailer
        return out + writer.finish(ending, usage, final) + trailer

    def abort(self, failure: Failure) -> bytes:
        return self._writer.abort(failure) if self.streaming else dumps(failure.body())


def _summary(output: list[Json]) -> list[tuple[object, ...]]:
    return [(item.get("type"), item.get("name"), text_of(item)) for item in output]
