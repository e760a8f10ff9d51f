"""A tool call while it is being written, and while it waits as a turn's fallback."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import Any

from ..base.codec import dumps, loads
from ..base.errors import LimitExceeded
from .quotes import JsonScanner
from .tools import is_complete


def new_call_id() -> str:
    return f"call_{os.urandom(12).hex()}"


class Call:
    def __init__(self, name: str, id: str = "", extra: dict[str, Any] | None = None, *, parsed: bool = False) -> None:
        self.name = name
        self.id = id
        self.extra = extra  # fields that the engine put on it
        self.parsed = parsed  # by the engine, and not here
        self.index: int | None = None  # set once some of it has gone out
        self.is_held = False  # for the contract's sake
        self._is_prompted = False  # its header stood in a resume's prompt
        self._data = bytearray()
        self._sent = 0  # characters
        self._scanner = JsonScanner()
        self._scanned = 0  # bytes

    @property
    def arguments(self) -> str:
        return self._data.decode(errors="surrogatepass")

    @property
    def size(self) -> int:
        return len(self._data)

    @property
    def has_gone_out(self) -> bool:
        return self.index is not None

    @property
    def is_only_prompted(self) -> bool:
        """Whether the model has written none of it."""
        return self._is_prompted and not self._data.strip()

    @property
    def is_complete(self) -> bool:
        """Whether the arguments are a whole JSON value."""
        return is_complete(self.arguments)

    @property
    def is_json(self) -> bool:
        """No arguments count as JSON, since they become `{}`."""
        return not self._data.strip() or self.is_complete

    @property
    def is_prose(self) -> bool:
        """Whether more text could not make the arguments an object or a list."""
        return bytes(self._data.lstrip()[:1]) not in (b"", b"{", b"[")

    @property
    def has_closed_brackets(self) -> bool:
        """A cheap sign that the arguments may be complete."""
        return self._scan().value_end is not None

    @property
    def is_in_string(self) -> bool:
        return self._scan().open

    @property
    def fingerprint(self) -> int:
        """Engines respace arguments, so they count by their value where they have one."""
        data = bytes(self._data)
        with suppress(ValueError, LimitExceeded):
            data = dumps(loads(data))
        return hash((self.name, data))

    def hold(self) -> None:
        self.is_held = True

    def note_prompted(self) -> None:
        self._is_prompted = True

    def rename(self, name: str) -> None:
        self.name = name

    def identify(self, id: str) -> None:
        self.id = self.id or id

    def extend(self, text: str) -> None:
        self._data += text.encode(errors="surrogatepass")

    def remove_suffix(self, text: str) -> None:
        self._data = self._data.removesuffix(text.encode(errors="surrogatepass"))
        self._scanner = JsonScanner()
        self._scanned = 0

    def go_out(self, index: int, id: str) -> None:
        self.index = index
        self.id = id

    def take_ready(self, latest: str) -> str:
        """The arguments that can go out now that `latest` has been added."""
        unsent = latest if self._sent else self.arguments
        value_end = self._scan().value_end
        if value_end is not None:
            # What follows a complete value waits, as stray brackets there are dropped.
            unsent = unsent[: max(value_end - self._sent, 0)]
        self._sent += len(unsent)
        return unsent

    def take_rest(self, mended: str) -> str:
        """All of the mended arguments that has not gone out."""
        rest = mended[self._sent :]
        self._sent += len(rest)
        return rest

    def _scan(self) -> JsonScanner:
        self._scanner.scan(self._data[self._scanned :].decode(errors="surrogatepass"))
        self._scanned = len(self._data)
        return self._scanner


# A call that breaks the contract, or is none but that the engine parsed; or arguments that lost their recipient.
Item = Call | str


class Fallback:
    """Output that is most likely a mistake, and goes out as written only if nothing better comes."""

    def __init__(self) -> None:
        self.items: list[Item] = []
        self.unsaid: list[str] = []  # their text, which becomes reasoning as soon as anything else goes out
        self._is_old = False  # the items are from an earlier generation

    @property
    def calls(self) -> list[Call]:
        return [item for item in self.items if isinstance(item, Call)]

    def add(self, item: Item, text: str) -> None:
        if self._is_old:
            self.clear()  # two generations' calls must not both run
        self.items.append(item)
        if text:
            self.unsaid.append(text)

    def take_unsaid(self) -> list[str]:
        texts = self.unsaid
        self.unsaid = []
        return texts

    def take(self) -> list[Item]:
        items = self.items
        self.unsaid = []
        self.clear()
        return items

    def drop_arguments(self) -> bool:
        """Those that have just lost their recipient are never the answer. Returns whether there were any."""
        has_some = not self._is_old and any(isinstance(item, str) for item in self.items)
        if has_some:
            self.clear()
        return has_some

    def clear(self) -> None:
        self.items = []
        self._is_old = False

    def next_generation(self) -> None:
        self._is_old = True

    def generation_failed(self) -> None:
        """What a generation wrote before an error may not be all that it meant to. A held call was whole."""
        if not self._is_old:
            self.items = [call for call in self.calls if call.is_held]
