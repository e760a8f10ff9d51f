"""Holds an answer that may not be one: the request forces a call, or the answer may be a call written as JSON."""

from __future__ import annotations

from ..base.codec import as_text, raw_members
from ..harmony.call import new_call_id
from ..harmony.events import Answer, Event, Reasoning, ToolCall
from ..harmony.markers import PATIENCE
from ..harmony.read.ending import EMPTY, Ending
from ..harmony.tools import Tools, is_strict_object
from ..repairs import Repair
from .facts import Origin, Output
from .protocols import FastFilter, Setup

_ARGUMENTS_KEYS = ("arguments", "parameters")
_OTHER_KEYS = ("name", "type", "id")
_OPENINGS = tuple(f'{bracket}{{"{key}"' for bracket in ("", "[") for key in (*_OTHER_KEYS, *_ARGUMENTS_KEYS))


class Contract(FastFilter):
    acts_on = (Answer,)

    def __init__(self, setup: Setup) -> None:
        options = setup.options
        self._tools = options.tools
        self._is_forced = bool(options.forced_tools)
        self._allowed = options.forced_tools or options.tools.names
        self._repairs = setup.repairs
        self._limit = setup.settings.max_held_chars
        self._is_holding = True  # until a call or some of the answer has gone out
        self._held: list[str] = []
        self._size = 0
        self._has_failed_cleanly = False  # the latest generation was a whole turn, but for its call
        self._earlier_answer = ""  # of such a generation

    @classmethod
    def if_needed(cls, setup: Setup) -> Contract | None:
        tools = setup.options.tools
        may_find_a_call = tools.recovers_bad_calls and not tools.json_answer
        return cls(setup) if setup.options.forced_tools or may_find_a_call else None

    @property
    def holds_the_answer(self) -> bool:
        """Whether there is one, and none of it has gone out."""
        return bool(self._held)

    def feed(self, events: list[Event], origin: Origin | None) -> list[Event]:
        if self._earlier_answer and isinstance(origin, Output) and origin.refusal:
            self._earlier_answer = ""
        out: list[Event] = []
        for event in events:
            if not self._is_holding or isinstance(event, Reasoning):
                out.append(event)
            elif isinstance(event, Answer):
                out += self._hold(event.text)
            else:
                out += [*self._release(), event]  # the text was its preamble
        return out

    def holds_back(self, text: str) -> int | None:
        return None if self._is_holding else 0

    def judge(self, ending: Ending) -> tuple[list[Event], Ending]:
        self._has_failed_cleanly = False
        if not self._held or not ending.good or ending.reason != "stop":
            return [], ending
        if call := _call_in("".join(self._held), self._tools, self._allowed):
            self._repairs.add(Repair.FORCED_CALL if self._is_forced else Repair.BAD_CALL)
            self._release()
            return [call], Ending("tool_calls")
        if not self._is_forced:
            return self._release(), ending
        self._repairs.add(Repair.FORCED_CALL)
        self._has_failed_cleanly = True
        return [], Ending(recoverable=True)

    def give_back(self) -> str:
        """A retry has begun. Returns the answer that was held, which is now reasoning."""
        text = "".join(self._held)
        self._held = []
        self._size = 0
        if self._has_failed_cleanly:
            self._earlier_answer = text
        return text

    def finish(self, ending: Ending) -> tuple[list[Event], Ending]:
        """Nothing has recovered the turn, so the client gets what the engine alone would have given it."""
        as_it_came = Ending("stop", is_fallback=True)
        if self._held:
            is_only_empty = self._has_failed_cleanly and ending.failure in (None, EMPTY)
            return self._release(), as_it_came if is_only_empty else ending
        if self._is_holding and self._earlier_answer and ending.reason != "content_filter":
            return [Answer(self._earlier_answer)], as_it_came
        return [], ending

    def _hold(self, text: str) -> list[Event]:
        is_opening = self._size < PATIENCE
        self._held.append(text)
        self._size += len(text)
        is_an_answer = is_opening and not self._is_forced and not _may_open_a_call("".join(self._held))
        return self._release() if is_an_answer or self._size > self._limit else []

    def _release(self) -> list[Event]:
        text = "".join(self._held)
        self._held = []
        self._is_holding = False
        return [Answer(text)] if text else []


def _may_open_a_call(text: str) -> bool:
    front = "".join(text[:PATIENCE].split())
    may_follow = len(text) < PATIENCE and any(opening.startswith(front) for opening in _OPENINGS)
    return may_follow or front.startswith(_OPENINGS)


def _call_in(text: str, tools: Tools, allowed: frozenset[str]) -> ToolCall | None:
    """`{"name": …, "arguments": {…}}`, bare or alone in a list. With any other key it is an answer about a tool."""
    text = text.strip()
    if text.startswith("[") and text.endswith("]"):
        text = text[1:-1]
    members = raw_members(text)
    keys = [key for key in members if key not in _OTHER_KEYS]
    if "name" not in members or len(keys) != 1 or keys[0] not in _ARGUMENTS_KEYS:
        return None
    name = tools.clean(as_text(members["name"].value))
    written = members[keys[0]]
    arguments = as_text(written.value) or written.text
    return ToolCall(name, arguments, new_call_id()) if name in allowed and is_strict_object(arguments) else None
