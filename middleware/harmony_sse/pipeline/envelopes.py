"""The shapes of events that earlier requests have taught. An engine's next response differs only in its stamp.

What is recalled is a guess, and counts only once it has given the event at hand byte for byte. So nothing of one
response can get into another.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ..harmony.events import Flowing
from .facts import Output
from .slots import UNREADABLE, Finder, Layout, Pattern, Shape, read_ids, read_text

_DISTINCT_ID = re.compile(r"(?=\D*\d)[\w-]{8,128}", re.ASCII)
_DISTINCT_TIME = 10**9


class Stamp(NamedTuple):
    """The values that all events of one response share, and no other has."""

    id: bytes
    time: bytes

    @classmethod
    def of(cls, id: str, time: int) -> Stamp | None:
        """None where either could also be part of a key, or of some other value."""
        return cls(id.encode(), b"%d" % time) if _DISTINCT_ID.fullmatch(id) and time >= _DISTINCT_TIME else None


class Key(NamedTuple):
    """Which events share a shape. Each field has only a few values, which caps the shapes that are kept."""

    finder: Finder
    flowing: Flowing | None
    is_tapped: bool
    has_text: bool
    is_rewritten: bool


_BLANK = Stamp(b"\0", b"\1")  # no JSON has these bytes


class Envelopes:
    """Keeps the latest shape for each key."""

    def __init__(self) -> None:
        self._shapes: dict[Key, Shape] = {}

    def keep(self, key: Key, stamp: Stamp, shape: Shape) -> None:
        self._shapes[key] = _restamped(shape, stamp, _BLANK)

    def recall(self, key: Key, stamp: Stamp, output: Output, rewritten: bytes) -> Shape | None:
        """The shape of this event, and of what the sink has made of it, if that is known."""
        known = self._shapes.get(key)
        if known is None:
            return None
        shape = _restamped(known, _BLANK, stamp)
        try:
            return shape if _describes(shape, output, rewritten) else None
        except UNREADABLE:
            return None


def _restamped(shape: Shape, old: Stamp, new: Stamp) -> Shape:
    def changed(part: bytes) -> bytes:
        return part.replace(old.id, new.id).replace(old.time, new.time)

    layout, pattern = shape
    parts = list(map(changed, layout.parts))
    return Shape(Layout(parts, layout.places), Pattern(changed(pattern.form), pattern.pick) if pattern else None)


def _describes(shape: Shape, output: Output, rewritten: bytes) -> bool:
    layout, pattern = shape
    rest = layout.inside(output.raw)
    if rest is None:
        return False
    values = layout.cut(rest)
    places = layout.places
    for at, check in places.checks:
        check(values[at])
    if places.ids >= 0:
        read_ids(values[places.ids])
    for at in (places.text, *places.copies) if places.text >= 0 else ():
        if read_text(values[at]) != output.delta.text:
            return False
    return rewritten == (pattern.form % pattern.pick(values) if pattern else b"")
