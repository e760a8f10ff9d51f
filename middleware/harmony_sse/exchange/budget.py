"""Caps resumes and retries, so that a misconfigured engine does not get twice the load."""

from __future__ import annotations

from collections import deque
from time import monotonic

_ALWAYS_ALLOWED = 100  # a minute


class _Second:
    def __init__(self, time: int) -> None:
        self.time = time
        self.requests = 0
        self.recoveries = 0

    def count_request(self) -> None:
        self.requests += 1

    def count_recovery(self) -> None:
        self.recoveries += 1


class RetryBudget:
    def __init__(self, share: float) -> None:
        self._share = share
        self._seconds: deque[_Second] = deque(maxlen=60)

    def note_request(self) -> None:
        self._now().count_request()

    def spend(self) -> bool:
        """Whether one more recovery is allowed. If so, it is counted."""
        now = self._now()
        minute = [second for second in self._seconds if second.time > now.time - 60]
        requests = sum(second.requests for second in minute)
        recoveries = sum(second.recoveries for second in minute)
        if recoveries + 1 > max(_ALWAYS_ALLOWED, self._share * requests):
            return False
        now.count_recovery()
        return True

    def _now(self) -> _Second:
        time = int(monotonic())
        if not self._seconds or self._seconds[-1].time != time:
            self._seconds.append(_Second(time))
        return self._seconds[-1]
