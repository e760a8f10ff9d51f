"""A stream that was retried keeps the id that it announced, while the upstream knows its answer by another.

An upstream that says that it stores a response is not retried so. This is for one that stores it without saying,
as vLLM can.
"""

from __future__ import annotations

from collections import OrderedDict

_MAX_IDS = 10_000
_MAX_ID = 128  # characters


class RenamedResponses:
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
