"""One client response in the making: upstream bytes in, client bytes out, across every generation."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Literal

from ..base.codec import Json, load_object
from ..base.errors import Failure, Refusal
from ..base.sse import Framer, data_of, error_in, is_done
from ..base.upstream_errors import failure_in
from ..harmony.ending import EMPTY, Ending
from ..repairs import Repair
from ..request.options import Asked
from ..request.plan import Leg
from ..settings import Settings
from .fast_path import Lanes, Splice
from .usage import Ledger


class Reply(ABC):
    """Call `begin`, `feed` (or `feed_whole`), `end` and `conclude` for each generation, then `settle` and `finish`."""

    api: Literal["chat", "responses"] = "chat"
    translates = False  # the client's wire format is not the upstream's

    def __init__(self, asked: Asked, settings: Settings, ledger: Ledger) -> None:
        self.asked = asked
        self.settings = settings
        self.ledger = ledger
        self.repairs: set[Repair] = set()
        self.streaming = asked.stream
        self.error: Failure | None = None
        self.done = False  # the upstream has marked the end of this generation
        self.unwanted = False  # the rest of this generation is of no use, so it should be stopped
        self._splice: Splice | None = None
        self._lanes = Lanes()
        self._framer = Framer(settings.max_event_bytes)

    @property
    def over(self) -> bool:
        return self.done or self.unwanted or self.error is not None

    @property
    def splice(self) -> Splice | None:
        """The fast path, while the next packet may be one plain event. It gives None for any other."""
        return self._splice if self._splice and not self._framer.buffer else None

    @property
    def spent(self) -> int:
        """Tokens in all generations so far."""
        return self.ledger.earlier + self.generated

    def begin(self, leg: Leg, streamed: bool | None = None) -> bytes:
        """A generation begins. `streamed` is its form, where it has one. Returns what was left of the one before."""
        if streamed is not None and not leg.step and not self.translates:
            self.streaming = streamed
        out = b""
        if leg.step:
            generated = max(self.generated, leg.replaces)
            out = self._make_way_for(leg)
            self.ledger.next_generation(generated)
        self.ledger.note_prompt(leg.prompt_size)
        self.repairs |= leg.repairs
        self.error, self.done, self.unwanted, self._lanes = None, False, False, Lanes()
        self._framer = Framer(self.settings.max_event_bytes)
        self._begin(leg)
        return out

    def feed(self, data: bytes) -> bytes:
        """What the client gets for some bytes of an event stream."""
        out, framer, limit = [], self._framer, self.settings.max_event_bytes
        try:
            for raw in framer.feed(data):
                if len(raw) > limit:
                    framer.check(raw)
                spliced = self._splice(raw) if self._splice else None
                out.append(self._event(raw) if spliced is None else spliced)
            if framer.buffer:
                framer.check()
        except Refusal as refusal:
            self.fail(refusal.failure)
        return b"".join(out)

    def feed_whole(self, body: bytes) -> bytes | None:
        """The same for an unstreamed response. None where it is none that can be read."""
        try:
            payload = load_object(body)
            if payload and (failure := failure_in(payload)):
                self.error = failure
                return b""
            out = self._whole(body, payload) if payload else None
        except Refusal as refusal:
            self.fail(refusal.failure)
            return b""
        self.done = out is not None
        return out

    def end(self, failure: Failure | None = None) -> bytes:
        """The upstream has ended, or failed. A last event counts without its blank line, if it is whole."""
        rest = self._framer.finish().rstrip(b"\r\n")
        data = data_of(rest + b"\n\n")
        try:
            whole = data is not None and (is_done(data) or load_object(data) is not None)
        except Refusal:
            whole = False
        out = self.feed(rest + b"\n\n") if whole else b""
        self._leave_fast_path()
        if not self.over:
            self.error = failure
        return out

    def fail(self, failure: Failure) -> None:
        self._leave_fast_path()
        self.error, self.unwanted = self.error or failure, True
        self._framer.finish()

    def conclude(self) -> Ending:
        self._leave_fast_path()
        try:
            return self._conclude()
        except Refusal as refusal:
            return Ending(failure=refusal.failure)

    def settle(self, ending: Ending) -> Ending:
        """No other generation follows. Returns how the turn ends for the client."""
        final = self._give_up(ending)
        if final.recoverable and not final.failure and self.empty_is_error:
            return Ending(failure=EMPTY)
        if final.failure and self.asked.exclude_reasoning:
            return replace(final, failure=final.failure.without_output())
        return final

    def answer_with_a_status(self) -> None:
        """Nothing has gone out, so an error need not be an event."""
        self.streaming = False

    def _event(self, raw: bytes) -> bytes:
        if self._splice:
            self._leave_fast_path()
        data = data_of(raw)
        if data is not None and len(data) < 16 and is_done(data):
            return self._done(raw)
        if self.done or self.unwanted or self.error:
            return b""
        payload = None if data is None else load_object(data)
        if payload is None or "error" in payload or "message" in payload or "detail" in payload:
            self.error = _failure_in(raw, payload)
        if self.error:
            return self._read(raw, payload) if payload and payload.pop("error", None) and "choices" in payload else b""
        return self._unread(raw) if payload is None else self._read(raw, payload)

    def _leave_fast_path(self) -> None:
        self._splice = None
        self._lanes.leave()

    @property
    @abstractmethod
    def id(self) -> str: ...

    @property
    @abstractmethod
    def generated(self) -> int:
        """Tokens in this generation, or the fewest that it can have had."""

    @property
    @abstractmethod
    def has_finished(self) -> bool:
        """Whether the upstream has given a finish reason."""

    @abstractmethod
    def _read(self, raw: bytes, payload: Json) -> bytes: ...

    @abstractmethod
    def _whole(self, body: bytes, payload: Json) -> bytes | None: ...

    @abstractmethod
    def _unread(self, raw: bytes) -> bytes:
        """A comment, or an event that cannot be read."""

    @abstractmethod
    def _done(self, raw: bytes) -> bytes: ...

    @abstractmethod
    def _conclude(self) -> Ending: ...

    @abstractmethod
    def _make_way_for(self, leg: Leg) -> bytes:
        """A recovery has been accepted: what can go out before it begins."""

    @abstractmethod
    def _begin(self, leg: Leg) -> None: ...

    @abstractmethod
    def _give_up(self, ending: Ending) -> Ending: ...

    @abstractmethod
    def finish(self, ending: Ending) -> bytes:
        """The rest of the stream, or the whole unstreamed body."""

    @abstractmethod
    def abort(self, failure: Failure) -> bytes:
        """An error ending that trusts none of the state, for use after a bug."""

    @property
    def empty_is_error(self) -> bool:
        """In the Responses API, an empty `completed` would hide the failure."""
        return self.api == "responses" or self.settings.on_empty == "error"


def _failure_in(raw: bytes, payload: Json | None) -> Failure | None:
    if payload and (failure := failure_in(payload)):
        return failure
    if (marked := error_in(raw)) is None:
        return None
    said = load_object(marked) or {"message": marked.decode(errors="replace")}
    return failure_in(said) or failure_in({"error": said})
