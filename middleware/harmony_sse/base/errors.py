"""Failures that a client may be told about."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

CUT_CONNECTION = "upstream_disconnected"
TIMED_OUT = "upstream_timeout"
STALLED = "stalled"
NO_MARKERS = "no_markers"
TOO_LONG = "context_length_exceeded"
_SAFE_KEYS = ("message", "type", "param", "code")


@dataclass(frozen=True, slots=True)
class ParseError:
    """What an upstream says when it could not parse the model's output."""

    wording: str  # it quotes none of that output
    rest: str = ""  # the output from where the parser gave up
    failed_generation: str = ""  # the whole output, or the call in it as JSON
    at_stop_token: bool = False  # the parser tripped over the very token that ends a turn
    in_call_header: bool = False


@dataclass(frozen=True, slots=True)
class Failure:
    message: str
    code: str
    status: int = 502
    parse_error: ParseError | None = None
    original: dict[str, Any] | None = None  # the upstream's own error object
    param: str | None = None
    cause: str | None = None  # where the code alone does not say it
    breaks_off: bool = False  # the response just stops, as the client learns of it in another way

    def body(self) -> dict[str, Any]:
        """The failure in OpenAI's error shape."""
        if self.original:
            return {"error": {**self.original, "message": self.message}}
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        error = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": error | {"cause": self.cause} if self.cause else error}

    def without_output(self) -> Failure:
        """For a client that must not see reasoning. An error can quote it in its message, or in a field of its own."""
        message = self.parse_error.wording if self.parse_error else self.message
        original = self.original and {key: self.original[key] for key in _SAFE_KEYS if key in self.original}
        return replace(self, message=message, original=original)


SLOW = Failure("the upstream timed out", TIMED_OUT, 504)
CUT = Failure("the upstream closed the connection before its response was complete", CUT_CONNECTION)
UNREACHABLE = Failure("the upstream cannot be reached", "upstream_unavailable")


class OwnFailure(Exception):
    """Ends a request with a failure of the middleware's own."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class LimitExceeded(OwnFailure):
    def __init__(self, what: str, limit: str) -> None:
        super().__init__(Failure(f"harmony-sse: {what} exceeds the limit ({limit})", "limit_exceeded"))


class BadRequest(OwnFailure):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(Failure(f"{field}: {problem}", "invalid_request", 400, param=field))
