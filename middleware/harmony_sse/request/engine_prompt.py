"""Reads the prompt that the upstream has made of a request. It holds what a template or a gateway has decided."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence

from ..harmony.markers import ID_OF, START
from ..harmony.read.tokens import TURN_START, Vocabulary
from .conversation import Messages

_INSTRUCTING_ROLES = (b"system", b"developer")
# As gpt-oss's own template declares a tool, and as one does that writes them as JSON.
_AS_A_TYPE = re.compile(rb"\ntype (\S+) = \(")
_AS_JSON = re.compile(rb'"name": ?"([^"\\]+)"')
_MAX_ADDED_TOOLS = 128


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
    text = vocabulary.spell(prompt[: _end_of_instructions(prompt, vocabulary)])
    _, has_namespace, types = text.partition(b"namespace functions {")
    if has_namespace:
        names = _AS_A_TYPE.findall(types)
        as_the_client_would = b"type %b "
    else:
        names = _AS_JSON.findall(text) if b'"function"' in text else []
        as_the_client_would = b'\\"%b\\"'
    others = [name for name in names if name.decode(errors="replace") not in declared][:_MAX_ADDED_TOOLS]
    return {name.decode(errors="replace") for name in others if as_the_client_would % name not in body}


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
