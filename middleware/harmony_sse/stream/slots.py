"""The places in an event's bytes that differ from one event to the next, and the bytes around them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from operator import itemgetter
from typing import NamedTuple

import msgspec

from ..base.codec import dumps

Values = Sequence[bytes]  # of an event's slots, at the even places

read_text = msgspec.json.Decoder(str).decode
read_ids = msgspec.json.Decoder(list[int]).decode
UNREADABLE = (msgspec.DecodeError, ValueError, RecursionError)  # what they raise for a value of another kind

_read_value = json.JSONDecoder().raw_decode


class Kind(Enum):
    """What a slot holds. The value is how that begins."""

    TEXT = '"'  # the event's text, or a copy of it
    IDS = r"\["
    SEQUENCE = r"\d"  # a number that must be the next
    OBJECT = r"\{"  # it is copied or left out, and never read
    OTHER = "."  # the same, for any value


class _AnyObject(msgspec.Struct):
    """Its members are checked and skipped."""


_CHECK_OF: dict[Kind, Callable[[bytes], object]] = {
    Kind.OBJECT: msgspec.json.Decoder(_AnyObject).decode,
    Kind.OTHER: msgspec.json.Decoder(msgspec.Raw).decode,
}


class Slot(NamedTuple):
    key: str
    kind: Kind
    start: int
    end: int


class SlotFinder:
    """Finds slots by their keys. A key's quotes cannot stand unescaped inside a string, so no text can fake one."""

    def __init__(self, kinds: Mapping[str, Kind]) -> None:
        self._kinds = kinds
        keys = "|".join(rf'{key}"\s*:\s*(?={kind.value})' for key, kind in kinds.items())
        self._search = re.compile(f'"(?:{keys})').search

    def slots_in(self, event: bytes, text: str) -> list[Slot]:
        """Raises ValueError where the bytes are no JSON."""
        spelled = event.decode("latin-1")  # so that a place in it is a place in the bytes
        slots = []
        end = 0
        while found := self._search(spelled, end):
            key = found[0].split('"')[1]
            kind = self._kinds[key]
            start = found.end()
            _, end = _read_value(spelled, start)
            if kind is not Kind.TEXT or _spells(event[start:end], text):
                slots.append(Slot(key, kind, start, end))
        return slots


class Places(NamedTuple):
    """Where each kind of slot stands among an event's values. -1 where there is none."""

    total: int
    text: int
    copies: list[int]  # of the text
    ids: int
    number: int
    checks: list[tuple[int, Callable[[bytes], object]]]  # for the others; each raises one of UNREADABLE

    @classmethod
    def of(cls, slots: list[Slot]) -> Places:
        kinds = {2 * at: slot.kind for at, slot in enumerate(slots)}
        text, *copies = [at for at, kind in kinds.items() if kind is Kind.TEXT] or [-1]
        (ids,) = [at for at, kind in kinds.items() if kind is Kind.IDS] or [-1]
        (number,) = [at for at, kind in kinds.items() if kind is Kind.SEQUENCE] or [-1]
        checks = [(at, _CHECK_OF[kind]) for at, kind in kinds.items() if kind in _CHECK_OF]
        return cls(len(slots), text, copies, ids, number, checks)


class Layout:
    """An event with its slots cut out."""

    def __init__(self, event: bytes, slots: list[Slot]) -> None:
        self.places = Places.of(slots)
        self.head, *self.gaps, self.tail = _around(slots, event)
        self.size = len(self.head) + len(self.tail)

    def cut(self, rest: bytes) -> Values:
        """From what stands between head and tail to the values. A wrong cut gives one that is no JSON value."""
        values: list[bytes] = []
        for gap in self.gaps:
            value, found, rest = rest.partition(gap)
            values += (value, found)
        values.append(rest)
        return values

    def fits(self, event: bytes) -> bool:
        return len(event) >= self.size and event.startswith(self.head) and event.endswith(self.tail)


class Pattern(NamedTuple):
    """The client's event, to be filled with values of the upstream's: `form % pick(values)`."""

    form: bytes
    pick: Callable[[Values], object]

    @classmethod
    def of(cls, event: bytes, slots: list[Slot], upstreams: list[Slot]) -> Pattern:
        form = b"%b".join(part.replace(b"%", b"%%") for part in _around(slots, event))
        places = [_place_like(slot, upstreams) for slot in slots]
        return cls(form, itemgetter(*places) if places else lambda values: ())


def _place_like(slot: Slot, others: list[Slot]) -> int:
    """Of the slot in another event that has the same value."""
    if slot.kind is Kind.TEXT:
        return 2 * [other.kind for other in others].index(Kind.TEXT)
    return 2 * [other.key for other in others].index(slot.key)


def _spells(value: bytes, text: str) -> bool:
    return bool(text) and (value == dumps(text) or json.loads(value) == text)


def _around(slots: list[Slot], event: bytes) -> list[bytes]:
    parts = []
    at = 0
    for slot in slots:
        parts.append(event[at : slot.start])
        at = slot.end
    return [*parts, event[at:]]
