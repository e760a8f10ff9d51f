"""The tools that a request offers, and the rules for their names and arguments."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass

from .markers import HEADER_WORDS, MARKER, PATIENCE

NAMESPACE = re.compile(r"(?:functions[./])+")
_NOT_RECIPIENTS = ("", "assistant", "user", "all")
_GLUED_WORD = re.compile(rf"\s*(?:to=\S*|user|{'|'.join(HEADER_WORDS)})\Z")
_CLOSERS = re.compile(rf"[\s\]}}]*+(?:(?:{MARKER.pattern}).*)?", re.DOTALL)
# Only the extent of a value matters here, so numbers are not converted.
_read_value = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).raw_decode


@dataclass(frozen=True, slots=True)
class Tools:
    names: frozenset[str] = frozenset()
    offered: bool = False
    parallel: bool = True
    json_answer: bool = False  # the request wants JSON for an answer, so JSON need not be a call's arguments

    def declares(self, name: str | None) -> bool:
        """Whether the model may call a tool of that name."""
        return self.offered and name in self.names

    def clean(self, recipient: str) -> str | None:
        """The name that a client should see, or None where `recipient` names no tool."""
        if recipient in self.names:
            return recipient
        name = recipient.partition("<|")[0].strip()
        if namespace := NAMESPACE.match(name):
            name = name[namespace.end() :]
        elif name in _NOT_RECIPIENTS and name not in self.names:
            return None
        stem = name[:PATIENCE]
        while stem not in self.names and (glued := _GLUED_WORD.search(stem)):
            stem = stem[: glued.start()]
        return (stem if stem in self.names else name) or None


def is_complete(arguments: str) -> bool:
    """Whether the arguments hold a whole JSON value, with only stray closing brackets or a marker after it."""
    return _end_of_value(arguments) is not None


def is_object(text: str) -> bool:
    return text.lstrip().startswith("{") and is_complete(text)


def mend_arguments(arguments: str) -> str:
    if not arguments.strip():
        return "{}"
    end = _end_of_value(arguments)
    return arguments[:end] if end is not None and arguments[end:].strip() else arguments


def _end_of_value(arguments: str) -> int | None:
    try:
        _, end = _read_value(arguments, len(arguments) - len(arguments.lstrip()))
    except (ValueError, RecursionError):
        return None
    return end if _CLOSERS.fullmatch(arguments, end) else None
