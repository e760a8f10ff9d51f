"""Reads the prompt that the upstream has made of a request. It holds what a template or a gateway has decided."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..harmony.markers import ID_OF, START
from ..harmony.read.tokens import TURN_START, Vocabulary
from .conversation import Message, Messages

_INSTRUCTING_ROLES = (b"system", b"developer")
# As gpt-oss's own template declares a tool, and as one does that writes them as JSON.
_AS_A_TYPE = re.compile(rb"\ntype (\S+) = \(")
_AS_JSON = re.compile(rb'"name": ?"([^"\\]+)"')
_MAX_ADDED_TOOLS = 128
_SAMPLE = 64  # characters, from each end of a text
_MAX_MISSES = 8  # each costs a search of the whole prompt
_SURROGATE = re.compile("[\ud800-\udfff]")  # half a character, which Go replaces


def after_last_user(messages: Messages) -> Messages:
    """The calls and results that the model is in the middle of. None where no user has spoken."""
    last = max((at for at, message in enumerate(messages) if message.role == "user"), default=len(messages))
    return messages[last + 1 :]


def up_to_last_user(prompt: Sequence[int], messages: Messages, vocabulary: Vocabulary) -> Sequence[int] | None:
    """The prompt as it would be if the messages ended there.

    None where the upstream has had a hand in what follows, as a gateway has that redacts a tool's result.
    """
    later = after_last_user(messages)
    user = messages[-len(later) - 1]
    starts = [at for at, token in enumerate(prompt[:-1]) if token == ID_OF[START]]
    roles = [vocabulary.bytes_of[prompt[at + 1]] for at in starts]
    if b"user" not in roles or any("<|" in message.text + message.reasoning for message in (user, *later)):
        return None  # templates make real markers of spelled ones, so the roles would prove nothing
    first = len(roles) - roles[::-1].index(b"user")
    if first == len(roles) or not set(roles[first:]) <= {b"assistant", b"functions"}:
        return None
    rest = vocabulary.spell(prompt[starts[first] :]).decode(errors="replace")
    if not all(_holds(rest, message.text) for message in later if message.role != "assistant"):
        return None
    return [*prompt[: starts[first]], *TURN_START]


def added_tools(prompt: Sequence[int], vocabulary: Vocabulary, declared: frozenset[str], body: bytes) -> set[str]:
    """Those that the prompt offers the model, and of which the client's request, `body`, knows nothing."""
    text = vocabulary.decode(prompt[: _end_of_instructions(prompt, vocabulary)])
    _, has_namespace, types = text.partition(b"namespace functions {")
    if has_namespace:
        names = _AS_A_TYPE.findall(types)
        as_the_client_would = b"type %b "
    else:
        names = _AS_JSON.findall(text) if b'"function"' in text else []
        as_the_client_would = b'\\"%b\\"'
    others = [name for name in names if name.decode(errors="replace") not in declared][:_MAX_ADDED_TOOLS]
    return {name.decode(errors="replace") for name in others if as_the_client_would % name not in body}


class Kept(NamedTuple):
    """What an engine that drops old messages has left in its prompt."""

    lacks_some: bool
    lacks_the_task: bool  # the last user message
    may_be_cut: bool  # nothing more could be dropped, and the last message stays even if it does not fit


def kept_in(prompt: str, messages: Messages) -> Kept:
    """It goes by what users have said and been answered, as every template shows that as it is.

    The oldest go first. So while the first is there, one that is missing was changed, say by a gateway.
    """
    spoken = [message for message in messages if message.role not in ("system", "developer")]
    starts = {role: prompt.find(f"{START}{role}") if START in prompt else 0 for role in ("user", "assistant")}
    end = len(prompt)
    misses = 0  # running
    has_a_user = f"{START}user" in prompt
    for message in reversed(spoken):
        if message.role not in starts or message.calls:
            continue
        at = _start_of(message, prompt, starts[message.role], end)
        misses = misses + 1 if at < 0 else 0
        end = end if at < 0 else at
        has_a_user |= message.role == "user" and at >= 0
        if misses > _MAX_MISSES:
            break
    lacks_some = misses > 0 and len(spoken) > 1
    has_a_task = any(message.role == "user" for message in spoken)
    return Kept(lacks_some, lacks_some and has_a_task and not has_a_user, lacks_some or len(spoken) == 1)


def _start_of(message: Message, prompt: str, start: int, end: int) -> int:
    """Of its last place between those two. -1 where it has none."""
    texts = (text.strip() for text in reversed(message.parts or (message.text,)))
    for text in filter(None, texts):
        for sample in filter(None, (text[_SAMPLE:][-_SAMPLE:], text[:_SAMPLE])):
            end = prompt.rfind(_SURROGATE.sub("\ufffd", sample), start, end) if min(start, end) >= 0 else -1
    return end


def _end_of_instructions(prompt: Sequence[int], vocabulary: Vocabulary) -> int:
    at = -1
    try:
        while True:
            at = prompt.index(ID_OF[START], at + 1)
            if vocabulary.bytes_of[prompt[at + 1]] not in _INSTRUCTING_ROLES:
                return at
    except (ValueError, IndexError):
        return len(prompt)


def _holds(rendered: str, text: str) -> bool:
    """gpt-oss's own template writes a result as a JSON string, and some engines escape HTML there."""
    as_json = json.dumps(text, ensure_ascii=False)
    for_html = as_json.translate({ord(char): f"\\u{ord(char):04x}" for char in "<>&'"})
    return text in rendered or as_json in rendered or for_html in rendered
