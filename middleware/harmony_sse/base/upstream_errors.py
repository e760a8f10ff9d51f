"""Reads an upstream's errors: as JSON, as plain text, or as an exception that the wrapped app raised."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from .. import engines
from .codec import Json, as_object, as_text, load_object
from .errors import Failure, OwnFailure, ParseError

_RECIPIENT = re.compile(r"(?<!\w)to=")
_UNKNOWN_ROLE = re.compile(r"(?i:Unknown role):? \W?([a-z_]+)")
_ANY_WORDING = "the model's output could not be parsed"
_BESIDE = ("code", "cause")  # an error that is only text, as the proxy writes its own for Ollama's clients
_MAX_TEXT = 4096  # bytes of an error that is no JSON


def failure_in(payload: Json) -> Failure | None:
    """The error that a JSON object reports, nested as OpenAI writes it or flat as SGLang does."""
    error = payload.get("error")
    if not error:
        is_flat_error = payload.get("object") == "error" or payload.get("type") == "error"
        if not is_flat_error:
            return None
        error = {key: payload[key] for key in ("message", "type", "param", "code") if key in payload}
    if not isinstance(error, dict):
        error = {"message": error, "type": "server_error"} | {key: payload[key] for key in _BESIDE if key in payload}
    message = str(error.get("message") or "the upstream reported an error with no message")
    return Failure(message, str(error.get("code")), 500, _parse_error_in(error, message), error)


def parse_failure_in(status: int, body: bytes) -> Failure | None:
    """The failed turn behind an error response. None for an error that is about anything else."""
    failure = failure_in(load_object(body) or {})
    if failure is None:
        text = body[:_MAX_TEXT].decode(errors="replace")
        failure = Failure(text, "harmony_error", parse_error=_parse_error(text))
    return replace(failure, status=status) if failure.parse_error else None


def is_about(failure: Failure, request: bytes) -> bool:
    """A refusal can sound like a parse error, when it quotes the request or names a role in its history."""
    if role := _UNKNOWN_ROLE.search(failure.message):
        return role[1] != "assistant" and f'"{role[1]}"'.encode() in request
    wording = engines.PARSE_ERROR.search(failure.message)
    return wording is not None and wording[0].encode() in request


def error_text_in(payload: Json) -> str:
    """What an error response says, in OpenAI's shape, Dynamo's or FastAPI's."""
    failure = failure_in(payload)
    return failure.message if failure else str(payload.get("message") or payload.get("detail") or "")


def refusal_in(status: int, body: bytes) -> Failure:
    """Any error response, whatever its shape."""
    payload = load_object(body) or {}
    if failure := failure_in(payload):
        return replace(failure, status=status)
    said = error_text_in(payload) or body[:_MAX_TEXT].decode(errors="replace").strip()
    return Failure(said or f"the upstream answered {status}", "upstream_error", status)


def failure_of(error: BaseException) -> Failure:
    """What to tell the client about an exception that the wrapped app raised."""
    for cause in _causes(error):
        # By name, so that neither Harmony library has to be imported.
        if any(kind.__name__ == "HarmonyError" for kind in type(cause).__mro__):
            message = str(cause) or "HarmonyError"
            return Failure(message, "harmony_error", 500, _parse_error(message) or ParseError(_ANY_WORDING))
        if isinstance(cause, OwnFailure):
            return cause.failure
    # The text of an arbitrary exception is for the server's log, not for its clients.
    return Failure(f"the upstream failed with {type(error).__name__}", "upstream_error", 500)


def _causes(error: BaseException) -> Iterator[BaseException]:
    pending = [error]
    seen = set()
    while pending:
        current = pending.pop()
        if id(current) in seen:
            continue
        seen.add(id(current))
        yield current
        if isinstance(current, BaseExceptionGroup):
            pending += current.exceptions
        if current.__cause__:
            pending.append(current.__cause__)


def _parse_error_in(error: Json, message: str) -> ParseError | None:
    if as_text(error.get("code")).lower() in engines.PARSE_ERROR_CODES or error.get("failed_generation"):
        return ParseError(_ANY_WORDING, failed_generation=as_text(error.get("failed_generation")))
    return _parse_error(message) or _wrapped_parse_error(error)


def _wrapped_parse_error(error: Json) -> ParseError | None:
    """OpenRouter has its provider's error, as text, in `metadata.raw`."""
    raw = as_text(as_object(error.get("metadata")).get("raw"))
    payload = load_object(raw.encode(errors="replace")) or {}
    inner = as_object(payload.get("error"))
    if not inner:
        return _parse_error(raw)
    inner.pop("metadata", None)
    return _parse_error_in(inner, as_text(inner.get("message")))


def _parse_error(message: str) -> ParseError | None:
    wording = engines.PARSE_ERROR.search(message)
    if not wording:
        return None
    rest = engines.UNPARSED_REST.match(message, wording.start())
    return ParseError(
        wording[0],
        rest=rest[1] if rest else "",
        at_stop_token=bool(engines.AT_STOP_TOKEN.match(wording[0])),
        in_call_header=bool(_RECIPIENT.search(message)),
    )
