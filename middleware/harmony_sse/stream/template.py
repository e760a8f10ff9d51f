"""One event's bytes with typed slots in them, which stand for all the events that differ from it only there.

A template's `splice` gives the client's bytes for such an event without parsing the rest. It gives None for any
other, and for text that a rule might act on. The choice is given the text later, in batches, so its state is
always what the general path would have left.

Most text goes out at once. An end that may begin a marker or a stop string is held, as the general path holds it:
the event is cut short, or it waits whole where its bytes are to be kept.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from ..base.codec import dumps
from ..harmony.events import Delta, Destination, HeldArguments
from ..harmony.markers import MARKER_START
from ..harmony.read.tokens import Vocabulary
from .choice import Choice
from .protocols import FastFilter, FastSource, Shortcut
from .slots import UNREADABLE, Layout, Pattern, Values, read_ids, read_text

# The client's bytes for one event, or None where the general path has to take it.
Splice = Callable[[bytes], bytes | None]

BATCH = 512  # characters, and tokens; a longer text takes the general path
MAX_VALUES = 16 << 10  # bytes, in an event whose slots are not all text and ids
_FITS_NOTHING = -1


class Flow(NamedTuple):
    """Where plain text comes from, and where it goes."""

    source: FastSource
    choice: Choice
    reader: object  # the choice gets a new one for each generation, or message
    kind: Destination  # what the turn makes of it
    style: object  # the sink's


class _Holding:
    """The end of the text that the reader or a filter would hold. Filters are asked, and the reader holds only the
    start of a marker."""

    def __init__(self, flow: Flow) -> None:
        reader = flow.choice.reader
        filters = (rule for rule in flow.choice.filters if isinstance(rule, FastFilter))
        self._filters = [rule.holds_back for rule in filters if flow.kind in rule.acts_on]
        self._is_text = flow.kind is not HeldArguments
        self._reads_markers = reader.tokens is None  # among token ids, no text is one
        self._refused = (MARKER_START, *flow.source.odd_texts) if self._reads_markers else flow.source.odd_texts
        self._doubtful = reader.doubtful
        self._held = ""
        # A sink lets an event wait for text that the reader holds, where that will most likely go out unchanged.
        self.keeps_events_waiting = self._reads_markers and self._is_text and not reader.is_rewritten

    @property
    def has_filters(self) -> bool:
        return bool(self._filters)

    @property
    def looks_at_all_text(self) -> bool:
        """If not, only text with a `<` in it has to be weighed."""
        return bool(self._filters or self._doubtful) or any("<" not in text for text in self._refused)

    def is_plain(self, text: str) -> bool:
        """Whether it would go out whole, where nothing is held and it has no `<` that matters."""
        for refused in self._refused:
            if refused in text:
                return False
        for holds_back in self._filters:
            if holds_back(text) != 0:
                return False
        return not (self._doubtful and self._doubtful.search(text))

    def weigh(self, text: str) -> tuple[str, str] | None:
        """What would go out now, and what would then be held. None where something else might happen."""
        whole = self._held + text
        for refused in self._refused:
            if refused in whole:
                return None
        if not text or (self._doubtful and self._doubtful.search(whole)):
            return None
        end = len(whole)
        if self._reads_markers and whole[-1] == MARKER_START[0]:  # any more of a marker has been refused
            end -= 1
        if not self._is_text:
            return text, whole[end:]  # none of it goes out, so the event is written as any other
        if self._filters and end:
            held = [holds_back(whole[:end]) for holds_back in self._filters]
            if None in held or len(held) - held.count(0) > 1:  # one filter's hold may change another's
                return None
            end -= sum(filter(None, held))
        return whole[:end], whole[end:]

    def hold(self, text: str) -> None:
        self._held = text


class _Waiting(NamedTuple):
    raw: bytes
    text: str


class Template:
    def __init__(self, layout: Layout, pattern: Pattern | None, model: Delta, flow: Flow, shortcut: Shortcut) -> None:
        """`layout` is that of the event whose delta is `model`, and `pattern` that of `shortcut.rewritten`."""
        places = layout.places
        self.layout = layout
        self.flow = flow
        self.was_used = False
        self._model = model

        # How an event is read. These are copied from the layout, as each event needs them.
        self._head = layout.head
        self._tail = layout.tail
        self._size = layout.size
        self._gap = layout.gaps[0] if len(layout.gaps) == 1 else b""
        self._cut = layout.cut if layout.gaps else None
        self._text_at = places.text
        self._copies = places.copies
        self._ids_at = places.ids
        self._number_at = places.number
        self._checks = places.checks
        tokens = flow.choice.reader.tokens
        self._vocabulary: Vocabulary | None = tokens.vocabulary if tokens and self._ids_at >= 0 else None
        self._has_others = places.total > (self._text_at >= 0) + (self._vocabulary is not None)

        # How it is written.
        self._shortcut = shortcut
        self._render = shortcut.render
        self._pattern = pattern
        self._form = pattern.form if pattern and not shortcut.keeps_bytes else b""
        self._pick: Callable[[Values], object] = pattern.pick if pattern else tuple
        self._holding = _Holding(flow)
        self._is_plain = self._holding.is_plain if self._holding.looks_at_all_text else None
        self._is_holding = False

        # What has gone out, and the choice has not been given yet.
        self._text = ""
        self._ids: list[int] = []
        self._count = 0
        self._last = b""
        self._number = 0  # that the next event must have
        self._waiting: _Waiting | None = None

    def follow(self, raw: bytes) -> None:
        """The general path has just taken this event, which fits."""
        self._size = self.layout.size
        self._holding.hold("")
        self._is_holding = False
        if self._number_at >= 0:
            number = self.layout.cut(raw[len(self._head) : len(raw) - len(self._tail)])[self._number_at]
            self._number = int(number) + 1 if number.isdigit() and len(number) < 16 else -1

    def splice(self, raw: bytes) -> bytes | None:
        """Each event of a healthy stream comes through here, so the common case calls nothing of ours."""
        slots = raw.removeprefix(self._head).removesuffix(self._tail)
        if len(raw) - len(slots) != self._size:
            return None
        values: Values = (slots,)
        if self._gap:
            values = slots.partition(self._gap)
        elif self._cut:
            values = self._cut(slots)
        vocabulary = self._vocabulary
        try:
            if vocabulary is None:
                text = read_text(values[self._text_at])
            else:
                # Where the ids spell whole characters, they hold no marker.
                ids = read_ids(values[self._ids_at])
                text = (vocabulary.bytes_of[ids[0]] if len(ids) == 1 else vocabulary.decode(ids)).decode()
                if self._text_at >= 0 and read_text(values[self._text_at]) != text:
                    return None
            if self._has_others and not self._read_others(raw, values):
                return None
        except UNREADABLE:
            return None
        batch = self._text + text
        if len(batch) > BATCH or (vocabulary is not None and len(self._ids) >= BATCH):
            return self.splice(raw) if self._make_room() else None

        may_hold = self._is_holding or (vocabulary is None and "<" in text)
        is_odd = not text or (self._is_plain is not None and not self._is_plain(text))
        if may_hold or is_odd:
            out = self._write_carefully(raw, values, text)
            if out is None or self._waiting:
                return out
            batch = self._text + text
        elif self._form:
            out = self._form % self._pick(values)
        else:
            out = self._render(text) if self._render else None
        self._text = batch
        self._count += 1
        self._last = raw
        if vocabulary is not None:
            self._ids += ids
        return raw if out is None else out

    def catch_up(self) -> None:
        """Give the source and the choice the text that has gone out."""
        if not self._count:
            return
        flow = self.flow
        delta = flow.source.skip(self._model.with_text(self._text, self._ids), self._count, self._last)
        count = self._count
        self._text = ""
        self._ids = []
        self._count = 0
        self.was_used = True
        flow.choice.catch_up(delta, count)

    def take_waiting(self) -> bytes:
        """The event that waits, which the choice has not been given."""
        waiting = self._waiting
        self._waiting = None
        return waiting.raw if waiting else b""

    def _read_others(self, raw: bytes, values: Values) -> bool:
        """Returns whether the slots besides the text and its ids are as they must be."""
        if len(raw) > MAX_VALUES:
            return False
        for at, check in self._checks:
            check(values[at])
        for at in self._copies:
            if values[at] != values[self._text_at]:
                return False
        if self._vocabulary is None and self._ids_at >= 0:
            read_ids(values[self._ids_at])
        if self._number_at >= 0:
            if values[self._number_at] != b"%d" % self._number:
                return False
            self._number += 1  # the general path sets it anew, if it has to take the event after all
        return True

    def _make_room(self) -> bool:
        """Returns whether the template still holds."""
        if not self._count or self._waiting or self._number_at >= 0:
            return False
        self.catch_up()
        choice = self.flow.choice
        if choice.has_demands or choice.reader.destination_of(self._model) is not self.flow.kind:
            self._size = _FITS_NOTHING  # until the general path has taken an event
            return False
        return True

    def _write_carefully(self, raw: bytes, values: Values, text: str) -> bytes | None:
        holding = self._holding
        weighed = holding.weigh(text)
        if weighed is None:
            return None
        ready, rest = weighed
        if self._waiting or (rest.endswith("<") and self._may_wait):
            out = self._write_whole(raw, text, rest)
        elif ready == text:
            out = self._write(raw, values, text)
        else:
            out = self._write_changed(values, text, ready)
        if out is not None:
            holding.hold(rest)
            self._is_holding = bool(rest)
        return out

    @property
    def _may_wait(self) -> bool:
        return self._shortcut.keeps_bytes and self._holding.keeps_events_waiting

    def _write_whole(self, raw: bytes, text: str, rest: str) -> bytes | None:
        """The event before this one has waited, or this one has to."""
        would_wait_again = self._waiting is not None and bool(rest)  # the reader would hold a `<` that has gone out
        if self._holding.has_filters or would_wait_again:
            return None
        earlier = self._waiting
        self._waiting = _Waiting(raw, text) if rest else None
        out = b""
        if earlier:
            out = self._write(earlier.raw, (), earlier.text)
            self._text += earlier.text
            self._count += 1
            self._last = earlier.raw
        return out if rest else out + self._write(raw, (), text)

    def _write(self, raw: bytes, values: Values, text: str) -> bytes:
        if self._form:
            return self._form % self._pick(values)
        out = self._render(text) if self._render else None
        return raw if out is None else out

    def _write_changed(self, values: Values, text: str, ready: str) -> bytes | None:
        """The client gets `ready` in place of the event's own text."""
        shortcut = self._shortcut
        may_pass_before_the_rest = shortcut.keeps_bytes and ready.startswith(text)
        if shortcut.has_extras or may_pass_before_the_rest:
            return None
        if pattern := self._pattern:
            changed = [*values]
            changed[self._text_at] = dumps(ready)
            return pattern.form % pattern.pick(changed) if ready else b""
        if shortcut.keeps_bytes or self._render is None:
            return None
        return self._render(ready) if ready else b""
