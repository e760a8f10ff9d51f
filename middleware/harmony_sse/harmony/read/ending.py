"""How a turn ends: with a finish reason, with an error, or as a failure that can still be recovered."""

from __future__ import annotations

from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from ...base.codec import as_text, dumps, raw_members
from ...base.errors import CUT_CONNECTION, STALLED, Failure, ParseError
from ...repairs import Repair
from ..events import CallDelta, Delta
from ..markers import CALL, HEADER_MARKERS, ID_OF, PATIENCE
from ..tools import is_object
from ..turn import Fault, Turn
from .reader import TurnReader

_NATURAL = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence")
_FAILED = ("error", "abort", "cancelled")

UNFINISHED = Failure("the upstream's stream ended before the turn did", "unfinished_stream")
CUT_CALL = Failure("the model's tool call was cut off, and was withheld", "cut_tool_call")
LOST_CALL = Failure("the model began a tool call, and no call came of it", "lost_tool_call")
EMPTY = Failure("the model ended its turn with no answer and no tool call", "empty_turn")


class OnEmpty(Enum):
    """What becomes of a turn that has no answer and no call, and that nothing recovers."""

    PASS = auto()
    ERROR = auto()  # unless the model wrote an empty answer
    NEVER_COMPLETE = auto()  # an error even then


class StopSigns(Struct, frozen=True):
    """What is known about why a generation stopped."""

    reason: str | None = None
    done: bool = False  # the upstream marked the end of its response
    error: Failure | None = None
    out_of_tokens: bool = False
    odd_stop: bool = False  # it named a stop token that is no terminator
    token: int | None = None  # the stop token, where it named one
    has_own_stops: bool = False  # the engine was sent stop strings or stop tokens of the client's
    is_own_stop: bool | None = None  # it stopped on one of them; None where it does not say
    is_recovery: bool = False
    has_other_choices: bool = False
    may_be_empty: bool = False  # it goes on with an answer that may have been whole
    cut_may_be_parse_error: bool = False  # the upstream may have no other way to report one

    @property
    def failure(self) -> Failure | None:
        if self.error or self.reason not in _FAILED:
            return self.error
        return Failure(f'the upstream ended the turn with "{self.reason}"', "upstream_error")

    @property
    def is_natural(self) -> bool:
        return self.reason in _NATURAL if self.reason else self.done

    @property
    def may_have_cut(self) -> bool:
        """Whether there is any sign that the model was stopped, and did not stop."""
        if self.failure or self.reason not in _NATURAL:
            return True
        return self.odd_stop or self.out_of_tokens or self.has_own_stops


def worse_reason(first: str | None, second: str) -> str:
    """Of two finish reasons the first stands, unless the second is worse news."""
    if first is None or (first in _NATURAL and second not in _NATURAL):
        return second
    return first


class Ending(Struct, frozen=True):
    reason: str = "stop"
    failure: Failure | None = None
    recoverable: bool = False  # it has failed, and another generation may help
    is_fallback: bool = False  # the turn failed, and goes out as it is for want of a better one
    stop_string: str | None = None  # that ended it

    @property
    def good(self) -> bool:
        return not self.failure and not self.recoverable

    @property
    def is_empty(self) -> bool:
        """Whether it has failed with no error: it has no answer and no call that could go out."""
        return self.recoverable and not self.failure and not self.is_fallback

    @property
    def is_cut_short(self) -> bool:
        """Whether something other than the model ended the turn: its budget, a filter, or a reason of the engine's."""
        return self.reason not in _NATURAL


BREACH = Ending(recoverable=True, is_fallback=True)  # the turn is whole, but has broken its contract


def conclude(reader: TurnReader, stop: StopSigns, on_empty: OnEmpty = OnEmpty.PASS) -> Ending:
    """Judge a generation. Where a resume could go on in mid-message the reader stays open: see `final_ending`."""
    if stop.done and _distrusts_done(reader, stop):
        stop = replace(stop, done=False)
    reader.flush()
    if stop.cut_may_be_parse_error and _broke_off(reader, stop) and reader.close_whole_call():
        reader.turn.repairs.add(Repair.SALVAGED)
    ending = _salvaged_or_recoverable(reader, stop)
    if ending:
        reader.turn.discard_fallback()
        return ending
    ending = _judge(reader, stop)
    if ending.failure:
        return _reconsidered(ending, ending.failure, stop)
    is_empty = ending.recoverable and not reader.turn.has_fallback
    if is_empty and stop.out_of_tokens and on_empty is not OnEmpty.PASS:
        return Ending("length")
    return ending


def final_ending(reader: TurnReader, ending: Ending, on_empty: OnEmpty = OnEmpty.PASS) -> Ending:
    """No other generation follows, so what was held goes out. Returns how the turn ends for the client."""
    turn = reader.turn
    if not ending.good:
        reader.finish(natural=False, suspect=True)
    if ending.reason != "content_filter" and turn.use_fallback():
        if Fault.BAD in turn.faults:
            return Ending(failure=_bad_call(turn))
        if Fault.HELD in turn.faults and (ending.failure or ending.is_cut_short):
            return ending  # a call that was held hides nothing that happened after it
        return Ending("tool_calls" if turn.names else "stop", is_fallback=True)
    is_empty = ending.is_empty and ending.reason != "length"
    may_be_empty = on_empty is OnEmpty.PASS or (on_empty is OnEmpty.ERROR and turn.has_empty_answer)
    return Ending(failure=EMPTY) if is_empty and not may_be_empty else ending


def of_all_choices(endings: list[Ending], *, are_missing: bool = False) -> Ending:
    """A response ends as its worst choice does. `are_missing`: it broke off before some had begun."""
    if are_missing:
        endings = [*endings, Ending(failure=UNFINISHED)]
    return max(endings, key=lambda ending: (ending.failure is not None, ending.recoverable))


def _bad_call(turn: Turn) -> Failure:
    name = dumps(turn.withheld_name[:PATIENCE]).decode()
    return Failure(f"the arguments of the model's call to {name} are no JSON object", "bad_tool_call")


def _distrusts_done(reader: TurnReader, stop: StopSigns) -> bool:
    """vLLM ends a generation that it has failed with a bare [DONE], so that proves little."""
    return reader.tokens is not None or (stop.is_recovery and not reader.deltas)


def _salvaged_or_recoverable(reader: TurnReader, stop: StopSigns) -> Ending | None:
    """For a generation that may have stopped in mid-message, and that can be salvaged or recovered."""
    turn = reader.turn
    if stop.error and stop.error.parse_error:
        return _salvage(reader, stop, stop.error.parse_error) or Ending(failure=stop.error, recoverable=True)
    if stop.error and stop.error.code == STALLED:
        return _salvage(reader, stop, ParseError("")) or Ending(failure=stop.error, recoverable=True)
    can_go_on = stop.cut_may_be_parse_error and reader.tokens is not None and not turn.is_whole  # in mid-message
    if stop.error and stop.error.code == CUT_CONNECTION and can_go_on:
        return Ending(failure=stop.error, recoverable=True)
    if _broke_off(reader, stop) and (can_go_on or not (turn.answered or turn.has_call)):
        turn.repairs.add(Repair.UNFINISHED_STREAM)
        return Ending(failure=UNFINISHED, recoverable=True)
    return None


def _reconsidered(ending: Ending, failure: Failure, stop: StopSigns) -> Ending:
    if failure is LOST_CALL and stop.has_other_choices:
        return Ending(recoverable=True)  # one choice that is of no use must not cost the client the others
    is_cut = failure is UNFINISHED or failure.code == CUT_CONNECTION
    return replace(ending, recoverable=True) if is_cut and stop.cut_may_be_parse_error else ending


def _broke_off(reader: TurnReader, stop: StopSigns) -> bool:
    """Whether the output just stopped, with nothing to say that it was over."""
    if stop.reason or stop.done or stop.error:
        return False
    turn = reader.turn
    return not (turn.ended or (turn.is_whole and not reader.is_mid_message))


def _judge(reader: TurnReader, stop: StopSigns) -> Ending:
    turn = reader.turn
    failure = stop.failure
    broke_off = _broke_off(reader, stop)
    natural = not failure and (turn.ended or stop.is_natural)
    reader.finish(natural=natural, suspect=stop.may_have_cut)
    if stop.token == ID_OF[CALL]:
        turn.note_call_marker()  # engines trim it from the text
    if broke_off:
        turn.repairs.add(Repair.UNFINISHED_STREAM)
        failure = UNFINISHED
    if failure:
        turn.discard_fallback()
        return Ending(failure=failure)
    if stop.reason and not stop.is_natural and not turn.ended:
        return Ending(stop.reason)
    ending = _natural_ending(turn, stop)
    is_only_empty = ending.is_empty and not turn.has_fallback
    return Ending("stop") if is_only_empty and (reader.may_be_empty or stop.may_be_empty) else ending


def _natural_ending(turn: Turn, stop: StopSigns) -> Ending:
    if Fault.CUT in turn.faults:
        is_budget = stop.out_of_tokens or stop.reason == "length"
        return Ending("length") if is_budget else Ending(failure=CUT_CALL)
    if Fault.BAD in turn.faults:
        return Ending(failure=_bad_call(turn), recoverable=not turn.names)
    if turn.names:
        return Ending("tool_calls")
    if Fault.HELD in turn.faults and turn.has_fallback:
        return BREACH
    if turn.answered:
        is_other_call = stop.reason == "function_call" or (stop.reason == "tool_calls" and turn.has_other_answer)
        return Ending(stop.reason if stop.reason and is_other_call else "stop")
    if Fault.CUT_NONE in turn.faults and stop.out_of_tokens:
        return Ending("length")
    if Fault.LOST in turn.faults and not turn.has_fallback:
        return Ending("length") if stop.out_of_tokens else Ending(failure=LOST_CALL, recoverable=True)
    if stop.has_own_stops and stop.is_own_stop is not False and not turn.has_fallback:
        return Ending("stop", is_fallback=not stop.is_own_stop)  # it has ended the reasoning, and would again
    return Ending(recoverable=True)


def _salvage(reader: TurnReader, stop: StopSigns, error: ParseError) -> Ending | None:
    """A good ending in spite of the error, where nothing of the turn is missing."""
    turn = reader.turn
    if call := _misnamed_call(turn, error):
        reader.read(Delta(calls=[call]))
    elif _holds_the_rest(turn, error):
        reader.read_rest(error.rest)
    elif not (turn.is_whole or (error.at_stop_token and _has_closed_text(reader))):
        return None
    ending = _judge(reader, replace(stop, error=None, done=True))
    if not ending.good and ending is not BREACH:
        return None
    turn.repairs.add(Repair.SALVAGED)
    return ending


def _has_closed_text(reader: TurnReader) -> bool:
    """Whether a terminator came after the answer, or after unlabelled text that may be the answer."""
    return reader.turn.is_sealed or (bool(reader.held) and not reader.is_mid_message)


def _holds_the_rest(turn: Turn, error: ParseError) -> bool:
    rest = error.rest
    # Broken UTF-8 can stop the engine's parser inside the reasoning, and then the rest is no answer.
    is_at_boundary = any(marker in rest for marker in HEADER_MARKERS) or "\ufffd" not in rest
    # Where text has gone out, the rest may repeat it, unless it is the call that the text announced.
    is_new = not turn.committed or error.in_call_header
    return bool(rest.strip()) and is_at_boundary and is_new


def _misnamed_call(turn: Turn, error: ParseError) -> CallDelta | None:
    """A call that the upstream refused for its name alone. One that missed its schema has a declared name."""
    members = raw_members(error.failed_generation)
    if turn.has_call or not {"name", "arguments"} <= members.keys():
        return None
    name = as_text(members["name"].value)
    if name in turn.tools.names or not turn.tools.declares(turn.tools.clean(name)):
        return None
    arguments = as_text(members["arguments"].value) or members["arguments"].text
    return CallDelta(0, "", name, arguments, whole=True) if is_object(arguments) else None
