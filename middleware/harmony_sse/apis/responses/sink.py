"""Writes a Responses stream or body for an upstream that has sent one, changing only what has to change."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ...base.codec import Json, as_object, as_objects, as_text, dumps
from ...base.errors import Failure
from ...base.sse import KEEP_ALIVE
from ...harmony.events import Answer, Event, Reasoning
from ...harmony.read.ending import Ending
from ...repairs import Repair
from ...stream.facts import Done, Output, SideEvent
from ...stream.protocols import MakeSink, Setup, Shortcut, Sink
from ...stream.reply import KeepAlive
from ...stream.usage import Counts
from ..openai_fields import RESPONSES_USAGE
from .items import Final, ItemEvent, Opening, OtherEvent, Stage, UpstreamItem, text_of
from .references import note_as_the_upstreams
from .relayed import Outbox, RelayedItem, relayed
from .tools import Shapes
from .writer import ResponseWriter, status_of

_OF_THE_REQUEST = {Repair.HISTORY, Repair.REASONING_EFFORT}


def in_place_sink_for(request: Json) -> MakeSink:
    return partial(InPlaceSink, Shapes(request), request.get("store") is True)


class InPlaceSink(Sink):
    def __init__(self, shapes: Shapes, is_stored: bool, setup: Setup, streaming: bool) -> None:
        self._is_stored = is_stored  # as the request asks, until the upstream says
        self._setup = setup
        self._streaming = streaming
        self._writer = ResponseWriter(setup, shapes)
        self._outbox = Outbox()
        self._keepalive = KeepAlive(setup.settings.keepalive)
        self._items: dict[UpstreamItem, RelayedItem] = {}  # the open ones
        self._style: tuple[RelayedItem, bool, bool] | None = None
        self._is_retried = False
        self._final: Final | None = None
        self._trailer: bytes | None = b""  # a [DONE], which some gateways add; None once all else is out

    @property
    def id(self) -> str:
        return self._writer.id

    @property
    def upstream_id(self) -> str:
        return as_text(self._final.response.get("id")) if self._final else ""

    @property
    def is_stored_upstream(self) -> bool:
        return self._is_stored and self._streaming and self._writer.has_started

    @property
    def style(self) -> object:
        return self._style

    def feed(self, events: list[Event], origin: Output, *, is_undecided: Callable[[], bool]) -> bytes:
        if origin.raw:
            self._writer.check()
        if not isinstance(origin, ItemEvent):
            self._write(events)
            return self._drain()
        if origin.stage is Stage.ADDED:
            self._items[origin.item] = relayed(origin.item, self._outbox, self._writer)
        is_last = origin.stage in (Stage.DONE, Stage.BROKEN_OFF)
        item = self._items.pop(origin.item) if is_last else self._items[origin.item]
        item.feed(origin, events, is_undecided())
        out = self._drain()
        self._style = (item, item.is_rewritten, out == origin.raw) if out else None
        return out

    def side_event(self, event: SideEvent) -> bytes:
        match event:
            case Done():
                return self._hold_trailer(event.raw)
            case Final():
                self._writer.check()
                self._final = event
            case Opening():
                self._open(event)
            case OtherEvent() if "sequence_number" in event.payload:
                self._outbox.then(partial(self._writer.forward, event.raw, event.payload))
            case OtherEvent():
                self._outbox.then(lambda: event.raw)
            case _:
                return event.raw if self._streaming else b""
        return self._drain()

    def pause(self, events: list[Event]) -> bytes:
        self._is_retried = True
        self._final = None
        self._trailer = b""
        self._write(events)
        out = self._outbox.drain() + self._writer.close()
        return out if self._streaming else b""

    def end_choice(self, index: int, events: list[Event], ending: Ending) -> bytes:
        self._write(events)
        out = self._outbox.drain()
        if self._is_retried and not self._streaming and self.upstream_id:
            self._writer.rename(self.upstream_id)  # an upstream with a store knows the answer by it
        if self._setup.notes and not ending.failure:
            note_as_the_upstreams(self._setup.notes, self.id)
        return out if self._streaming else b""

    def finish(self, ending: Ending, usage: Counts | None) -> bytes:
        return self._last_events(ending, usage)

    def abort(self, failure: Failure) -> bytes:
        return self._writer.abort(failure) if self._streaming else dumps(failure.body())

    def fast_path(self, origin: Output, events: list[Event]) -> Shortcut | None:
        if self._style is None or not self._outbox.is_empty or not events:
            return None
        item, is_rewritten, went_as_it_came = self._style
        if is_rewritten:
            return Shortcut(
                render=partial(self._writer.spliced, Answer if isinstance(events[0], Answer) else Reasoning)
            )
        return Shortcut(keeps_bytes=True, render=partial(self._writer.passed, item.out)) if went_as_it_came else None

    def _last_events(self, ending: Ending, usage: Counts | None) -> bytes:
        writer = self._writer
        out = self._outbox.drain() + writer.close(cut=status_of(ending) != "completed")
        trailer = self._trailer or b""
        self._trailer = None
        final = self._final
        if final and self._is_true(final, ending):
            return out + writer.forward(final.raw, final.payload) + trailer if final.payload else final.raw
        self._note_untrue_final(ending)
        base = self._base()
        if self._streaming:
            return out + writer.finish(ending, self._usage(usage), base) + trailer
        return self.abort(ending.failure) if ending.failure else dumps(writer.final(ending, self._usage(usage), base))

    def _write(self, events: list[Event]) -> None:
        if events:
            self._outbox.then(partial(self._writer.write, events))

    def _drain(self) -> bytes:
        out = self._outbox.drain()
        if not self._streaming:
            return b""
        return KEEP_ALIVE if self._keepalive.is_due(out) else out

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
        is_known = usage is not None and usage.origin is not None
        is_salvaged = Repair.SALVAGED in self._setup.repairs
        return (
            RESPONSES_USAGE.write(usage) if usage and (is_known or is_salvaged) and not usage.lacks_the_prompt else None
        )


def _summary(output: list[Json]) -> list[tuple[object, ...]]:
    return [(item.get("type"), item.get("name"), text_of(item)) for item in output]
