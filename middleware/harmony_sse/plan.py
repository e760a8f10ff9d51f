"""Which requests go upstream for one client request: the first, a stand-in for a refused one, a recovery."""

from __future__ import annotations

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, Literal, TypeVar

from .codec import Json
from .harmony.ending import Ending
from .harmony.tokens import Vocabulary

if TYPE_CHECKING:
    from .reply import Reply

ReplyT = TypeVar("ReplyT", bound="Reply", covariant=True)
Route = Literal["chat/completions", "completions", "responses"]
Recovery = Literal["resume", "retry"]

REFUSED = (400, 422)
NO_SUCH_ROUTE = (404, 405, 501)


@dataclass(slots=True)
class Leg:
    """One request to the upstream."""

    route: Route
    body: bytes
    budget: int | None = None
    step: Recovery | None = None
    vocabulary: Vocabulary | None = None  # set where token ids were asked for
    hide_ids: bool = False  # the client did not ask for them
    prompt: array[int] | None = None  # for /v1/completions: all that comes before this turn's ids
    continues: bool = False  # it carries on from the ids that the reader holds
    added: set[str] = field(default_factory=set)  # what the upstream may refuse: "tap", "history"
    blames: str | None = None  # if this stand-in succeeds, that is what was refused


class Plan(ABC, Generic[ReplyT]):
    def __init__(self, body: bytes, reply: ReplyT) -> None:
        self.reply = reply
        self._body = body
        self._asked, self._settings = reply.asked, reply.settings
        # A request that is only observed, or that was claimed by its response, goes as it came.
        self._untouched = not reply.asked.matched or reply.settings.mode == "observe"

    def _spent(self) -> int:
        return self.reply.ledger.earlier + self.reply.generated

    def _out_of_budget(self) -> bool:
        return bool(self._asked.budget and self._spent() >= self._asked.budget)

    @abstractmethod
    def first(self, request: Json) -> Leg:
        """May change `request`."""

    @abstractmethod
    def instead(self, leg: Leg, status: int, body: bytes) -> Leg | None:
        """What to send when the upstream has refused the first request."""

    @abstractmethod
    def steps(self) -> list[Recovery]:
        """The recoveries that apply, best first."""

    @abstractmethod
    def recover(self, step: Recovery, ending: Ending) -> Leg | None:
        """The request for a step, or None where it proves impossible."""

    @property
    def renders(self) -> bool:
        """Whether `first` renders a prompt, which is too slow for the event loop."""
        return False

    @property
    def advice(self) -> str | None:
        """What the operator should hear about, given how the first request went."""
        return None
