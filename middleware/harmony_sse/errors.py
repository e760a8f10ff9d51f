"""Failures, and how to recognise the ones that a Harmony parser causes."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from typing import Any

# On the wire, a Harmony error is known by its message alone.
_HARMONY = re.compile(
    r"unexpected tokens remaining in message header"
    r"|Unexpected token \d+ while expecting start token"
    r"|Unknown role"
    r"|channel marker present but no channel value"
    r"|Unexpected EOS while waiting for message header"
    r"|message header did not contain a role"
    r"|could not decode header"
    r"|Failed to parse input at pos \d+"
)
_REST = re.compile(r"Failed to parse input at pos \d+: (.*)", re.DOTALL)
_RECIPIENT = re.compile(r"(?<!\w)to=")
_STOP_TOKEN = re.compile(r"Unexpected token (?:199999|200002|200012) while")

CUT_CONNECTION = "upstream_disconnected"


@dataclass(frozen=True, slots=True)
class Failure:
    """An error that a client may be told about."""

    message: str
    code: str
    status: int = 502
    harmony: bool = False
    original: dict[str, Any] | None = None  # the upstream's own error object
    param: str | None = None

    def body(self) -> dict[str, Any]:
        """The failure in OpenAI's error shape."""
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        made = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": {**self.original, "message": self.message} if self.original else made}

    def without_output(self) -> Failure:
        """A Harmony error quotes what the model wrote, which may be reasoning."""
        found = _HARMONY.search(self.message)
        return replace(self, message=found[0]) if found else self

    @property
    def rest(self) -> str:
        """The output that llama.cpp could not parse, which it quotes in its error."""
        found = _REST.search(self.message)
        return found[1] if found else ""

    @property
    def at_stop_token(self) -> bool:
        """Whether the engine tripped over the very token that ends a turn."""
        return bool(_STOP_TOKEN.search(self.message))

    @property
    def in_call_header(self) -> bool:
        return bool(_RECIPIENT.search(self.message))


class Refusal(Exception):
    """Ends a request with a failure of the middleware's own."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.message)
        self.failure = failure


class LimitExceeded(Refusal):
    def __init__(self, what: str, limit: str) -> None:
        super().__init__(Failure(f"harmony-sse: {what} exceeds the limit ({limit})", "limit_exceeded"))


class BadRequest(Refusal):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(Failure(f"{field}: {problem}", "invalid_request", 400, param=field))


def failure_in(payload: dict[str, Any]) -> Failure | None:
    """The error that a JSON object reports, nested as OpenAI writes it or flat as SGLang does."""
    error = payload.get("error")
    if not error:
        if payload.get("object") != "error" and payload.get("type") != "error":
            return None
        error = {key: payload[key] for key in ("message", "type", "param", "code") if key in payload}
    if not isinstance(error, dict):
        error = {"message": error, "type": "server_error"}
    message = str(error.get("message") or "the upstream reported an error with no message")
    return Failure(message, str(error.get("code")), 500, is_harmony_message(message), error)


def complaint_in(payload: dict[str, Any]) -> str:
    """What an error response says, in OpenAI's shape, Dynamo's or FastAPI's."""
    failure = failure_in(payload)
    return failure.message if failure else str(payload.get("message") or payload.get("detail") or "")


def is_harmony_message(message: str) -> bool:
    return bool(_HARMONY.search(message))


def failure_of(error: BaseException) -> Failure:
    """What to tell the client about an exception that the wrapped app raised."""
    pending, seen = [error], set()
    while pending:
        current = pending.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        # By name, so that neither Harmony library has to be imported.
        if any(kind.__name__ == "HarmonyError" for kind in type(current).__mro__):
            return Failure(str(current) or "HarmonyError", "harmony_error", 500, harmony=True)
        if isinstance(current, Refusal):
            return current.failure
        if isinstance(current, BaseExceptionGroup):
            pending += current.exceptions
        if current.__cause__:
            pending.append(current.__cause__)
    # The text of an arbitrary exception is for the server's log, not for its clients.
    return Failure(f"the upstream failed with {type(error).__name__}", "upstream_error", 500)
