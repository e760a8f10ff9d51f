"""One upstream response that is a turn: its bytes into facts, and whether it is over."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto

from ..base.codec import Json, load_object
from ..base.errors import Failure, Refusal
from ..base.sse import Framer, data_of, error_in, event_of, is_done
from ..base.upstream_errors import failure_in
from ..repairs import Repair
from ..request.upstream_request import Progress, UpstreamRequest
from .facts import Done, Fact, ResponseEnd, Unread
from .protocols import Demand, Source

# Whether a generation may be cancelled, since a recovery is sure to follow.
MayCancel = Callable[[Demand, Progress], bool]


class Phase(Enum):
    RUNNING = auto()
    COMPLETE = auto()  # the upstream has marked its end
    STOPPED = auto()  # it has ended with no such mark: in an error, say
    UNWANTED = auto()  # the rest is of no use, so the upstream should be stopped


class Generation:
    __slots__ = ("_may_cancel", "_turned_down", "failure", "framer", "is_whole", "phase", "request", "source")

    def __init__(
        self, request: UpstreamRequest, source: Source, max_event_bytes: int, may_cancel: MayCancel | None
    ) -> None:
        self._may_cancel = may_cancel
        self._turned_down: tuple[Repair, ...] = ()
        self.request = request
        self.source = source
        self.framer = Framer(max_event_bytes)
        self.phase = Phase.RUNNING
        self.failure: Failure | None = None
        self.is_whole = False  # it came unstreamed

    def facts_in(self, raw: bytes) -> Sequence[Fact]:
        data = data_of(raw)
        is_running = self.phase is Phase.RUNNING
        if data is not None and is_done(data):
            return [Done(raw), *(self.source.feed_done() if is_running else ())]
        if not is_running:
            return ()
        payload = None if data is None else load_object(data)
        if payload is None:
            return self._facts_in_unread(raw)
        may_be_an_error = "error" in payload or "message" in payload or "detail" in payload
        if may_be_an_error and (failure := failure_in(payload) or _marked_failure(raw)):
            return self._facts_in_error(payload, failure)
        return self.source.feed(raw, payload)

    def facts_in_whole(self, body: bytes) -> Sequence[Fact] | None:
        """None where the body is no turn."""
        self.is_whole = True
        payload = load_object(body)
        if not payload:
            return None
        failure = failure_in(payload)
        return [ResponseEnd(failure)] if failure else self.source.feed_whole(body, payload)

    def last_event(self) -> bytes:
        """A last event counts without its blank line, if it is whole."""
        event = self.framer.finish().rstrip(b"\r\n") + b"\n\n"
        data = data_of(event)
        try:
            is_whole = data is not None and (is_done(data) or load_object(data) is not None)
        except Refusal:
            return b""
        return event if is_whole else b""

    def end(self, end: ResponseEnd) -> None:
        if self.phase is Phase.RUNNING:
            self.failure = end.failure
            self.phase = Phase.COMPLETE if end.is_complete and not end.failure else Phase.STOPPED

    def cancel(self, failure: Failure | None = None) -> None:
        self.phase = Phase.UNWANTED
        self.failure = self.failure or failure

    def cancel_for(self, demand: Demand, progress: Callable[[], Progress]) -> bool:
        """Returns whether it was cancelled. A demand that has been turned down is not weighed again."""
        if self._may_cancel is None or demand.repair in self._turned_down:
            return False
        if not self._may_cancel(demand, progress()):
            self._turned_down += (demand.repair,)
            return False
        self.cancel()
        return True

    def _facts_in_unread(self, raw: bytes) -> Sequence[Fact]:
        if failure := _marked_failure(raw):
            return [ResponseEnd(failure)]
        unread = Unread(raw)
        return [*self.source.feed_broken(raw), unread] if unread.is_broken else [unread]

    def _facts_in_error(self, payload: Json, failure: Failure) -> Sequence[Fact]:
        """OpenRouter puts the error into a chunk, which may hold text too."""
        if not (payload.pop("error", None) and "choices" in payload):
            return [ResponseEnd(failure)]
        return [*self.source.feed(event_of(payload), payload), ResponseEnd(failure)]


def _marked_failure(raw: bytes) -> Failure | None:
    marked = error_in(raw)
    if marked is None:
        return None
    said = load_object(marked) or {"message": marked.decode(errors="replace")}
    return failure_in(said) or failure_in({"error": said})
