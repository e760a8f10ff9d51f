"""The context that an engine really gives a model, and whether that is enough for an agent."""

from __future__ import annotations

from ..base.codec import as_objects
from ..engines import OLLAMA_GENERATE, Engine
from ..upstream.discovery import context_in
from .probe import Connection

FOR_AGENTS = 32_768  # tokens; a coding agent's first request alone can have 11,500


async def context_of(upstream: Connection, engine: Engine, model: str, *, may_load: bool = False) -> int | None:
    """Ollama tells it only of a model that is loaded. That is done here only where it can push out no other."""
    _, answer = await upstream.ask(engine.context_route)
    if may_load and "models" in answer and not as_objects(answer["models"]):
        await upstream.call(upstream.relay, OLLAMA_GENERATE, {"model": model})
        _, answer = await upstream.ask(engine.context_route)
    return context_in(answer, model)


def about_context(context: int | None, engine: Engine) -> str:
    if context is None:
        return f"not known, as {engine.context_route} does not give it now"
    if context >= FOR_AGENTS:
        return f"{context} tokens"
    return f"{context} tokens, which is too small for agents: raise it to {FOR_AGENTS} with {engine.context_setting}"
