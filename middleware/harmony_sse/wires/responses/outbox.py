"""Keeps the upstream's order, although some events wait and items may overlap."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

Action = Callable[[], bytes]

_MAX_WAITING = 4096  # events; past it the item that holds them up is rewritten, which needs none of its own


class Slot:
    """One place in the order."""

    __slots__ = ("_action", "_hurry")

    def __init__(self, hurry: Callable[[], None] | None = None) -> None:
        """`hurry` has the slot decided at once."""
        self._hurry = hurry
        self._action: Action | None = None

    @property
    def is_decided(self) -> bool:
        return self._action is not None

    def decide(self, action: Action = bytes) -> None:
        self._action = action
        self._hurry = None

    def hurry(self) -> None:
        if self._hurry:
            self._hurry()

    def run(self) -> bytes:
        return self._action() if self._action else b""


class Outbox:
    def __init__(self) -> None:
        self._slots: deque[Slot] = deque()

    @property
    def is_empty(self) -> bool:
        return not self._slots

    def reserve(self, hurry: Callable[[], None]) -> Slot:
        self._slots.append(Slot(hurry))
        return self._slots[-1]

    def then(self, action: Action) -> None:
        self._slots.append(Slot())
        self._slots[-1].decide(action)

    def drain(self) -> bytes:
        slots = self._slots
        out = []
        while slots:
            if len(slots) > _MAX_WAITING:
                slots[0].hurry()
            if not slots[0].is_decided:
                break
            out.append(slots.popleft().run())
        return b"".join(out)
