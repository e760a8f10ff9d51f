"""Signs of life for a stream whose text is held. They ride on upstream events, so there is no timer."""

from __future__ import annotations

from time import monotonic

from .protocols import Sink


class KeepAlive:
    def __init__(self, interval: float, sink: Sink) -> None:
        self._interval = interval
        self._sink = sink
        self._quiet_since: float | None = None

    def unless(self, sent: bytes) -> bytes:
        """Call for each upstream event, with what goes out for it. Returns that, or a sign of life if one is due."""
        if sent:
            self._quiet_since = None
            return sent
        now = monotonic()
        if self._quiet_since is None:
            self._quiet_since = now
        elif self._interval and now - self._quiet_since >= self._interval:
            self._quiet_since = now
            return self._sink.keep_alive()
        return b""
