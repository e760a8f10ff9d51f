"""A request, whatever its API: its history and tools, what else it asks for, and how an API spells it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from ..base.codec import Json
from ..engines import Engine, Tap
from ..harmony.contract import Contract
from ..harmony.tools import Tools
from .refusals import Change, Changes
from .upstream_request import ShownPrompt


class PastCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str
    origin: Json | None = None  # None for one that was found in leaked text


class Message(Struct, frozen=True):
    """One entry of the history. A tool's result has the role "tool"."""

    role: str
    text: str = ""
    reasoning: str = ""
    calls: tuple[PastCall, ...] = ()
    call_id: str = ""  # of the call that a result answers
    name: str = ""  # of the tool that gave a result
    is_plain: bool = True  # it holds nothing but the above: no image, say
    origin: Any = None  # as the client wrote it, so that only what has changed is written again
    parts: tuple[str, ...] = ()  # of the text, where it came as several


Messages = tuple[Message, ...]


class Tool(Struct, frozen=True):
    name: str
    kind: str = "function"
    description: Any = None
    parameters: Any = None


class Conversation(Struct, frozen=True):
    request: Json  # that it was read from
    messages: tuple[Message, ...] = ()
    tools: tuple[Tool, ...] = ()
    effort: str = ""
    continues_last_message: bool = False  # the model is to go on with it as it is written


class Options(Struct, frozen=True):
    model: str = ""
    is_claimed_by_name: bool = True  # if not, only its response can make it ours
    stream: bool = False
    tools: Tools = Tools()
    kinds_of_tools: frozenset[str] | None = None  # such as "web_search"; None where the upstream may know of others
    choices: int = 1
    budget: int | None = None  # tokens
    has_stop_strings: bool = False
    stop_tokens: frozenset[int] = frozenset()  # the client's own, besides those that end any turn
    stop_strings: tuple[str, ...] = ()  # where they are applied here, and not by the engine
    includes_stop_string: bool = False
    reasoning_cap: int | None = None  # tokens
    contract: Contract = Contract()
    wants_run_on: bool = False  # generation is to go on past the end of the turn
    wants_usage: bool = False
    echoes_prompt: bool = False  # the output begins with some of it
    excludes_reasoning: bool = False
    reasoning_field: str = "auto"

    # What may be done for it.
    may_have_guardrail: bool = False  # between the engine and us
    may_be_retried: bool = True
    may_be_tapped: bool = False
    fits_completions: bool = False  # a rendered prompt would give all that it relies on
    forces_call: bool = False
    has_strict_tools: bool = False


class RawGeneration(Struct, frozen=True):
    """What is asked of a raw route, besides the client's own sampling."""

    prompt: list[int] | str
    budget: int | None  # tokens; None leaves it to the engine
    spent: int = 0  # of the client's budget
    schema: Json | None = None  # that the output is to meet


class RequestFormat(ABC):
    route: str

    @abstractmethod
    def options(self, request: Json) -> Options:
        """What is malformed is left for the upstream to refuse, here and in `read`."""

    def contract(self, request: Json, on_bad_call: str, *, checks_all: bool = False) -> Contract:
        """`checks_all`: every tool is taken to be strict."""
        return Contract()

    @abstractmethod
    def read(self, request: Json) -> Conversation: ...

    @abstractmethod
    def with_history(self, conversation: Conversation, messages: Sequence[Message], engine: Engine) -> Json:
        """`messages` stand one for one in the place of the conversation's own."""

    @abstractmethod
    def with_change(self, request: Json, change: Change, allowed: Changes, engine: Engine) -> Json | None:
        """For a change that depends on the spelling. None where the request does not need it."""

    @abstractmethod
    def with_budget(self, request: Json, tokens: int) -> Json: ...

    def with_tap(self, request: Json, tap: Tap) -> Json | None:
        """None where the request asks for its tokens already."""
        return None

    def as_question(self, request: Json, engine: Engine, route: str, *, omitting: int = 0) -> Json:
        """A request for nothing but the prompt, less that many messages at its end. Only formats of chat have one."""
        raise NotImplementedError

    def shown_in(self, answer: bytes) -> ShownPrompt:
        """Reads the 200 that such a request has got."""
        raise NotImplementedError

    def is_kept_by_completions(self, request: Json, engine: Engine) -> bool:
        """Whether the raw route would do all that the engine's own route does. A resume needs less than that."""
        return False

    def as_completion(self, request: Json, engine: Engine, raw: RawGeneration) -> Json | None:
        """The request for the raw route, where the format has one."""
        return None
