"""Calls that an engine has parsed, put together from pieces whose indices, ids and names may be wrong."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..errors import LimitExceeded
from ..repairs import Repair
from .events import Reasoning
from .markers import MARKER, PARTIAL_MARKER, TERMINATORS
from .tools import is_complete
from .turn import Call, Turn

_MAX_NAME = 4096


@dataclass(slots=True)
class CallPiece:
    index: int | None
    id: str
    name: str
    arguments: str
    extra: dict[str, Any] | None = None
    whole: bool = False  # no other piece belongs to this call


@dataclass(slots=True)
class _Entry:
    call: Call
    index: int | None  # the engine's
    name: str  # as the engine wrote it
    terminated: bool = False
    held: str = ""  # it may be the start of a marker
    settled: bool = False


class EngineCalls:
    __slots__ = ("_entries", "_turn")

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._entries: list[_Entry] = []

    def feed(self, piece: CallPiece) -> None:
        turn, entry = self._turn, self._owner(piece)
        if entry is None:
            if turn.ended:
                turn.drop(piece.name + piece.arguments)
                return
            self._release_complete()
            if piece.index != len(self._entries) or not piece.id or any(self._by_id(piece.id)):
                turn.repairs.add(Repair.TOOL_CALL_SHAPE)
            entry = _Entry(turn.begin_call("", piece.id, piece.extra), piece.index, piece.name)
            self._entries.append(entry)
        else:
            if piece.name or piece.id or piece.index != entry.index:
                turn.repairs.add(Repair.TOOL_CALL_SHAPE)
            if piece.name != entry.name and not entry.call.data:
                entry.name = piece.name if piece.name.startswith(entry.name) else entry.name + piece.name
            entry.call.id = entry.call.id or piece.id
            entry.settled &= not piece.arguments
        self._extend(entry, piece)
        # One delta that holds a whole call can go out as it came.
        if piece.name and piece.arguments.rstrip().endswith("}") and entry.call.scanned().value_end:
            self._release_complete(entry)

    def flush(self) -> None:
        """Send the calls that are complete, whatever else went wrong."""
        self._release_complete()

    def finish(self, suspect: bool) -> None:
        for entry in self._entries:
            if entry.settled:
                continue
            if suspect and not entry.terminated and entry.call.name and not is_complete(entry.call.arguments):
                entry.settled = True
                self._turn.cut_call()
            else:
                self._release(entry)

    def _by_id(self, id: str) -> list[_Entry]:
        return [entry for entry in self._entries if entry.call.id == id]

    def _owner(self, piece: CallPiece) -> _Entry | None:
        """The call that this piece continues, if any."""
        if not self._entries or piece.whole:
            return None
        by_id = self._by_id(piece.id) if piece.id else []
        by_index = [entry for entry in by_id or self._entries if entry.index == piece.index]
        entry = (by_index or by_id or self._entries)[-1]
        if not piece.name:
            return entry
        if (piece.id and entry.call.id and not by_id) or (piece.index is not None and not by_index and not by_id):
            return None
        if not entry.call.data:
            return entry if by_index or piece.name == entry.name else None
        # Only the arguments can tell a repeated name from a second call.
        starts_again = piece.arguments.lstrip().startswith("{") or not by_index
        is_new = piece.name != entry.name or (starts_again and entry.call.scanned().value_end is not None)
        return None if is_new else entry

    def _extend(self, entry: _Entry, piece: CallPiece) -> None:
        turn, call, text = self._turn, entry.call, entry.held + piece.arguments
        if len(entry.name) > _MAX_NAME:
            raise LimitExceeded("a tool's name", f"{_MAX_NAME} characters")
        if piece.name and call.index is None:
            call.name = turn.tools.clean(entry.name) or ""
        at = 0
        for found in () if entry.terminated else MARKER.finditer(text):
            turn.extend_call(call, text[at : found.start()], forward=bool(call.name))
            at = found.start()
            if found[0] in TERMINATORS and not call.scanned().open:
                entry.terminated = turn.sealed = True
                turn.repairs.add(Repair.TOOL_ARGUMENTS)
                break
        if entry.terminated:
            turn.overrun += len(text) - at
        else:
            end = PARTIAL_MARKER.start(text, at)
            turn.extend_call(call, text[at:end], forward=bool(call.name))
        entry.held = "" if entry.terminated else text[end:]

    def _release_complete(self, last: _Entry | None = None) -> None:
        """Release in order, up to the first call that more pieces may be needed for."""
        for entry in self._entries:
            if not entry.settled:
                if last and entry.call.index is not None:
                    return  # the rest of a call that has gone out can wait for the end
                if not entry.terminated and not is_complete(entry.call.arguments):
                    return
                self._release(entry)
            if entry is last:
                return

    def _release(self, entry: _Entry) -> None:
        turn, call = self._turn, entry.call
        turn.extend_call(call, entry.held, forward=False)
        entry.settled, entry.held = True, ""
        if call.name != entry.name:
            turn.repairs.add(Repair.TOOL_NAME)
        twins = [other.call for other in self._by_id(call.id) if call.id and other.call.index is not None]
        sent = (*turn.routed, *(twin.fingerprint for twin in twins))
        if call.index is None and sent and call.fingerprint in sent:
            return  # the same call, sent again
        if call.name:
            turn.end_call(call)
        else:
            # Addressed to no tool, so it is no call, and nothing shows that it is the answer.
            turn.called = bool(turn.names) or not all(other.settled for other in self._entries)
            turn.message(Reasoning, call.arguments)
