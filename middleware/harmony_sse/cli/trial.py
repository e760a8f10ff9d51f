"""Sends requests to an engine through the real middleware, and keeps what went between the two."""

from __future__ import annotations

from dataclasses import dataclass

from starlette.types import Message, Receive, Scope, Send

from ..base.codec import Json, as_object, as_objects, as_text, dumps
from ..exchange.host import Forwarder
from ..exchange.messages import QUESTION, REPEAT
from ..harmony.markers import CHANNEL, ID_OF, MARKER
from ..middleware import HarmonyMiddleware
from ..settings import Settings
from ..wires.chat import ids
from .seen import Seen, assemble, payloads_in
from .upstream import MAX_ANSWER, Upstream

_NO_ANSWER = {"choices": [{"index": 0, "message": {"role": "assistant"}, "finish_reason": "stop"}]}


class Leg:
    """The engine's answer to one request."""

    def __init__(self, scope: Scope) -> None:
        self.is_chat = scope["path"].endswith("/chat/completions")
        self.is_question = scope.get(REPEAT) == QUESTION
        self.status = 0
        self.body = b""

    def note(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        if len(self.body) < MAX_ANSWER:
            self.body += message.get("body", b"")

    @property
    def seen(self) -> Seen:
        return assemble(self.body)

    @property
    def has_tokens(self) -> bool:
        """Whether the tokens of a header came, as ids or in logprobs."""
        for payload, choice in self._choices():
            scored = as_objects(as_object(choice.get("logprobs")).get("content"))
            has_id = ID_OF[CHANNEL] in ids.take_ids(payload, choice, hide=False)
            if has_id or any(entry.get("token") == CHANNEL for entry in scored):
                return True
        return False

    @property
    def has_markers(self) -> bool:
        """For /v1/completions."""
        text = "".join(as_text(choice.get("text")) for _, choice in self._choices())
        return self.has_tokens or MARKER.search(text) is not None

    def _choices(self) -> list[tuple[Json, Json]]:
        payloads = payloads_in(self.body)
        return [(payload, choice) for payload in payloads for choice in as_objects(payload.get("choices"))]


@dataclass(frozen=True)
class Outcome:
    status: int
    body: bytes  # as the client gets it
    legs: list[Leg]
    question: Leg | None = None  # for the prompt, where the chat route then had to serve the request

    @property
    def seen(self) -> Seen:
        return assemble(self.body)

    @property
    def turn(self) -> Leg:
        """The leg that gave the first turn."""
        return next((leg for leg in self.legs if leg.status == 200 and not leg.seen.error), self.legs[-1])


class Trial:
    def __init__(self, upstream: Upstream, settings: Settings) -> None:
        self._upstream = upstream
        self._recorder = _Recorder(upstream)
        self._middleware = HarmonyMiddleware(self._recorder, settings)

    async def ask(self, request: Json, *, fail_first: bool = False) -> Outcome:
        """`fail_first`: the first turn is not the engine's, and has no answer."""
        legs = self._recorder.begin(fail_first=fail_first)
        status, body = await self._upstream.call(self._middleware, "chat/completions", request)
        generations = [leg for leg in legs if not leg.is_question]
        was_in_vain = len(legs) > 1 and legs[0].is_question and legs[1].is_chat
        return Outcome(status, body, generations, legs[0] if was_in_vain else None)


class _Recorder(Forwarder):
    def __init__(self, upstream: Upstream) -> None:
        self._relay = upstream.relay
        self._legs: list[Leg] = []
        self._fails_next = False

    def begin(self, *, fail_first: bool) -> list[Leg]:
        self._legs = []
        self._fails_next = fail_first
        return self._legs

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self._relay(scope, receive, send)
        elif self._fails_next and scope.get(REPEAT) != QUESTION:
            self._fails_next = False
            await send({"type": "http.response.start", "status": 200, "headers": []})
            await send({"type": "http.response.body", "body": dumps(_NO_ANSWER)})
        else:
            await self._record(scope, receive, send)

    async def _record(self, scope: Scope, receive: Receive, send: Send) -> None:
        leg = Leg(scope)
        self._legs.append(leg)

        async def noting_send(message: Message) -> None:
            leg.note(message)
            await send(message)

        await self._relay(scope, receive, noting_send)
