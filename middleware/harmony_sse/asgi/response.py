"""The upstream's response to one request, as it arrives. It feeds the reply, and does no I/O.

The reply hears of a response only once that has proved to be a turn. So one that is turned away
leaves no trace in it.
"""

from __future__ import annotations

from enum import Enum, auto

from msgspec.structs import replace
from starlette.types import Message

from ..base.errors import TIMED_OUT, Failure, LimitExceeded, OwnFailure
from ..base.http import EVENT_STREAM, NDJSON, READABLE, Headers, Inflater, has_type, header
from ..base.ndjson import LineFramer
from ..base.sse import Framer
from ..base.upstream_errors import failure_of, is_about, parse_failure_in, refusal_in
from ..harmony.read.ending import Ending
from ..repairs import Repair
from ..request.recovery import Recovery
from ..request.refusals import REFUSED
from ..request.upstream_request import UpstreamRequest
from ..stream.protocols import Demand
from ..stream.reply import Reply
from ..stream.template import Splice

_CUT_OFF = Failure("the upstream's response was cut off", "upstream_error")


class _Form(Enum):
    UNKNOWN = auto()
    STREAM = auto()
    WHOLE = auto()  # buffered: JSON, or any status but 200
    NO_TURN = auto()  # buffered: the answer to a question, or a 200 that has proved to be something else


class Response:
    def __init__(self, reply: Reply, request: UpstreamRequest, recovery: Recovery | None) -> None:
        """With no `recovery` the generation is never cancelled, and a reason to do so is only counted."""
        self.request = request
        self.status = 0
        self.headers: Headers = []
        self.body = b""  # where it was buffered; decompressed
        self.has_ended = False
        self.ending: Ending | None = None  # it stays None where the response is no turn, such as a 401
        self._reply = reply
        self._recovery = recovery
        self._declined: tuple[Repair, ...] = ()  # the demands that are not weighed again
        self._form = _Form.NO_TURN if request.is_question else _Form.UNKNOWN
        self._is_begun = False
        self._buffer = bytearray()
        self._inflater: Inflater | None = None
        self._framer = (LineFramer if request.gets_ndjson else Framer)(reply.setup.settings.max_event_bytes)

    @property
    def splice(self) -> Splice | None:
        """The fast path, while the next packet may be one plain event."""
        return None if self._framer.buffer else self._reply.splice

    @property
    def is_stream(self) -> bool:
        return self._form is _Form.STREAM

    @property
    def is_plain_stream(self) -> bool:
        """Whether more events may come, uncompressed."""
        return self._form is _Form.STREAM and not self._inflater and not self.has_ended

    @property
    def is_buffered(self) -> bool:
        return self._form in (_Form.WHOLE, _Form.NO_TURN) and self.has_ended

    @property
    def original(self) -> bytes:
        """A buffered body as it came."""
        return bytes(self._buffer) if self._inflater else self.body

    @property
    def has_said_all(self) -> bool:
        """Whether the turn can be judged. A response that just stops may be followed by the exception behind it."""
        if self._is_begun and self._reply.generation.is_over:
            return True
        if self.is_stream:
            return self.has_ended and self._reply.has_finish_reasons
        return self.is_buffered and self.status == 200

    @property
    def is_final(self) -> bool:
        """Whether its ending is the client's, so that no other request follows."""
        ending = self.ending
        return ending is not None and (ending.good if self.request.step else not ending.recoverable)

    @property
    def is_unexplained(self) -> bool:
        """Whether only an exception from the app could make it a turn that can be recovered."""
        if self.is_stream:
            return self.ending is None and self._reply.is_past_reasoning
        return self.status == 500 and parse_failure_in(self.status, self.body) is None

    @property
    def may_refuse_its_schema(self) -> bool:
        """An engine that compiles it late says so inside a stream that has begun."""
        if self.request.schema is None:
            return False
        if self.ending is None:
            return self.status in (*REFUSED, 500)
        return self.ending.failure is not None and not self._reply.generated

    @property
    def is_unwanted(self) -> bool:
        return self._is_begun and self._reply.generation.is_unwanted

    def says_the_same(self, body: bytes, ending: Ending) -> bool:
        """Whether this response, as it came, has that body or already reports that ending's error."""
        if not self.is_buffered:
            return False
        failure = self.ending.failure if self.ending else None
        if failure is None or failure is not ending.failure:
            return body == self.body
        has_openai_shape = bool(failure.original) and b'"error"' in self.body[:64]
        return self.status >= 400 and has_openai_shape

    def fault_of_upstream(self, exception: Exception | None) -> Failure | None:
        """For a response that is no turn. None where it only refuses the request."""
        if self.status >= 500 and self.is_buffered:
            return refusal_in(self.status, self.body)
        if exception:
            return failure_of(exception)
        return _CUT_OFF if self.status >= 500 else None

    def read(self, message: Message) -> bytes:
        """What the client's stream gets for a message of the app's."""
        if message["type"] == "http.response.start":
            return self._start(message)
        if message["type"] != "http.response.body":
            return b""
        try:
            return self._take(bytes(message.get("body", b"")), more=bool(message.get("more_body")))
        except OwnFailure as own:
            if self.request.is_question:
                self.has_ended = True
                return b""
            out = self._begin()
            self.fail(own.failure)
            return out

    def feed(self, data: bytes) -> bytes:
        """The same for some bytes of an event stream that has begun."""
        reply = self._reply
        framer = self._framer
        out = []
        try:
            for event in framer.feed(data):
                framer.check(event)
                spliced = reply.splice(event) if reply.splice else None
                if spliced is not None:
                    out.append(spliced)
                    continue
                out.append(reply.feed(event))
                if reply.setup.demands:
                    self._weigh(reply.take_demand())
            if framer.buffer:
                framer.check(framer.buffer)
        except OwnFailure as own:
            self.fail(own.failure)
        return b"".join(out)

    def fail(self, failure: Failure) -> None:
        """For a failure of our own, such as a limit."""
        self._reply.fail(failure)
        self._framer.finish()

    def conclude(self, exception: Exception | None) -> bytes:
        """Nothing more comes. Sets `ending`, if the response was a turn."""
        if self._form is _Form.NO_TURN:
            return b""
        failure = failure_of(exception) if exception else None
        if self._is_begun:
            out = self.feed(self._framer.finish())
        elif self.is_buffered and self.status == 200:
            out = self._begin()
            whole = self._feed_whole()
            if whole is None:
                self._form = _Form.NO_TURN
                return out
            out += whole
            failure = None
        elif failure := self._failed_turn(failure):
            out = self._begin()
        else:
            return b""
        last, ending = self._reply.conclude(failure)
        self.ending = replace(ending, recoverable=True) if self._leaves_it_to_chat(ending) else ending
        return out + last

    def _weigh(self, demand: Demand | None) -> None:
        if demand is None or demand.repair in self._declined:
            return
        if self._recovery is None:
            self._reply.setup.repairs.add(demand.repair)
        elif self._recovery.allows_cancel(self._reply.progress(), is_free=demand.is_free):
            self._reply.interrupt(demand)
        else:
            self._declined += (demand.repair,)

    def _feed_whole(self) -> bytes | None:
        try:
            return self._reply.feed_whole(self.body)
        except OwnFailure as own:
            self.fail(own.failure)
            return b""

    def _leaves_it_to_chat(self, ending: Ending) -> bool:
        if ending.failure is None or ending.failure.code == TIMED_OUT:  # an engine that is slow must not get more work
            return False
        return self.request.is_our_choice and not self._reply.generated

    def _begin(self) -> bytes:
        if self._is_begun:
            return b""
        self._is_begun = True
        streamed = None if self.status != 200 or self._form is _Form.UNKNOWN else self.is_stream
        return self._reply.begin(self.request, streamed=streamed)

    def _start(self, message: Message) -> bytes:
        self.status = message["status"]
        self.headers = list(message.get("headers", ()))
        encoding = header(self.headers, b"content-encoding").strip().lower()
        self._inflater = Inflater() if encoding in READABLE else None
        if self.request.is_question:
            return b""
        is_readable = encoding in (b"", b"identity", *READABLE)
        if self.status != 200 or not is_readable:
            self._form = _Form.WHOLE
        elif has_type(self.headers, NDJSON if self.request.gets_ndjson else EVENT_STREAM):
            self._form = _Form.STREAM
            return self._begin()
        return b""

    def _take(self, data: bytes, *, more: bool) -> bytes:
        if self._form is _Form.UNKNOWN and (data.strip() or not more):
            self._form = self._form_of(data)
        if self._form is _Form.STREAM:
            out = self._begin() + self.feed(self._inflated_event(data))
        else:
            out = b""
            self._keep(data, more)
        self.has_ended = not more
        return out

    def _form_of(self, first: bytes) -> _Form:
        """A content type can be wrong or missing, so the first bytes say what this is."""
        openings = (b"{",) if self.request.gets_ndjson else (b"d", b"e", b":")
        looks_like_events = first.lstrip(b"\xef\xbb\xbf \r\n").startswith(openings)
        was_asked_for = self._reply.setup.options.stream or self.request.is_streamed_for_us
        return _Form.STREAM if was_asked_for and looks_like_events else _Form.WHOLE

    def _inflated_event(self, data: bytes) -> bytes:
        if not self._inflater:
            return data
        return self._inflater.feed(data, self._reply.setup.settings.max_event_bytes, "max_event_bytes")

    def _keep(self, data: bytes, more: bool) -> None:
        limit = self._reply.setup.settings.max_body_bytes
        self._buffer += data
        if len(self._buffer) > limit:
            raise LimitExceeded("the response", f"max_body_bytes={limit}")
        if more:
            return
        if self._inflater:
            self.body = self._inflater.feed(bytes(self._buffer), limit, "max_body_bytes")
        else:
            self.body = bytes(self._buffer)
            self._buffer = bytearray()

    def _failed_turn(self, raised: Failure | None) -> Failure | None:
        """The failed turn behind a response that is no whole 200. Anything else is not ours to touch."""
        if raised and raised.parse_error:
            return raised
        if self.status == 200:
            return raised or _CUT_OFF
        if self.status < 400 or not self.is_buffered:
            return None
        failure = parse_failure_in(self.status, self.body)
        if failure is None or self.status >= 500 or self._reply.setup.options.excludes_reasoning:
            return failure  # in doubt, what may quote excluded reasoning is not passed on as it came
        return None if is_about(failure, self.request.client_body) else failure
