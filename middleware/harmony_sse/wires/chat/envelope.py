"""What stays the same through one chat response: its envelope, and its field for reasoning."""

from __future__ import annotations

import os
import time

from ...base.codec import Json, as_text
from ...pipeline.parts import Setup
from .history import REASONING_KEYS


class Envelope:
    """The fields that every chunk and message must have. They come from the first, or are made up."""

    __slots__ = ("_kind", "_model", "fields", "id")

    def __init__(self, kind: str, model: str) -> None:
        self.fields: Json = {}
        self.id = ""
        self._kind = kind
        self._model = model

    def learn(self, payload: Json) -> None:
        if self.fields:
            return
        self.id = as_text(payload.get("id")) or f"chatcmpl-{os.urandom(12).hex()}"
        self.fields = {
            "id": self.id,
            "object": self._kind,
            "created": payload.get("created") or int(time.time()),
            "model": payload.get("model") or self._model or "unknown",
        }

    def is_on(self, payload: Json) -> bool:
        if payload.get("id") != self.id or payload.get("object") != self._kind:
            return False
        return "created" in payload and bool(payload.get("model"))


class ReasoningField:
    """The forced one, else the first that the engine used, else its usual one."""

    __slots__ = ("_name", "_usual")

    def __init__(self, setup: Setup) -> None:
        forced = setup.options.reasoning_field
        self._name = None if forced == "auto" else forced
        self._usual = setup.model.engine.reasoning_field

    def accepts(self, name: str) -> bool:
        """The first name that is offered is taken."""
        self._name = self._name or name
        return self._name == name

    def holding(self, text: str) -> Json:
        name = self._name = self._name or self._usual
        return dict.fromkeys(REASONING_KEYS if name == "both" else (name,), text)
