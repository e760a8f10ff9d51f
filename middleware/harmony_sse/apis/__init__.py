"""The APIs that clients speak. Each is a folder, and a row below."""

from __future__ import annotations

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from . import chat, messages, ollama, responses
from .api import Api

APIS: list[Api] = [
    chat.API,
    chat.INVOCATIONS,
    responses.API,
    messages.API,
    messages.COUNT_TOKENS,
    ollama.API,
    ollama.GENERATE,
]
_AZURE = re.compile(r"/openai/deployments/([^/]+)/")


def api_for(path: str) -> Api | None:
    for api in APIS:
        if path.endswith(f"/{api.route}"):
            return api
    return None


def api_at(path: str, patterns: Sequence[str]) -> Api | None:
    """`patterns` are the operator's other paths for chat."""
    if api := api_for(path):
        return api
    if path.endswith("/") and (api := api_for(path[:-1])):
        return api._replace(route=f"{api.route}/")
    if any(fnmatchcase(path.lower(), pattern) for pattern in patterns):
        return chat.INVOCATIONS._replace(route=path[1:])
    return None


def deployment_in(path: str) -> str:
    """Azure names the model there, and not always in the request."""
    found = _AZURE.search(path)
    return found[1] if found else ""
