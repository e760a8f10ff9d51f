"""Which requests go upstream for one client request: the first, a stand-in for a refused one, a recovery."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, TypeVar

from ..base.codec import Json, loads
from ..harmony.tokens import Vocabulary
from ..repairs import Repair
from .refusals import Change, Changes, Complaint, Lesson, usual_changes

if TYPE_CHECKING:
    from ..pipeline.reply import Reply

ReplyT = TypeVar("ReplyT", bound="Reply", covariant=True)
Route = Literal["chat/completions", "completions", "responses"]
Recovery = Literal["resume", "retry"]

_REPAIR_OF = {
    Change.HISTORY: Repair.HISTORY,
    Change.WRAP_ARGUMENTS: Repair.HISTORY,
    Change.DROP_REASONING_BESIDE_CONTENT: Repair.HISTORY,
    Change.EFFORT: Repair.REASONING_EFFORT,
}


@dataclass(frozen=True, slots=True)
class Leg:
    """One request to the upstream."""

    route: Route
    client_body: bytes = b""
    budget: int | None = None
    step: Recovery | None = None
    allowed: Changes = frozenset()  # none: it is the request as the client sent it
    made: Changes = frozenset()  # those of them that changed anything
    refused: tuple[Changes, ...] = ()  # what was made of the requests that this one stands in for
    lesson: Lesson | None = None  # it holds if this stand-in succeeds
    vocabulary: Vocabulary | None = None  # set where token ids were asked for
    prompt: array[int] | None = None  # for /v1/completions: all that comes before this generation's ids
    prompt_size: int = 0  # of the client's own prompt, in tokens
    continues: bool = False  # it carries on from the ids that the reader holds
    header: Sequence[int] = ()  # of the answer, where a resume without ids forces one
    replaces: int = 0  # tokens that the failed generation's text is known to take

    @property
    def hide_ids(self) -> bool:
        """Whether token ids come that the client did not ask for."""
        return Change.TAP in self.made

    @property
    def repairs(self) -> set[Repair]:
        return {_REPAIR_OF[change] for change in self.made if change in _REPAIR_OF}


class Prepared(NamedTuple):
    """The body is kept apart, as it may be large and is needed only once."""

    leg: Leg
    body: bytes


class Plan(ABC, Generic[ReplyT]):
    def __init__(self, body: bytes, reply: ReplyT, lessons: frozenset[Lesson]) -> None:
        self.reply = reply
        self._body = body
        self._lessons = lessons
        self._asked = reply.asked
        self._settings = reply.settings

    def first(self, request: Json) -> Prepared:
        """May change `request`. One that is claimed only by its response goes as it came."""
        allowed = usual_changes(self._lessons) if self._asked.matched else frozenset()
        return self._first(request, allowed)

    def instead(self, leg: Leg, complaint: Complaint) -> Prepared | None:
        """What to send when the upstream has refused the first request, or a stand-in for it."""
        if not complaint.may_be_a_refusal:
            return None
        refused = (*leg.refused, leg.made)
        for stand_in in complaint.stand_ins(leg.made, self._request()):
            own, body = self._own_route(self._request(), stand_in.changes)
            if own.made not in refused:
                return Prepared(replace(own, refused=refused, lesson=stand_in.lesson), body)
        return None

    @abstractmethod
    def is_slow(self, request: Json) -> bool:
        """Whether `first` would take too long for the event loop."""

    @abstractmethod
    def steps(self, first: Leg) -> list[Recovery]:
        """The recoveries that apply, best first. `first` is the request that the upstream accepted."""

    @abstractmethod
    def recover(self, step: Recovery, first: Leg) -> Prepared | None:
        """The request for a step, or None where it proves impossible."""

    @property
    def advice(self) -> str | None:
        """What the operator should hear about, given how the first request went."""
        return None

    def _first(self, request: Json, allowed: Changes) -> Prepared:
        return self._own_route(request, allowed)

    @abstractmethod
    def _own_route(self, request: Json, allowed: Changes, budget: int | None = None) -> Prepared:
        """The request for the route that it is written for. `budget` replaces its own."""

    def _request(self) -> Json:
        """The request again: only its bytes are kept while the response streams."""
        request: Json = loads(self._body)
        return request

    def _retry(self, first: Leg) -> Prepared:
        budget = self._asked.budget
        spent = self.reply.spent
        leg, body = self._own_route(self._request(), first.allowed, budget - spent if budget and spent else None)
        return Prepared(replace(leg, step="retry"), body)

    def _is_out_of_budget(self) -> bool:
        return bool(self._asked.budget and self.reply.spent >= self._asked.budget)
