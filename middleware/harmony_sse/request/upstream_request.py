"""What a plan gives, and what it goes by."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from ..base.codec import Json
from ..engines import NDJSON_ROUTES, RAW_ROUTES, Tap
from ..harmony.contract import Due
from ..harmony.markers import MESSAGE, START
from ..harmony.read.tokens import Vocabulary
from ..repairs import Repair
from .refusals import Change, Changes, Limitation

RecoveryStep = Literal["resume", "retry"]

_REPAIR_OF = {
    Change.HISTORY: Repair.HISTORY,
    Change.WRAP_ARGUMENTS: Repair.HISTORY,
    Change.DROP_REASONING_BESIDE_CONTENT: Repair.HISTORY,
    Change.CONTENT_AS_TEXT: Repair.HISTORY,
    Change.EFFORT_AS_FIELD: Repair.REASONING_EFFORT,
    Change.RESTORE: Repair.RESTORED_REASONING,
    Change.EFFORT: Repair.REASONING_EFFORT,
}


class UpstreamRequest(Struct, frozen=True):
    """All that is needed of one request in order to read its response."""

    route: str
    client_body: bytes = b""
    budget: int | None = None  # tokens
    step: RecoveryStep | None = None
    may_resume: bool = False
    tap: Tap | None = None
    vocabulary: Vocabulary | None = None  # set where that gives token ids

    allowed: Changes = frozenset()  # none: it is the request as the client sent it
    made: Changes = frozenset()  # those of them that changed anything
    refused: tuple[Changes, ...] = ()  # what was made of the requests that this one stands in for
    limitation: Limitation | None = None  # it holds if this request succeeds
    completions_status: int | None = None  # with which the raw route failed, where this stands in for that
    is_question: bool = False  # it only asks for the upstream's prompt
    question_status: int | None = None  # with which no prompt came, where this stands in for what needed one
    continues_answer: bool = False  # of the client's, to which the model may have nothing to add

    # For a raw route.
    is_our_choice: bool = False  # no setting asked for this route, so it must not cost the client anything
    context: int | None = None  # tokens, where a refusal has named fewer than /v1/models did
    prompt: array[int] | None = None  # all that comes before the ids of the turn
    turn_ids: Sequence[int] = ()
    spent: int = 0  # tokens of the client's budget
    prompt_size: int = 0  # of the client's own prompt, in tokens
    continues_ids: bool = False  # it goes on from the turn's token ids
    header: Sequence[int] = ()  # where a resume begins a message anew, and chooses its kind
    schema: Json | None = None  # that the engine is to hold that message to
    is_for_contract: bool = False  # a resume that writes only what the contract has due
    failed_tokens: int = 0  # that the failed generation's text is known to take

    @property
    def is_raw(self) -> bool:
        return self.route in RAW_ROUTES

    @property
    def gets_ndjson(self) -> bool:
        return self.route in NDJSON_ROUTES

    @property
    def hides_ids(self) -> bool:
        """Whether token ids come that the client did not ask for."""
        return Change.TAP in self.made

    @property
    def hides_prompt(self) -> bool:
        """Whether the client must not get the prompt's ids. Those of a resume hold the reasoning."""
        comes_with_ids = self.hides_ids and self.tap is Tap.TOKEN_IDS
        return comes_with_ids or Change.PROMPT in self.made or self.step is not None

    @property
    def hides_running_usage(self) -> bool:
        return Change.RUNNING_USAGE in self.made

    @property
    def is_streamed_for_us(self) -> bool:
        """Whether a stream comes to a client that wants one body."""
        return Change.STREAM in self.made

    @property
    def withholds_stop_strings(self) -> bool:
        return Change.WITHHOLD_STOP in self.made

    def as_observed(self) -> UpstreamRequest:
        """The client's own request. What would have been changed in it still counts as a repair."""
        return UpstreamRequest(self.route, self.client_body, self.budget, made=self.made.intersection(_REPAIR_OF))

    @property
    def repairs(self) -> set[Repair]:
        return {_REPAIR_OF[change] for change in self.made if change in _REPAIR_OF}


class Prepared:
    """A request with its body, which may be a second copy of a large one and so is given out only once."""

    def __init__(self, request: UpstreamRequest, body: bytes) -> None:
        self.request = request
        self.size = len(body)
        self._body = body

    def take_body(self) -> bytes:
        body = self._body
        self._body = b""
        return body


class ShownPrompt(NamedTuple):
    """The upstream's answer to a question for its prompt."""

    status: int  # 0 where it gave none
    prompt: Sequence[int] = ()
    has_ids: bool = False  # of its output too
    text: str = ""  # where it came as text. There is then a `prompt` only if it ends where a turn begins
    size: int = 0  # of that text in tokens, where they had to be counted

    @property
    def is_in_an_answer(self) -> bool:
        header, _, body = self.text.rpartition(MESSAGE)
        return header.endswith("final") and bool(body) and START not in body


class SentText(NamedTuple):
    reasoning: str  # held text included
    preamble: str


class Progress(NamedTuple):
    """How far a failed turn has come."""

    spent: int  # tokens, in all its generations
    spent_earlier: int  # in those before the last
    is_committed: bool  # the client has something that a second turn could contradict
    prompt: Sequence[int] | None = None  # where it is known
    ids: Sequence[int] | None = None  # a well-formed start of the turn, where its token ids are known
    text: SentText | None = None  # otherwise, where its text was kept and no answer has gone out
    must_answer_next: bool = False
    due: Due | None = None  # if set, the turn is known only as reasoning: `ids` and then `text`
    is_worth_a_retry: bool = True
    is_our_doing: bool = False  # the turn has failed through a choice made here, so a retry has the whole budget
