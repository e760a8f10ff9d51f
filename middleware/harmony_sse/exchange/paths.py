"""Which wire format a path is for, and what else a path can say."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from ..wires import chat, wire_for
from ..wires.wire import Wire

_AZURE = re.compile(r"/openai/deployments/([^/]+)/")


def wire_at(path: str, patterns: Sequence[str]) -> Wire | None:
    """`patterns` are the operator's other paths for chat."""
    if wire := wire_for(path):
        return wire
    if path.endswith("/") and (wire := wire_for(path[:-1])):
        return wire._replace(route=f"{wire.route}/")
    if any(fnmatchcase(path.lower(), pattern) for pattern in patterns):
        return chat.INVOCATIONS._replace(route=path[1:])
    return None


def deployment_in(path: str) -> str:
    """Azure names the model there, and not always in the request."""
    found = _AZURE.search(path)
    return found[1] if found else ""
