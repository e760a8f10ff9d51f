"""When a silent stream needs an empty delta. It rides on upstream events, so there is no timer."""

from __future__ import annotations

from time import monotonic


class KeepAlive:
    __slots__ = ("_interval", "quiet_since")

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self.quiet_since: float | None = None  # None whenever something has gone out

    def due(self, sent: bytes) -> bool:
        """Call for each upstream event, with what went out for it."""
        if sent:
            self.quiet_since = None
            return False
        now = monotonic()
        if self.quiet_since is None:
            self.quiet_since = now
        elif self._interval and now - self.quiet_since >= self._interval:
            self.quiet_since = now
            return True
        return False
