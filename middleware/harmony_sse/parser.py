"""The parser for people who have raw text and no ASGI server."""

from __future__ import annotations

from collections.abc import Iterable

from .base.errors import Failure, LimitExceeded
from .harmony.events import Answer, Delta, End, MoreArguments, Reasoning, ToolCall
from .harmony.read.ending import StopSigns, conclude, final_ending
from .harmony.read.engine_text import Content
from .harmony.read.reader import TurnReader
from .harmony.tools import Tools
from .harmony.turn import Turn
from .repairs import Repair
from .settings import Settings

_DEFAULTS = Settings()


class HarmonyParser:
    """Turns one assistant turn into events. It takes text in chunks of any size, and never raises.

    `tools` names the tools that the model was offered. With none, nothing is a call.
    """

    def __init__(self, tools: Iterable[str] = ()) -> None:
        names = frozenset([tools] if isinstance(tools, str) else tools)
        self._turn = Turn(Tools(names, offered=bool(names)), _DEFAULTS, set())
        self._reader = TurnReader(self._turn, Content.ANY_SPELLING)
        self._error: Failure | None = None
        self._finished = False

    @property
    def repairs(self) -> frozenset[Repair]:
        """What was wrong with the text so far."""
        return frozenset(self._turn.repairs - {Repair.LEAKED_HARMONY})

    def feed(self, text: str) -> list[Reasoning | Answer | ToolCall]:
        """The events that this text decides."""
        if not self._error and not self._finished:
            try:
                self._reader.read(Delta(content=text))
            except LimitExceeded as error:
                self._error = error.failure
        return self._take()

    def finish(self, finish_reason: str | None = "stop") -> list[Reasoning | Answer | ToolCall | End]:
        """The events for what was held, then one End. Pass the engine's finish reason, or None."""
        if self._finished:
            return []
        self._finished = True
        stop = StopSigns(finish_reason, done=True, error=self._error)
        try:
            ending = final_ending(self._reader, conclude(self._reader, stop))
            failure = ending.failure
        except LimitExceeded as error:
            failure = error.failure
        end = End("error", failure.message) if failure else End(ending.reason)
        return [*self._take(), end]

    def _take(self) -> list[Reasoning | Answer | ToolCall]:
        return [event for event in self._turn.take() if not isinstance(event, MoreArguments)]
