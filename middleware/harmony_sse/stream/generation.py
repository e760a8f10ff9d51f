"""One upstream response that is a turn: its events into facts, whether it is over, and its signs of life."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic

from ..base.codec import Json, load_object, load_object_except
from ..base.errors import Failure
from ..base.sse import data_of, error_in, event_of, is_done
from ..base.upstream_errors import failure_in
from ..request.upstream_request import UpstreamRequest
from .facts import Done, Fact, Gap, ResponseEnd, Unread
from .protocols import Sink, Source

_BROKEN_LINE = Failure("the upstream sent a line that is no JSON object", "upstream_error")


class Generation:
    """It alone knows whether the upstream has said all that is wanted of it."""

    def __init__(self, request: UpstreamRequest, source: Source) -> None:
        self.request = request
        self.source = source
        self.is_over = False
        self.is_complete = False  # the upstream has marked its end, and it is no error
        self.is_unwanted = False  # the rest is of no use, so the upstream should be stopped
        self.failure: Failure | None = None
        self.is_whole = False  # it came unstreamed
        self._is_ndjson = request.gets_ndjson

    def facts_in(self, raw: bytes) -> Sequence[Fact]:
        if self._is_ndjson:
            return self._facts_in_line(raw)
        data = data_of(raw)
        if data is not None and is_done(data):
            return [Done(raw), ResponseEnd()] if self.source.ends_at_done else [Done(raw)]
        if self.is_over:
            return ()
        payload = None if data is None else load_object_except(data, self.source.unparsed_key)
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

    def end(self, end: ResponseEnd) -> None:
        if not self.is_over:
            self.is_over = True
            self.is_complete = end.is_complete and not end.failure
            self.failure = end.failure

    def cancel(self, failure: Failure | None = None) -> None:
        self.is_over = True
        self.is_complete = False
        self.is_unwanted = True
        self.failure = self.failure or failure

    def _facts_in_line(self, line: bytes) -> Sequence[Fact]:
        """NDJSON has no comments, so a line that cannot be read was part of the turn."""
        if self.is_over:
            return ()
        payload = load_object(line)
        if payload is None:
            return [ResponseEnd(_BROKEN_LINE)]
        failure = failure_in(payload)
        return [ResponseEnd(failure)] if failure else self.source.feed(line, payload)

    def _facts_in_unread(self, raw: bytes) -> Sequence[Fact]:
        if failure := _marked_failure(raw):
            return [ResponseEnd(failure)]
        unread = Unread(raw)
        name = self.source.arguments_event
        is_a_gap = unread.is_broken and name in raw
        return [Gap(in_call=bool(name)), unread] if is_a_gap else [unread]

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


class KeepAlive:
    """For a stream whose text is held. Signs of life ride on upstream events, so there is no timer."""

    def __init__(self, interval: float, sink: Sink) -> None:
        self._interval = interval
        self._sink = sink
        self._quiet_since: float | None = None

    def unless(self, sent: bytes) -> bytes:
        """Call for each upstream event, with what goes out for it. Returns that, or a sign of life if one is due."""
        if sent:
            self._quiet_since = None
            return sent
        now = monotonic()
        if self._quiet_since is None:
            self._quiet_since = now
        elif self._interval and now - self._quiet_since >= self._interval:
            self._quiet_since = now
            return self._sink.keep_alive()
        return b""
