"""What the wrapped app serves under each path prefix: its engines, and its models' aliases."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial
from time import monotonic

import anyio
from starlette.types import ASGIApp, Scope

from ..apis.api import Api
from ..background import Background
from ..base.codec import Json, as_count, as_object, as_objects, as_text, load_object
from ..engines import (
    DEFAULT_CONTEXT,
    ENGINES,
    GENERIC,
    GPT_OSS_FAMILIES,
    Engine,
    Model,
    engine_of_listing,
    engine_signed,
)
from ..request.refusals import NO_SUCH_ROUTE
from ..settings import Settings
from ..telemetry.reporter import Reporter
from .calls import as_get, fetch, sibling

MAX_WAIT = 2.0  # seconds, for the look-up and the vocabulary together
_QUICK = 0.25  # a look-up that fails more slowly than this is not waited for again
LOOK_UP_SECONDS = 10.0
_REFRESH_SECONDS = 300.0
_MAX_LIST_BYTES = 16 << 20
_MAX_MODELS = 1 << 16  # under one prefix
_MAX_PREFIXES = 256
_MAX_ALIASES = 64  # of one model
_DEFAULT_TAG = ":latest"


class Discovery:
    def __init__(self, app: ASGIApp, settings: Settings, reporter: Reporter) -> None:
        self._app = app
        self._reporter = reporter
        self._named = ENGINES.get(settings.engine)
        self._listings: dict[str, _Listing] = {}

    async def model(self, name: str, scope: Scope, api: Api, deadline: float) -> Model:
        if self._named is GENERIC:
            return Model()
        listing = self._listing(api.prefix_of(scope["path"]))
        if listing.is_stale:
            await listing.refresh(self._app, _models_scope(scope, api), deadline)
        return listing.model(name).by_name(name)

    def _listing(self, prefix: str) -> _Listing:
        if prefix not in self._listings:
            if len(self._listings) >= _MAX_PREFIXES:
                # Clients can make up prefixes, and those must not push out one that has models.
                del self._listings[min(self._listings, key=lambda known: self._listings[known].has_models)]
            self._listings[prefix] = _Listing(prefix, self._named, self._reporter)
        return self._listings[prefix]


class _Listing:
    """The answer of one `models` route. A failed look-up never replaces what a good one found."""

    def __init__(self, prefix: str, named: Engine | None, reporter: Reporter) -> None:
        self._prefix = prefix
        self._named = named
        self._reporter = reporter
        self._models: dict[str, Model] = {}
        self._unlisted = Model(named or GENERIC)
        self._stale_at = 0.0  # it stays 0 until there is an answer
        self._looking: anyio.Event | None = None
        self._is_worth_waiting_for = True

    @property
    def has_models(self) -> bool:
        return bool(self._models)

    @property
    def is_stale(self) -> bool:
        return monotonic() >= self._stale_at

    def model(self, name: str) -> Model:
        if not name and self._unlisted.engine is not GENERIC:
            return next(iter(self._models.values()), self._unlisted)  # an engine serves its first by default
        return self._models.get(name, self._unlisted)

    async def refresh(self, app: ASGIApp, scope: Scope, deadline: float) -> None:
        """Only the first requests wait for it."""
        if self._stale_at or not self._is_worth_waiting_for:
            if not self._looking:
                self._begin_look_up(app, scope)
            return
        with anyio.move_on_after(deadline - monotonic()) as timer:
            if self._looking:
                await self._looking.wait()
            # Another client's look-up may have been refused where this client's will not be.
            if self.is_stale:
                finished = self._begin_look_up(app, scope)
                if self._is_worth_waiting_for:
                    await finished.wait()
        if timer.cancelled_caught:
            self._is_worth_waiting_for = False

    def _begin_look_up(self, app: ASGIApp, scope: Scope) -> anyio.Event:
        self._looking = anyio.Event()
        Background(partial(self._look_up, app, scope, self._looking))
        return self._looking

    async def _look_up(self, app: ASGIApp, scope: Scope, finished: anyio.Event) -> None:
        began = monotonic()
        status = 500
        try:
            with anyio.move_on_after(LOOK_UP_SECONDS):
                status, body = await fetch(app, scope, b"", _MAX_LIST_BYTES)
                self._learn(status, body)
        except Exception:  # a failed look-up never fails a request
            pass
        finally:
            if status >= 500 and monotonic() - began >= _QUICK:
                self._is_worth_waiting_for = False
            if self._looking is finished:
                self._looking = None
            finished.set()

    def _learn(self, status: int, body: bytes) -> None:
        listing = (load_object(body) or {}) if status == 200 else {}
        models = models_in(listing, self._named)
        is_not_up_yet = "data" in listing and not models
        if status not in (200, *NO_SUCH_ROUTE) or is_not_up_yet:
            return  # that, or a wrong key, says nothing lasting
        self._stale_at = monotonic() + _REFRESH_SECONDS
        if models:
            self._add(models)

    def _add(self, models: dict[str, Model]) -> None:
        """A gateway lists only what one key may use, so the models of earlier answers stay."""
        before = self._engines()
        self._models = (self._models | models) if len(self._models) < _MAX_MODELS else models
        engines = {model.engine.name for model in models.values()}
        if len(engines) == 1:  # llama.cpp serves its one model under any name
            self._unlisted = replace(next(iter(models.values())), names=())
        else:
            self._unlisted = Model(self._named or GENERIC)
        if not before:
            self._reporter.note("the engine at %s is %s", self._prefix, self._engines())
        elif before != self._engines():
            self._reporter.change("the engine at %s is now %s", self._prefix, self._engines())

    def _engines(self) -> str:
        return "/".join(sorted({model.engine.name for model in self._models.values()}))


async def status_of_listing(app: ASGIApp, scope: Scope, api: Api) -> int:
    """What the upstream says to this client's credentials. 0 where it says nothing in time."""
    with anyio.move_on_after(MAX_WAIT), suppress(Exception):
        status, _ = await fetch(app, _models_scope(scope, api), b"", _MAX_LIST_BYTES)
        return status
    return 0


def _models_scope(scope: Scope, api: Api) -> Scope:
    return as_get(sibling(scope, api, "models"))


async def real_context(app: ASGIApp, scope: Scope, name: str) -> int | None:
    """`scope` is for the engine's `context_route`. None where it does not tell."""
    with anyio.move_on_after(MAX_WAIT), suppress(Exception):
        _, body = await fetch(app, as_get(scope), b"", _MAX_LIST_BYTES)
        return context_in(load_object(body) or {}, name)
    return None


def context_in(answer: Json, name: str) -> int | None:
    """llama.cpp tells that of one slot, and Ollama that of each model that it has loaded."""
    loaded = as_objects(answer.get("models"))
    names = (name.lower(), name.lower() + _DEFAULT_TAG)
    named = [model for model in loaded if as_text(model.get("name")).lower() in names]
    # Tags of the same weights share a runner, which is listed under the one that has loaded it.
    of_its_kind = [model for model in loaded if as_object(model.get("details")).get("family") in GPT_OSS_FAMILIES]
    found = named or of_its_kind
    if len(found) == 1:
        return as_count(found[0].get("context_length")) or None
    return as_count(as_object(answer.get("default_generation_settings")).get("n_ctx")) or None


def models_in(listing: Json, named: Engine | None = None) -> dict[str, Model]:
    """The models by each name that a request may use."""
    cards = {as_text(card.get("id")): card for card in as_objects(listing.get("data"))}
    named = named or engine_of_listing(cards.values())
    models = {name: _model(card, cards, named) for name, card in cards.items()}
    for name, card in cards.items():
        for alias in _aliases(card):
            models.setdefault(alias, models[name])
    return models


def _model(card: Json, cards: dict[str, Json], named: Engine | None) -> Model:
    parent_name = as_text(card.get("parent"))  # a LoRA adapter's base model
    parent = cards.get(parent_name, {}) if parent_name else {}
    return Model(
        engine=named or engine_signed(card.get("owned_by")),
        names=tuple(filter(None, [*_names(card), parent_name, *_names(parent)])),
        context=_context(card) or _context(parent) or DEFAULT_CONTEXT,
    )


def _names(card: Json) -> list[str]:
    return [as_text(card.get("id")), as_text(card.get("root")), *_aliases(card)]


def _aliases(card: Json) -> list[str]:
    listed = card.get("aliases")
    aliases = [as_text(alias) for alias in listed[:_MAX_ALIASES]] if isinstance(listed, list) else []
    name = as_text(card.get("id"))
    if name.endswith(_DEFAULT_TAG):
        aliases.append(name.removesuffix(_DEFAULT_TAG))
    return list(filter(None, aliases))


def _context(card: Json) -> int | None:
    sizes = (card.get("max_model_len"), card.get("context_window"), as_object(card.get("meta")).get("n_ctx"))
    return next(filter(None, map(as_count, sizes)), None)
