"""Calls that an engine has parsed, put together from fragments whose indices, ids and names may be wrong."""

from __future__ import annotations

from ...base.errors import LimitExceeded
from ...repairs import Repair
from ..call import Call
from ..events import CallDelta
from ..markers import END, MARKER, PARTIAL_MARKER, TERMINATORS
from ..turn import Turn

_MAX_NAME = 4096


class _ParsedCall:
    """One call, and how the engine spelled it."""

    def __init__(self, turn: Turn, call: Call, first: CallDelta) -> None:
        self.call = call
        self.index = first.index
        self.id = first.id
        self.name = first.name
        self.is_terminated = False  # a marker ended its arguments
        self.is_settled = False
        self._turn = turn
        self._held = ""  # it may be the start of a marker
        self._rename()

    @property
    def spans_messages(self) -> bool:
        """The engine read past the end of a header, so its "arguments" are the next message."""
        return END in self.name

    @property
    def is_whole(self) -> bool:
        return self.is_terminated or self.call.is_complete

    @property
    def holds_arguments(self) -> bool:
        """Whether more plain text would only be kept."""
        is_open = not (self.is_terminated or self.is_settled or self._held)
        return is_open and self._turn.holds_arguments(self.call)

    def continue_with(self, delta: CallDelta) -> None:
        if delta.name != self.name and not self.call.size:
            self.name = delta.name if delta.name.startswith(self.name) else self.name + delta.name
            self._rename()
        self.id = self.id or delta.id
        self.call.identify(delta.id)
        if delta.arguments and self.call.has_gone_out:
            self.is_settled = False

    def add_arguments(self, text: str) -> None:
        if self.is_terminated:
            self._turn.skip(len(text))
            return
        text = self._held + text
        self._held = ""
        at = 0
        for found in MARKER.finditer(text):
            self._turn.extend_call(self.call, text[at : found.start()])
            at = found.start()
            if found[0] in TERMINATORS and not self.call.is_in_string:
                self._terminate(overrun=len(text) - at)
                return
        end = PARTIAL_MARKER.start(text, at)
        self._turn.extend_call(self.call, text[at:end])
        self._held = text[end:]

    def settle(self) -> None:
        """Its arguments are all there."""
        self._turn.extend_call(self.call, self._held)
        self._held = ""
        self.is_settled = True
        if self.call.name != self.name:
            self._turn.repairs.add(Repair.TOOL_NAME)

    def cut(self) -> None:
        self.is_settled = True
        self._turn.cut_call(self.call)

    def _terminate(self, overrun: int) -> None:
        self.is_terminated = True
        self._turn.seal()
        self._turn.skip(overrun)
        self._turn.repairs.add(Repair.TOOL_ARGUMENTS)

    def _rename(self) -> None:
        if len(self.name) > _MAX_NAME:
            raise LimitExceeded("a tool's name", f"{_MAX_NAME} characters")
        if self.name and not self.call.has_gone_out:
            name = None if self.spans_messages else self._turn.tools.clean(self.name)
            self.call.rename(name or "")


class EngineCalls:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._calls: list[_ParsedCall] = []
        self._dropped: CallDelta | None = None  # the latest fragment of a call that began after the turn's end

    def feed(self, delta: CallDelta) -> None:
        parsed = self._owner(delta)
        if parsed:
            if delta.name or delta.id or delta.index != parsed.index:
                self._turn.repairs.add(Repair.TOOL_CALL_SHAPE)
            parsed.continue_with(delta)
        elif self._turn.ended:
            self._dropped = delta
            self._turn.drop(delta.name + delta.arguments)
            return
        else:
            parsed = self._begin(delta)
        parsed.add_arguments(delta.arguments)
        # One delta that holds a whole call can go out as it came.
        looks_whole = bool(delta.name) and delta.arguments.rstrip().endswith("}")
        if looks_whole and parsed.call.has_closed_brackets and not parsed.call.has_gone_out:
            self.flush()

    def holds(self, delta: CallDelta) -> bool:
        """Whether more fragments like this one would only be kept."""
        parsed = self._owner(delta)
        return parsed is not None and parsed.holds_arguments

    def adopt(self, call: Call, first: CallDelta) -> None:
        """Carry on with a call that was begun from token ids."""
        self._calls.append(_ParsedCall(self._turn, call, first))

    def flush(self) -> None:
        """Send the calls that are complete, in order, up to the first that more may follow."""
        for parsed in self._unsettled():
            if not parsed.is_whole:
                return
            self._release(parsed)

    def before_text(self) -> None:
        """Text follows. It is dropped after a call, so first settle those that are none."""
        tools = self._turn.tools
        for parsed in self._unsettled():
            call = parsed.call
            if tools.offered and (tools.declares(call.name) or not call.is_prose):
                return
            self._finish(parsed, suspect=True)

    def finish(self, *, suspect: bool) -> None:
        for parsed in self._unsettled():
            self._finish(parsed, suspect=suspect)

    def _unsettled(self) -> list[_ParsedCall]:
        return [parsed for parsed in self._calls if not parsed.is_settled]

    def _with_id(self, id: str) -> list[_ParsedCall]:
        return [parsed for parsed in self._calls if id and parsed.id == id]

    def _begin(self, delta: CallDelta) -> _ParsedCall:
        self.flush()
        has_own_id = bool(delta.id) and not self._with_id(delta.id)
        if delta.index != len(self._calls) or not has_own_id:
            self._turn.repairs.add(Repair.TOOL_CALL_SHAPE)
        call = Call("", delta.id, delta.extra, parsed=True)
        self._turn.begin_call(call)
        parsed = _ParsedCall(self._turn, call, delta)
        self._calls.append(parsed)
        return parsed

    def _owner(self, delta: CallDelta) -> _ParsedCall | None:
        """The call that this fragment continues, if any."""
        if not self._calls or delta.whole:
            return None
        same_id = self._with_id(delta.id)
        same_index = [parsed for parsed in same_id or self._calls if parsed.index == delta.index]
        parsed = (same_index or same_id or self._calls)[-1]
        if self._dropped and self._turn.ended and not same_id:
            is_the_dropped_call = not same_index or delta.index == self._dropped.index
            if is_the_dropped_call:
                return None
        if not delta.name:
            return parsed
        has_another_id = bool(delta.id and parsed.id)
        has_another_index = delta.index is not None and not same_index
        if not same_id and (has_another_id or has_another_index):
            return None
        return parsed if _names_it_again(delta, parsed, at_its_index=bool(same_index)) else None

    def _finish(self, parsed: _ParsedCall, *, suspect: bool) -> None:
        if suspect and parsed.call.name and not parsed.is_whole:
            parsed.cut()
        else:
            self._release(parsed)

    def _release(self, parsed: _ParsedCall) -> None:
        turn = self._turn
        call = parsed.call
        parsed.settle()
        if self._is_repeat(parsed):
            turn.forget_call(call)
        elif call.name:
            turn.end_call(call)
        elif turn.tools.means_final(parsed.name) and not parsed.spans_messages:
            turn.answer_with(call)
        else:
            if turn.tools.declares(turn.tools.clean(parsed.name)):
                turn.lose_call()
            turn.reject_call(call)  # addressed to no tool, and nothing shows that it is the answer

    def _is_repeat(self, parsed: _ParsedCall) -> bool:
        """Whether the same call has gone out, from raw text or under the same id."""
        if parsed.call.has_gone_out:
            return False
        twins = [other.call.fingerprint for other in self._with_id(parsed.id) if other.call.has_gone_out]
        sent = (*self._turn.raw_calls, *twins)
        return bool(sent) and parsed.call.fingerprint in sent


def _names_it_again(delta: CallDelta, parsed: _ParsedCall, *, at_its_index: bool) -> bool:
    """Only the arguments can tell a name that is repeated, or sent in pieces, from a second call."""
    if not parsed.call.size:
        return at_its_index or delta.name == parsed.name
    if delta.name != parsed.name:
        return False
    starts_again = delta.arguments.lstrip().startswith("{") or not at_its_index
    return not (starts_again and parsed.call.has_closed_brackets)
