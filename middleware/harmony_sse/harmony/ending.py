"""How a turn ends: with a finish reason, with an error, or as a failure that can still be recovered."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ..errors import Failure
from ..repairs import Repair
from .markers import HEADER_MARKERS
from .reader import TurnReader

_NATURAL = ("stop", "tool_calls", "function_call", "eos", "eos_token", "end_turn", "stop_sequence")
_FAILED = ("error", "abort", "cancelled")

UNFINISHED = Failure("the upstream's stream ended before the turn did", "unfinished_stream")
CUT_CALL = Failure("the model's tool call was cut off, and was withheld", "cut_tool_call")
EMPTY = Failure("the model ended its turn with no answer and no tool call", "empty_turn")


@dataclass(slots=True)
class Stop:
    """What is known about why a generation stopped."""

    reason: str | None = None
    done: bool = False  # the upstream marked the end of its response
    error: Failure | None = None
    out_of_tokens: bool = False
    odd_stop: bool = False  # it named a stop token that is no terminator
    stop_strings: bool = False  # the request has some

    def note_reason(self, reason: str) -> None:
        """Of two finish reasons the first stands, unless the second is worse news."""
        if self.reason is None or (self.reason in _NATURAL and reason not in _NATURAL):
            self.reason = reason


@dataclass(frozen=True, slots=True)
class Ending:
    reason: str = "stop"
    failure: Failure | None = None
    recoverable: bool = False  # with no failure: the turn is empty

    @property
    def good(self) -> bool:
        return not self.failure and not self.recoverable


def conclude(reader: TurnReader, stop: Stop) -> Ending:
    """Judge a generation. After a Harmony error the reader stays open: see `give_up`."""
    reader.flush()
    if not (stop.error and stop.error.harmony):
        return _judge(reader, stop)
    if _salvage(reader, stop.error):
        ending = _judge(reader, replace(stop, error=None, done=True))
        if ending.good:
            reader.turn.repairs.add(Repair.SALVAGED)
            return ending
    return Ending(failure=stop.error, recoverable=True)


def _judge(reader: TurnReader, stop: Stop) -> Ending:
    turn = reader.turn
    reason, failure = stop.reason, stop.error
    if reason in _FAILED:
        failure = failure or Failure(f'the upstream ended the turn with "{reason}"', "upstream_error")
    natural = not failure and (turn.ended or (reason in _NATURAL if reason else stop.done))
    suspect = bool(failure) or reason not in _NATURAL or stop.odd_stop or stop.out_of_tokens or stop.stop_strings
    said_so = reason or stop.done or turn.ended or (_is_closed(reader) and not turn.mid_message)
    reader.finish(natural=natural, suspect=suspect)
    if not failure and not said_so:
        turn.repairs.add(Repair.UNFINISHED_STREAM)
        failure = UNFINISHED
    if failure:
        return Ending(failure=failure)
    if reason and reason not in _NATURAL and not turn.ended:
        return Ending(reason)
    if turn.cut:
        return Ending("length") if stop.out_of_tokens or reason == "length" else Ending(failure=CUT_CALL)
    if turn.names:
        return Ending("tool_calls")
    if turn.answered or stop.stop_strings:
        return Ending(reason if reason == "function_call" else "stop")
    return Ending(recoverable=True)


def give_up(reader: TurnReader) -> None:
    """No recovery follows a failure, so what was held goes out."""
    reader.finish(natural=False, suspect=True)


def _is_closed(reader: TurnReader) -> bool:
    """Whether terminators show that the answer or call is whole. A preamble promises more."""
    turn = reader.turn
    preamble = turn.in_preamble and turn.tools.offered and not turn.names
    return turn.answered and (turn.ended or (turn.sealed and not preamble))


def _salvage(reader: TurnReader, error: Failure) -> bool:
    turn, rest = reader.turn, error.rest
    # Broken UTF-8 can stop the engine's parser inside the reasoning, and then the rest is no answer.
    at_boundary = any(marker in rest for marker in HEADER_MARKERS) or "\ufffd" not in rest
    # Where text has gone out, the rest may repeat it, unless it is the call that the text announced.
    if rest.strip() and at_boundary and (not turn.committed or error.in_call_header):
        reader.abandon()
        reader.restart_raw()
        reader.read("", rest)
        reader.flush()
        return True
    return _is_closed(reader) or (turn.answered and turn.sealed and error.at_stop_token)
