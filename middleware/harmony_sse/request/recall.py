"""What is kept between requests, and under which key. The keys are part of the stored format."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from msgspec.structs import replace

from ..base.codec import Json, dumps
from .conversation import Conversation, Message

_MAX_RESTORED = 512  # messages, the latest


class Key(NamedTuple):
    kind: Literal["reasoning", "item", "response"]
    name: str


# None stands for an entry that the store does not have. A key is absent where the store could not be asked.
Recalled = Mapping[Key, Json | None]


# A call's name and arguments, as the client will send them back.
AsReplayed = Callable[[str, str], tuple[str, str]]


def as_written(name: str, arguments: str) -> tuple[str, str]:
    return name, arguments


class Notes:
    """What one reply leaves for later requests."""

    def __init__(
        self, history: str | None = None, as_replayed: AsReplayed = as_written, *, uses_ids: bool = True
    ) -> None:
        self.history = history  # the fingerprint of the request's; None where no reasoning is to be kept
        self.as_replayed = as_replayed
        self.uses_ids = uses_ids
        self.entries: dict[Key, Json] = {}
        self.are_kept = False  # the store is known to have them all

    @property
    def are_needed(self) -> bool:
        """Whether a later request could fail for want of them. Without its reasoning it is only served less well."""
        return any(key.kind != "reasoning" for key in self.entries)

    def note_kept(self) -> None:
        self.are_kept = True

    def add(self, key: Key, entry: Json) -> None:
        self.entries[key] = entry


class Gaps(NamedTuple):
    keys: dict[int, Key]  # of the reasoning that is missing, by the place of its message; the latest first
    history: str  # the fingerprint of all the messages


def gaps_in(conversation: Conversation) -> Gaps:
    """Reasoning plays no part in a fingerprint, since it is what clients drop. Nothing stands between text parts."""
    so_far = hashlib.sha256()
    gaps: list[tuple[int, str]] = []
    for at, message in enumerate(conversation.messages):
        if message.calls and not message.reasoning:
            gaps.append((at, so_far.hexdigest()))
        calls = [(call.id, call.name, call.arguments) for call in message.calls]
        so_far.update(dumps([message.role, message.text, message.call_id, calls]))
    keys = {}
    for at, history in reversed(gaps[-_MAX_RESTORED:]):
        call = conversation.messages[at].calls[0]
        keys[at] = key_of_call(history, call.id, call.name, call.arguments)
    return Gaps(keys, so_far.hexdigest())


def without_ids(conversation: Conversation) -> Conversation:
    """For a format whose clients may leave out the ids of calls, or make up their own."""
    messages = (
        replace(message, call_id="", calls=tuple(replace(call, id="") for call in message.calls))
        for message in conversation.messages
    )
    return replace(conversation, messages=tuple(messages))


def key_of_call(history: str, id: str, name: str, arguments: str) -> Key:
    """An id alone would not do: some engines reuse them, and clients may share a key."""
    return Key("reasoning", hashlib.sha256(dumps([history, id, name, _by_value(arguments)])).hexdigest())


def restore(messages: tuple[Message, ...], reasoning: Mapping[int, str]) -> tuple[Message, ...]:
    if not reasoning:
        return messages
    return tuple(
        replace(message, reasoning=reasoning[at]) if at in reasoning and not message.reasoning else message
        for at, message in enumerate(messages)
    )


def _by_value(arguments: str) -> str:
    """Clients parse arguments and write them again: in another order, with other spaces, and 1.0 as 1."""
    try:
        return json.dumps(json.loads(arguments, parse_int=float), sort_keys=True)
    except (ValueError, RecursionError):
        return arguments
