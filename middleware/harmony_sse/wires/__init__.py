"""The wire formats that clients speak. Each is a folder, and a row below."""

from . import chat, messages, responses
from .wire import Wire

WIRES: list[Wire] = [
    chat.WIRE,
    chat.INVOCATIONS,
    responses.WIRE,
    messages.WIRE,
    messages.COUNT_TOKENS,
]


def wire_for(path: str) -> Wire | None:
    for wire in WIRES:
        if path.endswith(f"/{wire.route}"):
            return wire
    return None
