"""The size of a prompt that is shown as text: for usage after a cancel, and where an engine would cut it silently."""

from __future__ import annotations

from time import monotonic

from ..background import in_thread
from ..base.errors import TOO_LONG, Failure, OwnFailure
from ..request.prompt import size_of
from ..request.upstream_request import ShownPrompt, UpstreamRequest
from ..upstream.discovery import MAX_WAIT, real_context
from .request import ClientRequest

_DROPPED = "{engine.name} dropped old messages from a chat to fit its context; raise that with {engine.context_setting}"
_SURE_TO_FIT = 512  # bytes


async def checked_and_counted(request: ClientRequest, question: UpstreamRequest, shown: ShownPrompt) -> ShownPrompt:
    """For a prompt that was shown as text. Raises OwnFailure where the client has to be told that it is too long."""
    if request.model.engine.cuts_prompt:
        await _check(request, question, shown.text)
    if not request.plan.routing.needs_prompt_size:
        return shown
    return shown._replace(size=await _count(request, shown.text) or 0)


async def too_long(request: ClientRequest) -> OwnFailure:
    return _too_long(request, await _context(request))


async def _check(request: ClientRequest, question: UpstreamRequest, prompt: str) -> None:
    kept = await in_thread(request.plan.kept_in, prompt, question)
    most = len(prompt.encode(errors="replace"))  # tokens
    may_be_cut = kept.has_only_the_last and most > _SURE_TO_FIT
    context = await _context(request) if kept.lacks_some or may_be_cut else None
    if context is None:
        return
    # Text can also be missing because a gateway has redacted it.
    has_dropped = kept.lacks_some and most + len(request.plan.body) > context
    if has_dropped and (kept.lacks_the_task or request.reply.parts.is_bridged):
        raise _too_long(request, context)
    if may_be_cut and most > context and await _is_over(request, prompt, context):
        raise _too_long(request, context)
    if has_dropped:
        reporter = request.shared.reporter
        reporter.count_unprotected("dropped_messages")
        reporter.warn_once(_DROPPED.format(engine=request.model.engine))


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
