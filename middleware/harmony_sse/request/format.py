"""How one wire format spells a request. Each method that changes a request returns a new one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from ..base.codec import Json
from ..engines import Engine, Tap
from .conversation import Conversation, Message
from .options import Options
from .refusals import Change, Changes
from .upstream_request import Shown


class RequestFormat(ABC):
    route: str

    @abstractmethod
    def options(self, request: Json) -> Options:
        """What is malformed is left for the upstream to refuse, here and in `read`."""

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
        """A request for nothing but the prompt, less that many messages at its end. Only chat has one."""
        raise NotImplementedError

    def shown_in(self, answer: bytes) -> Shown:
        """Reads the 200 that such a request has got."""
        raise NotImplementedError

    def is_kept_by_completions(self, request: Json, engine: Engine) -> bool:
        """Whether /v1/completions would do all that the engine's own route does. A resume needs less than that."""
        return False

    def as_completion(
        self, request: Json, engine: Engine, prompt: Sequence[int], budget: int, spent: int
    ) -> Json | None:
        """The request for /v1/completions, where the format has one."""
        return None
