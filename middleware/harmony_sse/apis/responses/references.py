"""`item_reference` and `previous_response_id`, served from memory.

A response's entry has its own input and output, and the ids of the responses before it. So a conversation
takes room in proportion to its length. Of a response that the upstream's own route gave, only that fact is kept.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import Any, NamedTuple

from ...base.codec import Json, as_object, as_text
from ...base.errors import Failure, OwnFailure
from ...request.recall import Key, Notes, Recalled
from ..api import NeedsRoute

_NOTHING = {"type": "reasoning"}  # keeps the place of an item that is not known
_IS_UPSTREAMS = "is_upstreams"
_MAX_ID = 128  # characters of an id that are kept or quoted
_MAX_IDS = 10_000


class Kept(NamedTuple):
    """What is to be stored of a request, beside its output."""

    earlier: list[str]
    input: list[Any]

    def note(self, notes: Notes, id: str, output: list[Json]) -> None:
        for item in output:
            notes.add(Key("item", item["id"]), item)
        notes.add(Key("response", id), {"earlier": self.earlier, "items": [*self.input, *output]})


def note_as_the_upstreams(notes: Notes, id: str) -> None:
    notes.add(Key("response", id), {_IS_UPSTREAMS: True})


def keys_wanted(request: Json, recalled: Recalled) -> list[Key]:
    """Call again with what was found, as a response names those before it."""
    items = request.get("input")
    ids = map(_referred_to, items if isinstance(items, list) else ())
    previous = as_text(request.get("previous_response_id"))
    responses = [Key("response", id) for id in _chain(previous, recalled)]
    return [*responses, *(Key("item", id) for id in ids if id is not None)]


class References:
    """Looks up a request's references. One that is not known is reported last, as the upstream may have it."""

    def __init__(self, recalled: Recalled) -> None:
        self._recalled = recalled
        self._failure: Failure | None = None

    def earlier_ids(self, request: Json) -> list[str]:
        return _chain(request.get("previous_response_id", ""), self._recalled)

    def items_of(self, ids: list[str]) -> list[Any]:
        entries = (self._entry(Key("response", id), "previous_response_id") for id in ids)
        return [item for entry in entries if entry for item in entry["items"]]

    def resolved(self, item: Any, where: str) -> Any:
        id = _referred_to(item)
        return item if id is None else self._entry(Key("item", id), f"{where}.id") or _NOTHING

    def check(self) -> None:
        if self._failure:
            raise OwnFailure(self._failure)

    def _entry(self, key: Key, field: str) -> Json | None:
        entry = self._recalled.get(key)
        if entry and key.kind == "response" and entry.get(_IS_UPSTREAMS):
            raise NeedsRoute(field)
        if entry is not None or self._failure:
            return entry
        if key in self._recalled:
            problem = f"{field}: no {key.kind} {key.name[:_MAX_ID]!r} is known; it may have expired"
            self._failure = Failure(problem, "unknown_reference", 400, param=field)
        else:
            self._failure = Failure(
                f"{field}: the memory store does not answer", "memory_unavailable", 503, param=field
            )
        return None


def _chain(previous: str, recalled: Recalled) -> list[str]:
    if not previous:
        return []
    return [*as_object(recalled.get(Key("response", previous))).get("earlier", ()), previous]


def _referred_to(item: Any) -> str | None:
    """A reference may leave its type out."""
    fields = as_object(item)
    is_bare = fields.get("type") is None and "id" in fields and "role" not in fields
    return as_text(fields.get("id")) if is_bare or fields.get("type") == "item_reference" else None


class RenamedResponses:
    """A stream that was retried keeps the id that it announced, while the upstream knows its answer by another.

    An upstream that says that it stores a response is not retried so. vLLM can store one without saying.
    """

    def __init__(self) -> None:
        self._ids: OrderedDict[tuple[bytes, str], str] = OrderedDict()

    def note(self, credentials: bytes, announced: str, upstreams: str) -> None:
        if upstreams in ("", announced) or max(len(announced), len(upstreams)) > _MAX_ID:
            return
        self._ids[credentials, announced] = upstreams
        if len(self._ids) > _MAX_IDS:
            self._ids.popitem(last=False)

    def upstreams_id(self, credentials: bytes, announced: str) -> str | None:
        return self._ids.get((credentials, announced))
