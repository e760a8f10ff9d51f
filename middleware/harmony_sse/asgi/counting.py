"""Answers a request that only asks for its prompt's size."""

from __future__ import annotations

from starlette.types import ASGIApp, Scope

from ..apis import chat
from ..apis.api import Api, Context, NeedsRoute
from ..background import in_thread
from ..base.codec import Json
from ..base.errors import BadRequest, Failure, OwnFailure
from ..engines import Engine
from ..request.prompt import MAX_COUNTED, Library, Unrenderable, as_the_engine_reads, render_prompt
from ..request.refusals import Change
from ..upstream.discovery import status_of_listing

_UNAUTHORIZED = (401, 403)


async def count_tokens(
    app: ASGIApp, scope: Scope, api: Api, request: Json, engine: Engine, library: Library
) -> int | None:
    """None for a prompt that cannot be rendered here."""
    status = await status_of_listing(app, scope, api)  # no other request would show the key to the upstream
    if status in _UNAUTHORIZED:
        raise OwnFailure(Failure("the upstream refuses these credentials", "unauthorized", status))
    return await in_thread(_count, api, request, engine, library)


def _count(api: Api, request: Json, engine: Engine, library: Library) -> int | None:
    if api.bridge is None:
        return None
    try:
        fields = api.bridge.translate(request, Context(engine)).chat
    except NeedsRoute as needs:
        raise BadRequest(needs.field, "cannot be counted, as the model cannot read it") from None
    format = chat.NATIVE.request
    fields = format.with_change(fields, Change.EFFORT, frozenset(), engine) or fields
    conversation = as_the_engine_reads(format.read(fields), format.options(fields), engine)
    try:
        return len(render_prompt(conversation, engine, library, MAX_COUNTED))
    except Unrenderable:
        return None
