"""Whether a prompt fits an engine that would cut it silently. That may take counting it, which usage can use too."""

from __future__ import annotations

from time import monotonic
from typing import NamedTuple

from ..background import in_thread
from ..base.errors import TOO_LONG, Failure, OwnFailure
from ..request.prompt import size_of
from ..request.upstream_request import ShownPrompt, UpstreamRequest
from ..upstream.discovery import MAX_WAIT, real_context
from .request import ClientRequest

_DROPPED = "{engine.name} dropped old messages from a chat to fit its context; raise that with {engine.context_setting}"
_SURE_TO_FIT = 512  # tokens


class Loss(NamedTuple):
    """What the engine would leave out of a prompt."""

    is_allowed: bool  # only old messages of a chat, as it drops them alone
    context: int | None


async def loss_in(request: ClientRequest, question: UpstreamRequest, prompt: str) -> Loss | None:
    if not request.model.engine.cuts_prompt:
        return None
    kept = await in_thread(request.plan.kept_in, prompt, question)
    max_tokens = len(prompt.encode(errors="replace"))  # each takes a byte at least
    may_be_cut = kept.may_be_cut and max_tokens > _SURE_TO_FIT
    if not (kept.lacks_some or may_be_cut):
        return None
    context = await _context(request)
    # Text can also be missing because a gateway has redacted it.
    has_dropped = kept.lacks_some and max_tokens + len(request.plan.body) > (context or _SURE_TO_FIT)
    if has_dropped and (kept.lacks_the_task or request.reply.parts.is_bridged):
        return Loss(False, context)
    if context and may_be_cut and max_tokens > context and await _is_over(request, prompt, context):
        return Loss(False, context)
    return Loss(True, context) if has_dropped else None


def accept(request: ClientRequest, loss: Loss) -> None:
    """Raises OwnFailure where the client has to be told that its prompt is too long."""
    if not loss.is_allowed:
        raise _too_long(request, loss.context)
    reporter = request.shared.reporter
    reporter.count_unprotected("dropped_messages")
    reporter.warn_once(_DROPPED.format(engine=request.model.engine))


async def with_size(request: ClientRequest, shown: ShownPrompt) -> ShownPrompt:
    if not request.plan.routing.needs_prompt_size:
        return shown
    return shown._replace(size=await _count(request, shown.text) or 0)


async def too_long(request: ClientRequest) -> OwnFailure:
    return _too_long(request, await _context(request))


async def _is_over(request: ClientRequest, prompt: str, context: int) -> bool:
    """Each word takes a token at least, which often decides it with no vocabulary."""
    return len(prompt.split(maxsplit=context)) > context or (await _count(request, prompt) or 0) > context


async def _count(request: ClientRequest, prompt: str) -> int | None:
    library = await request.shared.libraries.any_library(monotonic() + MAX_WAIT, "prompts are not counted here")
    return await in_thread(size_of, prompt, library.vocabulary) if library else None


async def _context(request: ClientRequest) -> int | None:
    scope = request.scopes.beside(request.model.engine.context_route)
    return await real_context(request.shared.app, scope, request.model_name)


def _too_long(request: ClientRequest, context: int | None) -> OwnFailure:
    engine = request.model.engine
    limit = f"maximum context length is {context} tokens" if context else "context length is too small"
    message = (
        f"This model's {limit} on {engine.name}, which would drop part of this prompt without a word. "
        f"Shorten the conversation, or raise the limit with {engine.context_setting}."
    )
    return OwnFailure(Failure(message, TOO_LONG, 400))
