"""What a request asks of its turn, and the one check of a turn against that.

    The request has         What must hold                     The breach       A resume writes
    a forced call           a call to an allowed tool          forced_call      that call
    a strict tool           its arguments meet the schema      missed_schema    that call
    any declared tool       its arguments are JSON             bad_call         that call
    a JSON format           the answer is such JSON            bad_answer       the answer

A contract only judges. The turn holds a call that breaks it, and `stream/held_answer.py` an answer that may.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from ..base import schemas
from ..base.codec import Member, as_object, as_text, dumps, raw_members
from ..repairs import Repair
from .call import new_call_id
from .events import ToolCall
from .markers import PATIENCE
from .tools import Tools, is_json, is_strict_object

_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "type", "id")
_ENVELOPE_OPENINGS = tuple(f'{bracket}{{"{key}"' for bracket in ("", "[") for key in (*_OTHER_KEYS, *_ARGUMENTS_KEYS))
_FENCED = re.compile(r"(`{3,}+|~{3,}+)[ \t]*+(?:json\w*+)?(.*)\1", re.DOTALL | re.IGNORECASE)
_OPENINGS_OF = {
    "object": "{", "array": "[", "string": '"', "number": "-0123456789", "integer": "-0123456789", "boolean": "tf",
    "null": "n",
}  # fmt: skip
_NO_PROSE = '{["'  # prose may open as a number or a literal does, and those are short enough to hold


class Format(NamedTuple):
    """The JSON that an answer has to be."""

    schema: bytes
    openings: str  # its possible first characters

    @classmethod
    def of(cls, schema: object) -> Format:
        named = as_object(schema).get("type")
        types = [as_text(name) for name in (named if isinstance(named, list) else [named])]
        openings = "".join(_OPENINGS_OF.get(name, "") for name in types[: len(_OPENINGS_OF)])
        return cls(schemas.as_bytes(schema), openings or "".join(_OPENINGS_OF.values()))

    def opens_rightly(self, text: str) -> bool:
        first = text.lstrip()[:1]
        return bool(first) and first in self.openings and first in _NO_PROSE

    def is_met_by(self, text: str) -> bool:
        if not is_json(text) or text.lstrip()[0] not in self.openings:
            return False
        return schemas.meets(text, self.schema) is not False

    def unfenced(self, text: str) -> str | None:
        """The right answer, where the text is that in a code fence and nothing else."""
        found = _FENCED.fullmatch(text.strip())
        return found[2].strip() if found and self.is_met_by(found[2]) else None


class Due(NamedTuple):
    """What a resume has to write: a call to one of these tools, or with none the answer."""

    tools: frozenset[str] = frozenset()


class Contract(NamedTuple):
    forced: frozenset[str] = frozenset()  # the turn has to end in a call to one of these tools
    checked: frozenset[str] = frozenset()  # the arguments of these have to meet their schemas
    parameters: Mapping[str, bytes] = MappingProxyType({})  # the schemas of both
    format: Format | None = None
    needs_json: bool = False  # for the arguments of any declared tool
    recovers_bad_calls: bool = False  # an undeclared tool is a breach too, and an answer may be a call
    stands_for_a_grammar: bool = False  # that the engine's chat route would have held the calls to

    @property
    def looks_at_answer(self) -> bool:
        return bool(self.forced or self.format or self.recovers_bad_calls)

    def allows(self, name: str, tools: Tools) -> bool:
        return name in self.forced if self.forced else tools.declares(name)

    def with_added(self, names: set[str], tools: Tools) -> Contract:
        """Where any of the request's tools will do, so will those that the upstream has put into the prompt."""
        return self._replace(forced=self.forced | names) if self.forced and self.forced >= tools.names else self

    def breach_in_call(self, name: str, arguments: str, tools: Tools) -> Repair | None:
        if not self.allows(name, tools):
            if self.forced:
                return Repair.FORCED_CALL
            return Repair.BAD_CALL if self.recovers_bad_calls else None
        if tools.needs_objects and not is_strict_object(arguments):
            return Repair.BAD_CALL
        is_checked = name in self.checked
        if name in tools.bare_text or not (is_checked or self.needs_json):
            return None
        if not is_json(arguments):
            return Repair.BAD_CALL
        if not is_checked:
            return None
        is_met = schemas.meets(arguments, self.parameters[name], as_a_grammar=self.stands_for_a_grammar)
        return Repair.MISSED_SCHEMA if is_met is False else None

    def is_worth_a_retry(self, name: str, tools: Tools) -> bool:
        """For a call with bad arguments. Most clients can tell the model of invalid JSON, which costs no more."""
        return name in self.checked or self.recovers_bad_calls or tools.needs_objects

    def due(self, begun: str | None, tools: Tools, *, was_answering: bool) -> Due | None:
        """After a failure. `begun` is the tool of a call that broke off. None where the model is left to choose."""
        if begun and begun in (self.forced or self.checked) and tools.offered:
            return Due(frozenset({begun}))
        if self.forced:
            return Due(self.forced)
        may_have_lost_a_call = tools.offered and not was_answering
        return Due() if self.format and not may_have_lost_a_call else None

    def call_in(self, text: str, tools: Tools) -> ToolCall | None:
        """The call that an answer is, if it is one that keeps the contract."""
        found = self._in_envelope(text.strip(), tools) or self._as_bare_arguments(text.strip())
        if found is None:
            return None
        name, arguments = found
        if not is_strict_object(arguments) or self.breach_in_call(name, arguments, tools):
            return None
        return ToolCall(name, arguments, new_call_id())

    def _in_envelope(self, text: str, tools: Tools) -> tuple[str, str] | None:
        """An object with the tool's `name`, bare or alone in a list."""
        is_in_a_list = text.startswith("[") and text.endswith("]")
        members = raw_members(text[1:-1] if is_in_a_list else text)
        named = members.pop("name", None)
        name = tools.clean(as_text(named.value)) if named else None
        if name is None or not self.allows(name, tools):
            return None
        keys = [key for key in members if key not in _OTHER_KEYS]
        if len(keys) == 1 and keys[0] in _ARGUMENTS_KEYS:
            return name, as_text(members[keys[0]].value) or members[keys[0]].text
        return (name, _as_object(members)) if self._are_flat_arguments(name, set(members)) else None

    def _are_flat_arguments(self, name: str, keys: set[str]) -> bool:
        """Other members beside a tool's name may also be an answer about that tool, such as its definition."""
        known = self._parameter_names(name)
        if not keys or "name" in known:
            return False
        if known or not self.forced:
            return keys <= known
        return keys.isdisjoint((*_ARGUMENTS_KEYS, *_OTHER_KEYS))  # the tool takes any

    def _as_bare_arguments(self, text: str) -> tuple[str, str] | None:
        if len(self.forced) != 1 or not is_strict_object(text):
            return None
        (name,) = self.forced
        are_its_own = raw_members(text).keys() <= self._parameter_names(name)
        return (name, text) if are_its_own and schemas.meets(text, self.parameters[name]) else None

    def _parameter_names(self, name: str) -> set[str]:
        properties = raw_members(self.parameters.get(name, b"").decode()).get("properties")
        return set(as_object(properties.value)) if properties else set()


def may_open_an_envelope(text: str) -> bool:
    front = "".join(text[:PATIENCE].split())
    may_follow = len(text) < PATIENCE and any(opening.startswith(front) for opening in _ENVELOPE_OPENINGS)
    return may_follow or front.startswith(_ENVELOPE_OPENINGS)


def _as_object(members: dict[str, Member]) -> str:
    """Each value as it was written."""
    written = ",".join(f"{dumps(key).decode()}:{member.text}" for key, member in members.items())
    return f"{{{written}}}"
