"""A Responses stream or body from the upstream, repaired in place."""

from __future__ import annotations

from dataclasses import replace

from ..asked import Asked
from ..codec import Json, as_count, as_object, as_objects, as_text, dumps, load_object
from ..errors import CUT_CONNECTION, Failure, failure_in
from ..harmony.ending import UNFINISHED, Ending, Stop, conclude, give_up
from ..harmony.events import Answer, Reasoning, Text
from ..harmony.markers import PATIENCE
from ..harmony.reader import TurnReader
from ..harmony.turn import Turn
from ..keepalive import KeepAlive
from ..lane import PROBE, PROBE_NUMBER, Render
from ..plan import Leg
from ..reply import Reply
from ..settings import Settings
from ..sse import data_of
from ..usage import Ledger
from .items import TEXT_DELTAS, CallItem, Item, TextItem
from .writer import TEXT_OF, ResponseWriter, status_of, text_of

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_OPENINGS = ("response.created", "response.queued", "response.in_progress")
KEEP_ALIVE = b": keep-alive\n\n"


class ResponsesReply(Reply):
    api = "responses"

    def __init__(self, asked: Asked, settings: Settings) -> None:
        super().__init__(asked, settings, Ledger("input_tokens", "output_tokens"))
        self.turn = Turn(asked.tools, replace(settings, tool_calls="whole"), self.repairs)
        self.reader = TurnReader(self.turn)
        self._writer = ResponseWriter(asked.model, settings.max_body_bytes, asked.exclude_reasoning)
        self._keepalive = KeepAlive(settings.keepalive)
        self._stop = Stop()
        self._leg = Leg("responses", b"")
        self._item: Item | None = None
        self._types: list[str] = []  # of this generation's items
        self._deltas = 0  # of this generation's earlier items
        self._last: tuple[bytes, Json] | None = None  # the upstream's own ending
        self._pending = b""  # written while concluding
        self._trailer: bytes | None = b""  # a [DONE], which some gateways add; None once all else is out

    @property
    def generated(self) -> int:
        return self.ledger.reported or self._deltas + self.reader.deltas

    @property
    def has_finished(self) -> bool:
        return self._last is not None

    def report_empty(self) -> bool:
        return True  # an empty `completed` would hide the failure

    def begin(self, leg: Leg) -> None:
        super().begin(leg)
        self._leg, self._stop, self._item, self._last = leg, Stop(), None, None
        self.reader, self._types, self._deltas, self._trailer = TurnReader(self.turn), [], 0, b""

    def _read(self, raw: bytes, payload: Json) -> bytes:
        kind, item = payload.get("type"), self._item
        if kind in TEXT_DELTAS and isinstance(item, TextItem):
            text = as_text(payload.get("delta"))
            out, events = item.delta(raw, payload, text)
            if self.streaming and out:
                self._splice = self._lanes.enter(raw, item.kind, text, events, self.reader, self._prove_lane)
            self.unwanted = self.turn.overrun > PATIENCE and not self.asked.runs_on
        else:
            out = self._structure(raw, payload, as_text(kind))
        if out:
            self._keepalive.quiet_since = None
        elif self._keepalive.due():
            out = KEEP_ALIVE
        return out if self.streaming else b""

    def _prove_lane(self, raw: bytes, field: Text, kind: Text) -> Render | bool:
        probe = load_object(data_of(raw) or b"") or {}
        plain = (probe.get("delta"), probe.get("sequence_number")) == (PROBE, PROBE_NUMBER) and not probe.get(
            "logprobs"
        )
        return plain and isinstance(self._item, TextItem) and self._item.fast_path(kind)

    def _structure(self, raw: bytes, event: Json, kind: str) -> bytes:
        writer = self._writer
        if kind in _OPENINGS:
            if self._leg.step and writer.response:
                return b""
            writer.response = writer.response or as_object(event.get("response"))
            return writer.forward(raw, event)
        if kind in _ENDINGS:
            return self._ending(raw, event)
        if kind == "response.output_item.added":
            return self._add(raw, event)
        if kind in TEXT_DELTAS and self._item is None:  # its item was never announced
            item = {"type": "message" if "output_text" in kind else "reasoning"}
            return self._add(b"", {"item": item}, keep=False) + self._read(raw, event)
        if kind == "response.output_item.done":
            out = b"" if self._item else self._add(b"", event, keep=False)
            done, self._item = self._item, None
            self._stop.odd_stop = as_object(event.get("item")).get("status") == "incomplete"
            return out + (done.done(raw, event) if done else b"")
        if self._item and ("item_id" in event or "output_index" in event):
            return self._item.event(raw, event)
        return writer.forward(raw, event) if "sequence_number" in event else raw

    def _add(self, raw: bytes, event: Json, keep: bool = True) -> bytes:
        turn, writer = self.turn, self._writer
        out = self._break_off()
        type = as_text(as_object(event.get("item")).get("type"))
        if type != "function_call" or self._types[-1:] != [type]:
            # The item before is over, and another follows it.
            self.reader.finish(natural=False, suspect=self._stop.odd_stop)
            out += writer.write(turn.take())
            self._deltas += self.reader.deltas
            self.reader = TurnReader(turn, spellings=self.asked.matched and not self._types)
        turn.separate()
        if len(self._types) < self.settings.max_calls + PATIENCE:
            self._types.append(type)
        if not keep:
            raw, event = (b"", {"type": "response.output_item.added", "output_index": -1, "item": event.get("item")})
        if kind := TEXT_OF.get(type):
            shown = keep and not (kind is Reasoning and self.asked.exclude_reasoning)
            self._item = TextItem(raw, event, writer, self.reader, kind, shown)
            return out + writer.close()
        if type == "function_call":
            self._item = CallItem(raw, event, writer, self.reader, len(turn.names))
        else:
            self._item = Item(raw, event, writer, self.reader)
        return out

    def _break_off(self) -> bytes:
        item, self._item = self._item, None
        if isinstance(item, CallItem):
            self._stop.odd_stop = True
        return item.break_off() if item else b""

    def _ending(self, raw: bytes, event: Json) -> bytes:
        response, out = as_object(event.get("response")), self._break_off()
        self._writer.response = self._writer.response or response
        if not self.turn.answered and not self.turn.called:
            # An answer or call that is in the final response, but was never streamed.
            for item in as_objects(response.get("output")):
                if item.get("type") in ("message", "function_call") and item["type"] not in self._types:
                    out += self._structure(b"", {"item": item}, "response.output_item.done")
        self._note_status(raw, event, response)
        return out

    def _note_status(self, raw: bytes, event: Json, response: Json) -> None:
        self._last, self.done = (raw, event), True
        if usage := as_object(response.get("usage")):
            self.ledger.note(usage)
        status = response.get("status") if event.get("type") == "response.completed" else None
        status = status or as_text(event.get("type")).removeprefix("response.")
        if status == "incomplete":
            filtered = as_object(response.get("incomplete_details")).get("reason") == "content_filter"
            self._stop.reason = "content_filter" if filtered else "length"
        elif status == "completed":
            self._stop.reason = "stop"
        else:
            self.error = failure_in(response) or Failure("the upstream's response failed", "upstream_error")

    def _whole(self, body: bytes, payload: Json) -> bytes | None:
        status = payload.get("status") or "completed"
        if not isinstance(payload.get("output"), list) or status not in ("completed", "incomplete"):
            return None
        out = [self._writer.start({**payload, "status": "in_progress", "output": []})]
        for item in as_objects(payload["output"]):
            kind = TEXT_OF.get(as_text(item.get("type")))
            delta = TEXT_DELTAS[kind is not Answer] if kind else "response.function_call_arguments.delta"
            events = [{"type": "response.output_item.added", "item": item, "output_index": -1}]
            if text := text_of(item):
                events.append({"type": delta, "delta": text, "output_index": -1})
            events.append({"type": "response.output_item.done", "item": item, "output_index": -1})
            out += (self._read(b"", event) for event in events)
        self.unwanted = False
        self._note_status(body, {"type": f"response.{status}", "response": payload, "whole": True}, payload)
        return b"".join(out) if self.streaming else b""

    def _unread(self, raw: bytes) -> bytes:
        return raw

    def _done(self, raw: bytes) -> bytes:
        if self._trailer is None:
            return raw
        self._trailer = raw
        return b""

    def _conclude(self) -> Ending:
        self._pending += self._break_off()
        stop, response = self._stop, as_object(self._last[1].get("response")) if self._last else {}
        budget = self._leg.budget or as_count(response.get("max_output_tokens"))
        stop.error, stop.out_of_tokens = self.error, bool(budget and self.generated >= budget)
        ending = conclude(self.reader, stop)
        # Behind a proxy, older vLLM reports a Harmony error here only by cutting the connection.
        if ending.failure and (ending.failure is UNFINISHED or ending.failure.code == CUT_CONNECTION):
            return replace(ending, recoverable=True)
        return ending

    def pause(self) -> bytes:
        out, self._pending = self._pending + self._writer.write(self.turn.take()), b""
        return out + self._writer.close() if self.streaming else b""

    def finish(self, ending: Ending) -> bytes:
        writer = self._writer
        if ending.failure and ending.failure.harmony:
            give_up(self.reader)
        out = self._pending + writer.write(self.turn.take())
        raw, event = self._last or (b"", {})
        base = as_object(event.get("response"))
        out += writer.close(cut=status_of(ending) != "completed")
        unchanged = (
            not self._leg.step
            and event.get("type") == f"response.{status_of(ending)}"
            and _summary(as_objects(base.get("output"))) == _summary(writer.output)
            and event.get("whole", False) is not self.streaming
        )
        usage = self.ledger.total(self.generated) if self.ledger.latest else None
        trailer, self._trailer, self.id = self._trailer or b"", None, as_text(writer.response.get("id"))
        if self.streaming:
            return out + (writer.forward(raw, event) if unchanged else writer.finish(ending, usage, base)) + trailer
        if ending.failure:
            return self.abort(ending.failure)
        return raw if unchanged else dumps(writer.final(ending, usage, base))

    def abort(self, failure: Failure) -> bytes:
        return self._writer.abort(failure) if self.streaming else dumps(failure.body())


def _summary(output: list[Json]) -> list[tuple[object, ...]]:
    return [(item.get("type"), item.get("name"), text_of(item)) for item in output]
