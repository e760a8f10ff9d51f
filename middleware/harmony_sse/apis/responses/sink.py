"""Writes a Responses stream or body for an upstream that has sent one, changing only what has to change."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...base.codec import Json, as_object, as_objects, as_text
from ...harmony.events import Answer, Event, Reasoning
from ...harmony.read.ending import Ending
from ...repairs import Repair
from ...stream.facts import ChoiceEnd, Done, NextGeneration, Origin, Output, SideEvent
from ...stream.protocols import FastSink, MakeSink, Setup, Shortcut
from ...stream.usage import Counts
from ..openai_fields import RESPONSES_USAGE
from .items import Final, ItemEvent, Opening, OtherEvent, Stage, UpstreamItem, text_of
from .references import note_as_the_upstreams
from .relayed import Outbox, RelayedItem, relayed
from .tools import Shapes
from .updates import as_updated
from .writer import ResponseWriter, status_of

_OF_THE_REQUEST = {Repair.HISTORY, Repair.REASONING_EFFORT}


def in_place_sink_for(request: Json) -> MakeSink:
    return partial(InPlaceSink, Shapes(as_updated(request)), request.get("store") is True)


class InPlaceSink(FastSink):
    style: tuple[RelayedItem, bool, bool] | None = None  # the item, whether it is rewritten, whether its event passed

    def __init__(self, shapes: Shapes, is_stored: bool, setup: Setup, streaming: bool) -> None:
        self._is_stored = is_stored  # as the request asks, until the upstream says
        self._setup = setup
        self._streaming = streaming
        self._writer = ResponseWriter(setup, shapes)
        self._outbox = Outbox()
        self._items: dict[UpstreamItem, RelayedItem] = {}  # the open ones
        self._is_retried = False
        self._final: Final | None = None
        self._trailer: bytes | None = b""  # a [DONE], which some gateways add; None once all else is out

    def feed(self, events: list[Event], origin: Origin, is_undecided: Callable[[], bool]) -> bytes:
        if isinstance(origin, ItemEvent):
            out = self._relay(events, origin, is_undecided)
        elif isinstance(origin, SideEvent):
            out = self._side_event(origin)
        else:
            out = self._write(events, origin)
        self.id = self._writer.id
        self.is_stored_upstream = self._is_stored and self._streaming and self._writer.has_started
        return out

    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        writer = self._writer
        out = self._outbox.drain() + writer.close(cut=status_of(ending) != "completed")
        trailer = self._trailer or b""
        self._trailer = None
        final = self._final
        if final and self._is_true(final, ending):
            return out + writer.forward(final.raw, final.payload) + trailer if final.payload else final.raw
        self._note_untrue_final(ending)
        if not self._streaming:
            return writer.body(ending, self._usage(usage), self._base())
        out += writer.finish(ending, self._usage(usage), self._base())
        self.id = writer.id
        return out + trailer

    def shortcut(self, origin: Output, event: Reasoning | Answer | None) -> Shortcut | None:
        if self.style is None or not self._outbox.is_empty or event is None:
            return None
        item, is_rewritten, went_as_it_came = self.style
        if is_rewritten:
            return Shortcut(render=partial(self._writer.spliced, type(event)))
        return Shortcut(keeps_bytes=True, render=partial(self._writer.passed, item.out)) if went_as_it_came else None

    def _relay(self, events: list[Event], event: ItemEvent, is_undecided: Callable[[], bool]) -> bytes:
        if event.raw:
            self._writer.check()
        if event.stage is Stage.ADDED:
            self._items[event.item] = relayed(event.item, self._outbox, self._writer)
        is_last = event.stage in (Stage.DONE, Stage.BROKEN_OFF)
        item = self._items.pop(event.item) if is_last else self._items[event.item]
        item.feed(event, events, is_undecided())
        out = self._outbox.drain()
        self.style = (item, item.is_rewritten, out == event.raw) if out else None
        return out

    def _side_event(self, event: SideEvent) -> bytes:
        match event:
            case Done():
                return self._hold_trailer(event.raw)
            case Final():
                self._writer.check()
                self._final = event
                self.upstream_id = as_text(event.response.get("id"))
            case Opening():
                self._open(event)
            case OtherEvent() if "sequence_number" in event.payload:
                self._outbox.then(partial(self._writer.forward, event.raw, event.payload))
            case OtherEvent():
                self._outbox.then(lambda: event.raw)
            case _:
                return event.raw
        return self._outbox.drain()

    def _write(self, events: list[Event], origin: Origin) -> bytes:
        """For events that came of no item."""
        if events:
            self._outbox.then(partial(self._writer.write, events))
        out = self._outbox.drain()
        if isinstance(origin, NextGeneration):
            self._is_retried = True
            self._final = None
            self.upstream_id = ""
            self._trailer = b""
            return out + self._writer.close()
        if isinstance(origin, ChoiceEnd):
            self._end_output(origin.ending)
        return out

    def _end_output(self, ending: Ending) -> None:
        if self._is_retried and not self._streaming and self.upstream_id:
            self._writer.rename(self.upstream_id)  # an upstream with a store knows the answer by it
        if self._setup.notes and not ending.failure:
            note_as_the_upstreams(self._setup.notes, self._writer.id)

    def _hold_trailer(self, raw: bytes) -> bytes:
        if self._trailer is None:
            return raw
        self._trailer = raw
        return b""

    def _open(self, opening: Opening) -> None:
        writer = self._writer
        response = as_object(opening.payload.get("response"))
        if not opening.raw:
            self._outbox.then(partial(writer.start, response))
        elif not (self._is_retried and writer.has_started):
            self._is_stored = response.get("store", self._is_stored) is True
            writer.adopt(response)
            self._outbox.then(partial(writer.forward, opening.raw, opening.payload))

    def _is_true(self, final: Final, ending: Ending) -> bool:
        """Whether the upstream's finished response says just what has gone out."""
        if self._is_retried or self._setup.repairs - _OF_THE_REQUEST or not final.is_intact:
            return False
        if (final.payload is not None) != self._streaming or (ending.failure and not self._streaming):
            return False
        status = status_of(ending)
        has_same_output = _summary(as_objects(final.response.get("output"))) == _summary(self._writer.output)
        return has_same_output and (final.response.get("status") or status) == status

    def _note_untrue_final(self, ending: Ending) -> None:
        is_explained = self._setup.repairs or self._is_retried or ending.failure
        if not is_explained and not (self._final and self._final.is_hidden):
            self._setup.repairs.add(Repair.RESPONSE_SHAPE)

    def _base(self) -> Json:
        """What the finished response keeps of the upstream's."""
        base = self._final.response if self._final else {}
        if not self._is_retried:
            return base
        budget = self._setup.options.budget
        return base | {"max_output_tokens": budget} if budget else base

    def _usage(self, usage: Counts | None) -> Json | None:
        if usage is None or usage.lacks_the_prompt:
            return None
        is_known = usage.origin is not None or Repair.SALVAGED in self._setup.repairs
        return RESPONSES_USAGE.write(usage) if is_known else None


def _summary(output: list[Json]) -> list[tuple[object, ...]]:
    return [(item.get("type"), item.get("name"), text_of(item)) for item in output]
