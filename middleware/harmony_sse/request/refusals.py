"""What to send when the upstream refuses a request, and what the refusal teaches about every other."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from enum import Enum, IntEnum, auto
from typing import NamedTuple

from .. import engines
from ..base.codec import as_text, load_object
from ..base.upstream_errors import error_text_in, failure_in

REFUSED = (400, 422)
NO_SUCH_ROUTE = (404, 405, 501)
_MAX_BODY = 1 << 20
_MAX_TEXT = 8192  # characters of a refusal that are read
_HISTORY_FIELDS = ("messages", "input")
_ORDINARY_WORDS = ("model", "n", "stream", "user", "input", "text", "stop")  # they are fields too, but prove nothing


class Change(IntEnum):
    """Something that is done to a request, and that an upstream may refuse."""

    TAP = auto()
    PROMPT = auto()
    STREAM = auto()
    RUNNING_USAGE = auto()
    HISTORY = auto()
    RESTORE = auto()
    RENAME = auto()
    EFFORT = auto()
    BUDGET = auto()
    WITHHOLD_EXCLUSION = auto()
    WITHHOLD_STOP = auto()
    WITHHOLD_CAP = auto()
    # These are cures, made only once the upstream has refused the client's own request.
    WRAP_ARGUMENTS = auto()
    AVOID_REASONING_CONTENT = auto()
    AVOID_REASONING = auto()
    DROP_REASONING_BESIDE_CONTENT = auto()
    DESCRIBE_TOOLS = auto()
    CONTENT_AS_TEXT = auto()
    EFFORT_AS_FIELD = auto()
    UNFORCE = auto()


class Limitation(Enum):
    """What holds for every client of an upstream. The values are for the log."""

    TAP = "refuses the field that asks for token ids, so the tap is off"
    NO_IDS = "sends no token ids, so chat is served from /v1/completions"
    COMPLETIONS = "refuses requests to its raw route, so nothing is resumed or served from there"
    PROMPT = "does not show its prompt when it is asked, so no generation can start from that"
    REASONING_CONTENT = "refuses `reasoning_content` in the history, so replayed reasoning is moved out of it"
    REASONING = "refuses `reasoning` in the history, so replayed reasoning is moved out of it"
    REASONING_OBJECT = "refuses a request's `reasoning` object, so its effort is sent as `reasoning_effort`"


Changes = frozenset[Change]
_WITHHOLDING = frozenset((Change.WITHHOLD_EXCLUSION, Change.WITHHOLD_STOP, Change.WITHHOLD_CAP))
ASKING_FOR_IDS = frozenset((Change.TAP, Change.PROMPT))
_ADAPTING = _WITHHOLDING | ASKING_FOR_IDS | {Change.STREAM, Change.RUNNING_USAGE, Change.EFFORT, Change.BUDGET}
_OUTSIDE_HISTORY = _ADAPTING | {Change.EFFORT_AS_FIELD, Change.UNFORCE}
_USUAL = _ADAPTING | {Change.HISTORY, Change.RESTORE, Change.RENAME}
_CURE_OF = {
    Limitation.REASONING_CONTENT: Change.AVOID_REASONING_CONTENT,
    Limitation.REASONING: Change.AVOID_REASONING,
    Limitation.REASONING_OBJECT: Change.EFFORT_AS_FIELD,
}
_CURE_OF_WORDING = {engines.BAD_CONTENT: Change.CONTENT_AS_TEXT, engines.BAD_TOOL_CHOICE: Change.UNFORCE}


class Alternative(NamedTuple):
    changes: Changes  # none: the request as the client sent it
    limitation: Limitation | None = None  # it holds if this request succeeds


def usual_changes(limitations: frozenset[Limitation]) -> Changes:
    changes = _USUAL | {_CURE_OF[limitation] for limitation in limitations if limitation in _CURE_OF}
    return changes - ASKING_FOR_IDS if Limitation.TAP in limitations else changes


class ErrorResponse:
    """An error response to the first request of a turn."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status = status
        payload = (load_object(body) or {}) if len(body) <= _MAX_BODY else {}
        failure = self._failure = failure_in(payload)
        param = as_text(failure.original.get("param")) if failure and failure.original else ""
        said = error_text_in(payload) or body[:_MAX_TEXT].decode(errors="replace")
        self._text = engines.LIST_OF_FIELDS.sub("", f"{param} {said}"[:_MAX_TEXT].lower())

    @property
    def may_be_a_refusal(self) -> bool:
        """A chat template that cannot take a history fails with a 500."""
        return self.status in (*REFUSED, 500)

    @property
    def lacks_the_route(self) -> bool:
        """A 404 may also be the route's own answer about a model or an earlier response."""
        if self.status != 404 or self._failure is None:
            return self.status in NO_SUCH_ROUTE
        return bool(engines.NO_ROUTE.search(self._failure.message.lower()))

    @property
    def may_differ_by_route(self) -> bool:
        """Whether another route might take the same conversation."""
        return self.status in (*REFUSED, 401, 403) and not engines.CONTEXT_TOO_LONG.search(self._text)

    @property
    def is_about_length(self) -> bool:
        return self.status in REFUSED and bool(engines.PROMPT_TOO_LONG.search(self._text))

    def context_for(self, asked: int) -> int | None:
        """The most tokens that the upstream takes, where it says that `asked` were too many."""
        limit = engines.CONTEXT_LIMIT.search(self._text)
        if limit is None or self.status not in REFUSED:
            return None
        counted = engines.TOKENS_REQUESTED.search(self._text)
        reserved = max(int(counted[1]) - asked, 0) if counted else 0
        context = int(limit[1]) - reserved
        return context if 0 < context < asked else None

    def alternatives(self, made: Changes, fields: Iterable[str]) -> Iterator[Alternative]:
        """Other requests to try, best first. `made` was done to the refused one, which has these `fields`."""
        names = self._names(fields)
        # A field that is refused together with another is not refused for every client.
        is_alone = not names - {*_HISTORY_FIELDS, "nvext", "reasoning"}
        if made & ASKING_FOR_IDS and engines.ID_FIELDS.search(self._text):
            yield Alternative(frozenset(), Limitation.TAP if is_alone else None)
        for wording, cure in _CURE_OF_WORDING.items():
            if self.status in REFUSED and wording.search(self._text):
                yield Alternative(made | {cure})
        if engines.NO_DESCRIPTION.search(self._text):
            yield Alternative(made | {Change.DESCRIBE_TOOLS})
        is_unknown = is_alone and engines.UNKNOWN_FIELD.search(self._text) is not None
        field = self._reasoning_field()
        if field is Limitation.REASONING and "reasoning" in names and names.isdisjoint(_HISTORY_FIELDS):
            yield Alternative(made | {Change.EFFORT_AS_FIELD}, Limitation.REASONING_OBJECT if is_unknown else None)
        if field:
            limitation = field if is_unknown else None
            if made - _OUTSIDE_HISTORY:
                yield Alternative(frozenset(), limitation)
            yield Alternative(made | {_CURE_OF[field]}, limitation)
        if self._may_be_about_arguments(names):
            yield Alternative(made | {Change.WRAP_ARGUMENTS})
        if self._may_be_about(made, names):
            yield Alternative(frozenset())
        if engines.REASONING_BESIDE_CONTENT.search(self._text):
            yield Alternative(made | {Change.DROP_REASONING_BESIDE_CONTENT})

    def _reasoning_field(self) -> Limitation | None:
        if "reasoning_content" in self._text:
            return Limitation.REASONING_CONTENT
        return Limitation.REASONING if re.search(r"\breasoning\b(?!.effort)", self._text) else None

    def _names(self, fields: Iterable[str]) -> set[str]:
        """The request's fields that the error speaks of."""
        words = " ".join(re.findall(r"[a-z0-9]+", self._text))
        spoken = {field for field in fields if f" {field[:64].replace('_', ' ')} " in f" {words} "}
        return spoken - set(_ORDINARY_WORDS)

    def _may_be_about_arguments(self, names: set[str]) -> bool:
        if engines.BAD_ARGUMENTS.search(self._text):
            return True
        is_vague = not names - set(_HISTORY_FIELDS) and not engines.CONTEXT_TOO_LONG.search(self._text)
        return is_vague and self.status in REFUSED

    def _may_be_about(self, made: Changes, names: set[str]) -> bool:
        """Whether the request might have worked as the client sent it."""
        changed_history = bool(made - _OUTSIDE_HISTORY)
        if engines.CONTEXT_TOO_LONG.search(self._text):
            return bool(made & {Change.RENAME, Change.RESTORE})  # they bring more reasoning into the prompt
        if engines.BAD_ROLE.search(self._text):
            return False
        if Change.EFFORT in made and "effort" in self._text:
            return True
        if changed_history:
            return not names - {*_HISTORY_FIELDS, "tools"}
        has_added_something = bool(made - _WITHHOLDING)
        return has_added_something and not names and self.status in REFUSED
