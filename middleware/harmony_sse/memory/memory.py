"""Entries by their owner and key. A store that fails costs entries, and never a request.

The stored format: the store's key is "harmony-sse:" and the SHA-256 of the JSON list of the path prefix, the
credentials, the kind and the name. Its value is the JSON object {"version": 1, "entry": …}.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import NamedTuple

from ..background import Background, in_thread
from ..base.codec import Json, as_object, as_text, dumps, load_object
from ..base.errors import LimitExceeded
from ..base.http import CREDENTIALS, Headers, header
from ..request.recall import Gaps, Key, Notes, Recalled
from ..settings import Settings
from ..telemetry.reporter import Reporter
from .stores import LocalStore, RedisStore, Store, Unavailable

VERSION = 1
MAX_RECALLED_BYTES = 16 << 20  # for one request
_BATCH = 64  # keys
_LARGE = 256 << 10  # bytes that are parsed in a thread
_PAUSE_SECONDS = 5.0  # for which a slow store is waited for only where a request cannot do without it

Owner = tuple[str, ...]


class Memory:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._store: Store
        if settings.memory == "local":
            self._store = LocalStore(settings.memory_seconds, settings.max_memory_bytes)
        else:
            self._store = RedisStore(settings.memory, settings.memory_seconds)
        self._max_entry_bytes = settings.max_entry_bytes
        self._reporter = reporter
        self._is_down = False
        self._paused_until = 0.0

    def of_client(self, prefix: str, headers: Headers) -> ClientMemory:
        return ClientMemory(self, (prefix, *(header(headers, name).decode("latin-1") for name in CREDENTIALS)))

    async def recall(self, owner: Owner, keys: Sequence[Key], *, is_needed: bool) -> dict[Key, Json | None]:
        """A key that the store could not be asked about is left out. So, unless they are needed, are too many."""
        recalled: dict[Key, Json | None] = {}
        if self._is_paused and not is_needed:
            return recalled
        room = MAX_RECALLED_BYTES
        for start in range(0, len(keys), _BATCH):
            batch = keys[start : start + _BATCH]
            values = await self._read([_address(owner, key) for key in batch])
            if values is None:
                break
            size = sum(len(value or b"") for value in values)
            room -= size
            if room < 0 and is_needed:
                raise LimitExceeded("what the request refers to", f"{MAX_RECALLED_BYTES >> 20} MiB")
            if room < 0:
                break
            entries = await in_thread(_entries_in, values) if size > _LARGE else _entries_in(values)
            recalled.update(zip(batch, entries, strict=True))
        return recalled

    async def keep(self, owner: Owner, entries: Mapping[Key, Json], *, is_needed: bool) -> bool:
        """Returns whether the store is known to have them all. A slow one is waited for only where they are needed."""
        values = {_address(owner, key): dumps({"version": VERSION, "entry": entry}) for key, entry in entries.items()}
        fitting = {address: value for address, value in values.items() if len(value) <= self._max_entry_bytes}
        if len(fitting) < len(values):
            self._reporter.warn_once(
                f"an entry was not remembered, as it is over max_entry_bytes={self._max_entry_bytes}"
            )
        if not fitting:
            return False
        if self._is_paused and not is_needed:
            Background(partial(self._write, fitting))
            return False
        return await self._write(fitting) and len(fitting) == len(values)

    @property
    def _is_paused(self) -> bool:
        return monotonic() < self._paused_until

    async def _read(self, addresses: list[str]) -> list[bytes | None] | None:
        try:
            values = await self._store.read(addresses)
        except Unavailable as error:
            self._note_down(error)
            return None
        self._note_up()
        return values

    async def _write(self, values: Mapping[str, bytes]) -> bool:
        try:
            has_all = await self._store.write(values)
        except Unavailable as error:
            self._note_down(error)
            return False
        self._note_up()
        return has_all

    def _note_down(self, error: Unavailable) -> None:
        if error.is_slow:
            self._paused_until = monotonic() + _PAUSE_SECONDS
        if not self._is_down:
            self._is_down = True
            self._reporter.change(f"the memory store fails ({error}), so requests are served without it")

    def _note_up(self) -> None:
        self._paused_until = 0.0
        if self._is_down:
            self._is_down = False
            self._reporter.change("the memory store works again")


def _address(owner: Owner, key: Key) -> str:
    return "harmony-sse:" + hashlib.sha256(dumps([*owner, *key])).hexdigest()


def _entries_in(values: list[bytes | None]) -> list[Json | None]:
    """An entry of a later release counts as missing."""
    records = [load_object(value or b"") or {} for value in values]
    return [as_object(record.get("entry")) or None if record.get("version") == VERSION else None for record in records]


class ClientMemory(NamedTuple):
    """The entries of one owner."""

    memory: Memory
    owner: Owner

    async def references(self, wanted: Callable[[Recalled], list[Key]]) -> Recalled:
        """What the request refers to, and then what those entries refer to."""
        recalled: dict[Key, Json | None] = {}
        while keys := [key for key in wanted(recalled) if key not in recalled]:
            found = await self.memory.recall(self.owner, keys, is_needed=True)
            recalled |= found
            if not found.keys() >= set(keys):
                break
        return recalled

    async def reasoning(self, gaps: Gaps) -> dict[int, str]:
        """By the place of the message that lacks it."""
        recalled = await self.memory.recall(self.owner, list(gaps.keys.values()), is_needed=False)
        texts = {at: as_text(as_object(recalled.get(key)).get("text")) for at, key in gaps.keys.items()}
        return {at: text for at, text in texts.items() if text}

    async def keep(self, notes: Notes | None) -> None:
        if notes and notes.entries and await self.memory.keep(self.owner, notes.entries, is_needed=notes.are_needed):
            notes.note_kept()
