"""When a stream whose text is held needs a sign of life. It rides on upstream events, so there is no timer."""

from __future__ import annotations

from time import monotonic


class KeepAlive:
    __slots__ = ("_interval", "_quiet_since")

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._quiet_since: float | None = None

    def is_due(self, sent: bytes) -> bool:
        """Call for each upstream event, with what went out for it."""
        if sent:
            self._quiet_since = None
            return False
        now = monotonic()
        if self._quiet_since is None:
            self._quiet_since = now
        elif self._interval and now - self._quiet_since >= self._interval:
            self._quiet_since = now
            return True
        return False
