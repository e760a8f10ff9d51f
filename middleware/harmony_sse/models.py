"""Reads an answer from /v1/models: each model's engine, its context, and every name that it goes by."""

from __future__ import annotations

from dataclasses import dataclass

from .base.codec import Json, as_count, as_object, as_objects, as_text
from .engines import GENERIC, OLLAMA, Engine, engine_signed

DEFAULT_CONTEXT = 131_072  # both gpt-oss models
_MAX_ALIASES = 64  # of one model
_DEFAULT_TAG = ":latest"
_DEFAULT_NAMESPACE = "library"


@dataclass(frozen=True, slots=True)
class Model:
    """What is known about one model of the upstream."""

    engine: Engine = GENERIC
    names: tuple[str, ...] = ()  # its own, and those of the model that it stands for or adapts
    context: int = DEFAULT_CONTEXT


def models_in(listing: Json, named: Engine | None = None) -> dict[str, Model]:
    """The models by each name that a request may use."""
    cards = {as_text(card.get("id")): card for card in as_objects(listing.get("data"))}
    if named is None and all(map(_is_signed_with_its_namespace, cards.values())):
        named = OLLAMA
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


def _is_signed_with_its_namespace(card: Json) -> bool:
    """Ollama has no signature of its own. Its names are [host/][namespace/]model:tag."""
    *path, model = as_text(card.get("id")).split("/")
    namespace = path[-1] if path else _DEFAULT_NAMESPACE
    return ":" in model and card.get("owned_by") == namespace


def _context(card: Json) -> int | None:
    sizes = (card.get("max_model_len"), card.get("context_window"), as_object(card.get("meta")).get("n_ctx"))
    return next(filter(None, map(as_count, sizes)), None)
