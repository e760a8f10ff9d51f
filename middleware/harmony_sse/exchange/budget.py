"""Caps resumes and retries, so that a misconfigured engine does not get twice the load."""

from __future__ import annotations

from collections import deque
from time import monotonic

_ALWAYS_ALLOWED = 100  # a minute


class RetryBudget:
    def __init__(self, share: float) -> None:
        self._share = share
        self._seconds: deque[list[int]] = deque(maxlen=60)  # [second, requests, recoveries]

    def note_request(self) -> None:
        self._now()[1] += 1

    def spend(self) -> bool:
        """Whether one more recovery is allowed. If so, it is counted."""
        now = self._now()
        minute = [row for row in self._seconds if row[0] > now[0] - 60]
        allowed = max(_ALWAYS_ALLOWED, self._share * sum(row[1] for row in minute))
        if sum(row[2] for row in minute) + 1 > allowed:
            return False
        now[2] += 1
        return True

    def _now(self) -> list[int]:
        second = int(monotonic())
        if not self._seconds or self._seconds[-1][0] != second:
            self._seconds.append([second, 0, 0])
        return self._seconds[-1]
