"""An event's bytes with slots in them: for its text, and perhaps for its token ids or its sequence number.

A template's `splice` takes an event that differs from its model only in those slots, and gives the
client's bytes for it without parsing the rest. It gives None for any other, and for text that a rule
might act on. The choice is given the text later, in batches, so its state is always what the general
path would have left.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from ..harmony.delta import Delta
from ..harmony.events import Answer, Text
from .choice import Choice
from .parts import Render, Source, as_it_came

# The client's bytes for one event, or None where the general path has to take it.
Splice = Callable[[bytes], bytes | None]

BATCH = 512  # characters; a longer text takes the general path
NUMBER = re.compile(rb'"sequence_number"\s*:\s*(\d{1,15})')
UNREADABLE = (msgspec.DecodeError, ValueError)
decode_text = msgspec.json.Decoder(str).decode
_decode_ids = msgspec.json.Decoder(list[int]).decode


class Flow(NamedTuple):
    """Where plain text comes from, and where it goes."""

    source: Source
    choice: Choice
    reader: object  # the choice gets a new one for each generation, or message
    field: Text  # as the upstream sends it
    kind: Text  # as the client gets it
    style: object  # the sink's


class Template:
    """A head, the text, and a tail."""

    __slots__ = (
        "_count", "_filters", "_head", "_ids", "_parts", "_render", "_size", "_tail", "_text", "flow", "was_used",
    )  # fmt: skip

    def __init__(self, parts: list[bytes], flow: Flow, render: Render) -> None:
        """`parts` are the bytes around the slots."""
        self.flow = flow
        self.was_used = False
        self._parts = parts
        self._render = None if render is as_it_came else render
        filters = flow.choice.filters
        self._filters = None if filters is None or filters.is_passive else filters
        self._set_ends(parts[0], parts[-1])
        # What has gone out, and the choice has not been given yet.
        self._text = ""
        self._ids: list[int] = []
        self._count = 0

    @property
    def has_met_a_demand(self) -> bool:
        filters = self.flow.choice.filters
        return filters is not None and filters.demand is not None

    def fits(self, raw: bytes) -> bool:
        return raw.startswith(self._parts[0]) and raw.endswith(self._parts[-1])

    def follow(self, raw: bytes) -> None:
        """The general path has just taken this event."""

    def splice(self, raw: bytes) -> bytes | None:
        slot = raw.removeprefix(self._head).removesuffix(self._tail)
        if len(raw) - len(slot) != self._size:
            return None
        try:
            text = decode_text(slot)
        except UNREADABLE:
            return None
        may_hold_a_marker = "<" in text and ("<|" in text or text[-1] == "<")
        if may_hold_a_marker or not text:
            return None
        batch = self._text + text
        if len(batch) > BATCH:
            return Template.splice(self, raw) if self.catch_up() and not self.has_met_a_demand else None
        if self._filters and not self._filters.passes(self.flow.kind(text)):
            return None
        self._text = batch
        self._count += 1
        render = self._render
        return raw if render is None else render(text) or raw

    def catch_up(self) -> bool:
        """Give the source and the choice the text that has gone out. Returns whether there was any."""
        if not self._count:
            return False
        flow = self.flow
        text = self._text
        flow.source.skip(text)
        delta = Delta(content=text, ids=self._ids) if flow.field is Answer else Delta(reasoning=text, ids=self._ids)
        flow.choice.catch_up(delta, self._count)
        self._text = ""
        self._ids = []
        self._count = 0
        self.was_used = True
        return True

    def _set_ends(self, head: bytes, tail: bytes) -> None:
        self._head = head
        self._tail = tail
        self._size = len(head) + len(tail)


class Twice(Template):
    """The same text in two fields, as in `reasoning` and `reasoning_content`."""

    __slots__ = ()

    def splice(self, raw: bytes) -> bytes | None:
        front, _, back = raw.partition(self._parts[1])
        if front.removeprefix(self._head) + self._tail != back:
            return None
        once = front + self._tail
        out = Template.splice(self, once)
        return raw if out is once else out


class WithIds(Template):
    """Text, then token ids. Where the two agree, the ids are whole characters and hold no marker."""

    __slots__ = ("_bytes_of", "_middle")

    def __init__(self, parts: list[bytes], flow: Flow, render: Render) -> None:
        super().__init__(parts, flow, render)
        tokens = flow.choice.reader.tokens
        self._bytes_of = tokens.vocabulary.bytes_of if tokens else {}
        self._middle = parts[1]

    def splice(self, raw: bytes) -> bytes | None:
        slots = raw.removeprefix(self._head).removesuffix(self._tail)
        if len(raw) - len(slots) != self._size or not self._render:
            return None
        first, _, second = slots.rpartition(self._middle)
        try:
            text = decode_text(first)
            ids = _decode_ids(second)
        except UNREADABLE:
            return None
        spelled = self._bytes_of[ids[0]] if len(ids) == 1 else b"".join(map(self._bytes_of.__getitem__, ids))
        if not text or spelled != text.encode():
            return None
        batch = self._text + text
        if len(batch) > BATCH // 2:  # ids take room too
            return self.splice(raw) if self.catch_up() and not self.has_met_a_demand else None
        if self._filters and not self._filters.passes(self.flow.kind(text)):
            return None
        self._text = batch
        self._count += 1
        self._ids += ids
        return self._render(text)


class Numbered(Template):
    """Text, and a sequence number that must be the next."""

    __slots__ = ("_is_text_first", "_number")

    def __init__(self, parts: list[bytes], flow: Flow, render: Render, *, is_text_first: bool) -> None:
        super().__init__(parts, flow, render)
        self._is_text_first = is_text_first
        self._number = 0

    def follow(self, raw: bytes) -> None:
        if number := NUMBER.search(raw):
            self._number = int(number[1]) + 1

    def splice(self, raw: bytes) -> bytes | None:
        head, middle, tail = self._parts
        if self._is_text_first:
            self._tail = b"%b%d%b" % (middle, self._number, tail)
        else:
            self._head = b"%b%d%b" % (head, self._number, middle)
        self._size = len(self._head) + len(self._tail)
        out = Template.splice(self, raw)
        if out is not None:
            self._number += 1
        return out
