"""The upstream's response to one request, as it arrives. It feeds the reply, and does no I/O.

The reply hears of a response only once that has proved to be a turn. So one that is turned away
leaves no trace in it.
"""

from __future__ import annotations

from enum import Enum, auto

from msgspec.structs import replace
from starlette.types import Message

from ..base.errors import TIMED_OUT, Failure, LimitExceeded, Refusal
from ..base.http import READABLE, Headers, Inflater, header, is_event_stream
from ..base.upstream_errors import failure_of, is_about, parse_failure_in, refusal_in
from ..harmony.read.ending import Ending
from ..request.upstream_request import UpstreamRequest
from ..stream.generation import MayCancel
from ..stream.reply import Reply

_CUT_OFF = Failure("the upstream's response was cut off", "upstream_error")


class _Form(Enum):
    UNKNOWN = auto()
    STREAM = auto()
    WHOLE = auto()  # buffered: JSON, or any status but 200
    NO_TURN = auto()  # buffered with status 200, and then found to be something else


class Response:
    __slots__ = (
        "_buffer", "_form", "_inflater", "_is_begun", "_may_cancel", "_reply", "body", "ending", "has_ended", "headers",
        "request", "status",
    )  # fmt: skip

    def __init__(self, reply: Reply, request: UpstreamRequest, may_cancel: MayCancel | None = None) -> None:
        self._may_cancel = may_cancel
        self.request = request
        self.status = 0
        self.headers: Headers = []
        self.body = b""  # where it was buffered; decompressed
        self.has_ended = False
        self.ending: Ending | None = None  # it stays None where the response is no turn, such as a 401
        self._reply = reply
        self._form = _Form.UNKNOWN
        self._is_begun = False
        self._buffer = bytearray()
        self._inflater: Inflater | None = None

    @property
    def is_stream(self) -> bool:
        return self._form is _Form.STREAM

    @property
    def is_plain_stream(self) -> bool:
        return self._form is _Form.STREAM and not self._inflater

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
        if self._is_begun and self._reply.is_over:
            return True
        if self.is_stream:
            return self.has_ended and self._reply.has_finish_reasons
        return self.is_buffered and self.status == 200

    @property
    def is_unexplained(self) -> bool:
        """Whether only an exception from the app could make it a turn that can be recovered."""
        if self.is_stream:
            return self.ending is None and self._reply.is_past_reasoning
        return self.status == 500 and parse_failure_in(self.status, self.body) is None

    @property
    def is_unwanted(self) -> bool:
        return self._is_begun and self._reply.is_unwanted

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
        except Refusal as refusal:
            out = self._begin()
            self._reply.fail(refusal.failure)
            return out

    def conclude(self, exception: Exception | None) -> bytes:
        """Nothing more comes. Sets `ending`, if the response was a turn."""
        if self._form is _Form.NO_TURN:
            return b""
        reply = self._reply
        raised = failure_of(exception) if exception else None
        if self._is_begun:
            out = reply.end(raised)
        elif self.is_buffered and self.status == 200:
            out = self._begin()
            whole = reply.feed_whole(self.body)
            if whole is None:
                self._form = _Form.NO_TURN
                return out
            out += whole
        elif failure := self._failed_turn(raised):
            out = self._begin() + reply.end(failure)
        else:
            return b""
        last, ending = reply.conclude()
        self.ending = replace(ending, recoverable=True) if self._leaves_it_to_chat(ending) else ending
        return out + last

    def _leaves_it_to_chat(self, ending: Ending) -> bool:
        if ending.failure is None or ending.failure.code == TIMED_OUT:  # an engine that is slow must not get more work
            return False
        return self.request.is_our_choice and not self._reply.generated

    def _begin(self) -> bytes:
        if self._is_begun:
            return b""
        self._is_begun = True
        streamed = None if self.status != 200 or self._form is _Form.UNKNOWN else self.is_stream
        return self._reply.begin(self.request, streamed=streamed, may_cancel=self._may_cancel)

    def _start(self, message: Message) -> bytes:
        self.status = message["status"]
        self.headers = list(message.get("headers", ()))
        encoding = header(self.headers, b"content-encoding").strip().lower()
        self._inflater = Inflater() if encoding in READABLE else None
        is_readable = encoding in (b"", b"identity", *READABLE)
        if self.status != 200 or not is_readable:
            self._form = _Form.WHOLE
        elif is_event_stream(self.headers):
            self._form = _Form.STREAM
            return self._begin()
        return b""

    def _take(self, data: bytes, *, more: bool) -> bytes:
        if self._form is _Form.UNKNOWN and (data.strip() or not more):
            self._form = self._form_of(data)
        if self._form is _Form.STREAM:
            out = self._begin() + self._reply.feed(self._inflated_event(data))
        else:
            out = b""
            self._keep(data, more)
        self.has_ended = not more
        return out

    def _form_of(self, first: bytes) -> _Form:
        """A content type can be wrong or missing, so the first bytes say what this is."""
        looks_like_events = first.lstrip(b"\xef\xbb\xbf \r\n").startswith((b"d", b"e", b":"))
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
