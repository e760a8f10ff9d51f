"""Makes a template of an event that the general path has just taken, so that path stays the definition."""

from __future__ import annotations

from ..base.codec import loads
from ..harmony.events import Event
from .facts import Output
from .parts import Sink
from .slots import Finder, Kind, Layout, Pattern, Shape, Slot
from .templates import MAX_VALUES, Flow, Template

_MAX_ENVELOPE = 2048  # bytes


def template_of(output: Output, events: list[Event], flow: Flow, sink: Sink) -> Template | None:
    is_tapped = flow.choice.reader.tokens is not None
    if bool(output.delta.ids) != is_tapped or len(output.raw) > MAX_VALUES:
        return None
    finder = flow.source.finder_for(output)
    shortcut = sink.fast_path(output, events) if finder else None
    if finder is None or shortcut is None:
        return None
    try:
        shape = _find_shape(output, shortcut.rewritten, finder, needs_ids=is_tapped and not flow.source.numbers_tokens)
    except ValueError:
        return None
    return Template(shape, output.delta, flow, shortcut) if shape else None


def _find_shape(output: Output, rewritten: bytes, finder: Finder, *, needs_ids: bool) -> Shape | None:
    text = output.delta.text
    slots = finder.slots_in(output.raw, text)
    if not _are_enough(slots, output, needs_ids):
        return None
    copied = finder.slots_in(rewritten, text)
    if not _are_copies(copied, rewritten, slots, output.raw):
        return None
    return Shape(Layout(output.raw, slots), Pattern.of(rewritten, copied, slots) if rewritten else None)


def _are_copies(copied: list[Slot], rewritten: bytes, slots: list[Slot], raw: bytes) -> bool:
    """Whether the general path has left those values as they were. It respells the logprobs of /v1/completions."""
    originals = {slot.key: raw[slot.start : slot.end] for slot in slots}
    others = (slot for slot in copied if slot.kind is not Kind.TEXT)
    return all(loads(rewritten[slot.start : slot.end]) == loads(originals.get(slot.key, b"")) for slot in others)


def _are_enough(slots: list[Slot], output: Output, needs_ids: bool) -> bool:
    """Whether all that the general path has read is in a slot, and each slot has one meaning."""
    keys = [slot.key for slot in slots if slot.kind is not Kind.TEXT]
    kinds = [slot.kind for slot in slots]
    envelope = len(output.raw) - sum(slot.end - slot.start for slot in slots)
    if len(set(keys)) < len(keys) or kinds.count(Kind.IDS) > 1 or envelope > _MAX_ENVELOPE:
        return False
    if needs_ids and Kind.IDS not in kinds:
        return False
    return Kind.TEXT in kinds if output.delta.text else needs_ids
