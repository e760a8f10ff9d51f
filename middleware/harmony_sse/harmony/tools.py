"""The tools that a request offers, and the rules for their names and arguments."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

import msgspec

from .markers import CHANNELS, HEADER_WORDS, MARKER, OTHER_ROLES, PATIENCE

NAMESPACE = re.compile(r"(?:functions[./])+")
_NOT_RECIPIENTS = ("", "assistant", *OTHER_ROLES, *CHANNELS, "all", "functions")
_BUILT_IN = ("browser.search", "browser.open", "browser.find", "python")  # no engine respells them
_GLUED_WORDS = ("user", *HEADER_WORDS)
_CLOSERS = re.compile(rf"[\s\]}}]*+(?:(?:{MARKER.pattern}).*)?", re.DOTALL)
# Only the extent of a value matters here, so numbers are not converted.
_read_value = json.JSONDecoder(parse_int=str, parse_float=str, strict=False).raw_decode
_check_grammar = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=int).decode  # `int` refuses NaN
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in range(0x20)}


class Tools(NamedTuple):
    names: frozenset[str] = frozenset()
    offered: bool = False
    is_forbidden: bool = False  # by `tool_choice: "none"`
    may_grow: bool = False  # the upstream's prompt, which may offer others, comes only as the turn ends
    parallel: bool = True
    streams: bool = False  # arguments go out as they come
    json_answer: bool = False  # the request wants JSON for an answer, so JSON need not be a call's arguments
    respelled: Mapping[str, str] = MappingProxyType({})  # the client's names, by those that the model was shown
    needs_objects: bool = False  # the client's format cannot hold any other arguments
    bare_text: frozenset[str] = frozenset()  # those whose arguments need be no JSON

    @property
    def expects_calls(self) -> bool:
        """Whether a JSON object is more likely a call's arguments than an answer."""
        return self.offered and not self.json_answer

    def declares(self, name: str | None) -> bool:
        """Whether the model may call a tool of that name."""
        return self.offered and name in self.names

    def clean(self, recipient: str) -> str | None:
        """The name that a client should see, or None where `recipient` names no tool."""
        name = self._name_in(recipient)
        return self.respelled.get(name, name) if name else None

    def as_shown(self, name: str) -> str:
        """The name by which the model knows a tool."""
        return _identifier(name) if self.respelled and name not in _BUILT_IN else name

    def means_final(self, recipient: str) -> bool:
        """Whether `recipient` is the channel `final`, and no tool."""
        return self.clean(recipient) is None and _first_word(recipient) == "final"

    def with_added(self, names: set[str]) -> Tools:
        """With those that the upstream has put into the prompt."""
        return self._replace(names=self.names | names, offered=True) if names and not self.is_forbidden else self

    def as_identifiers(self) -> Tools | None:
        """For an engine that shows the model each name as an identifier. None where two would then be alike."""
        respelled = {_identifier(name): name for name in self.names}
        if len(respelled) < len(self.names):
            return None
        return self._replace(names=self.names.union(respelled), respelled=respelled)

    def _name_in(self, recipient: str) -> str | None:
        if recipient in self.names:
            return recipient
        name = recipient.partition("<|")[0].strip()
        if namespace := NAMESPACE.match(name):
            name = name[namespace.end() :]
        declared = self._declared_stem(name[:PATIENCE])
        if declared or namespace:
            return declared or name or None
        return None if _first_word(name) in _NOT_RECIPIENTS else name

    def _declared_stem(self, name: str) -> str | None:
        """The declared name that is left once header words are taken off the end."""
        while name not in self.names:
            stem = _without_last_word(name)
            if stem == name:
                return None
            name = stem.rstrip()
        return name


def _identifier(name: str) -> str:
    word = "".join(char for char in re.sub(r"[ .-]", "_", name) if char.isalpha() or char.isdecimal() or char in "_$")
    return f"_{word}" if word[:1].isdigit() else word or "unnamed"


def _first_word(recipient: str) -> str:
    """What is left once the header words that are glued to it are taken off."""
    name = recipient[:PATIENCE].partition("<|")[0].strip()
    while (stem := _without_last_word(name).rstrip()) not in (name, ""):
        name = stem
    return name


def _without_last_word(name: str) -> str:
    word_start = max(name.rfind(" "), 0)
    recipient_start = name.find("to=", word_start)
    if recipient_start >= 0:
        return name[:recipient_start]
    for word in _GLUED_WORDS if name.endswith(_GLUED_WORDS) else ():
        if name.endswith(word):
            return name.removesuffix(word)
    return name


def is_complete(arguments: str) -> bool:
    """Whether the arguments hold a whole JSON value, with only stray closing brackets or a marker after it."""
    return _end_of_value(arguments) is not None


def is_object(text: str) -> bool:
    return text.lstrip().startswith("{") and is_complete(text)


def is_strict_object(text: str) -> bool:
    """Whether any JSON parser would take it for one."""
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except (ValueError, RecursionError):
        return False


def is_json(text: str) -> bool:
    """By the grammar, which allows any number and any escape."""
    try:
        _check_grammar(text)
    except (ValueError, RecursionError):
        return False
    return True


def mend_escapes(arguments: str) -> str:
    """Two slips in a string have only one reading: a raw control character, and an escaped apostrophe."""
    if is_json(arguments) or not is_complete(arguments):
        return arguments
    mended = _STRING.sub(lambda string: _with_apostrophes_as("'", string[0]).translate(_ESCAPES), arguments)
    return mended if is_json(mended) else arguments


def _with_apostrophes_as(replacement: str, text: str) -> str:
    """Those that are escaped, and not those after an escaped backslash."""
    if "\\'" not in text:
        return text
    return "\\\\".join(part.replace("\\'", replacement) for part in text.split("\\\\"))


def mend_arguments(arguments: str) -> str:
    """Their end only, so that what has been streamed stays true."""
    if not arguments.strip():
        return "{}"
    end = _end_of_value(arguments)
    return arguments[:end] if end is not None and arguments[end:].strip() else arguments


def _end_of_value(arguments: str) -> int | None:
    try:
        _, end = _read_value(_with_apostrophes_as("''", arguments), len(arguments) - len(arguments.lstrip()))
    except (ValueError, RecursionError):
        return None
    return end if _CLOSERS.fullmatch(arguments, end) else None
