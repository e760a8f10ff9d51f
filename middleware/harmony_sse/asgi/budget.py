"""Caps resumes and retries, so that a misconfigured engine does not get twice the load."""

from __future__ import annotations

from collections import Counter, deque
from time import monotonic

_ALWAYS_ALLOWED = 100  # a minute
_FEW = 10  # a minute; credentials with fewer are served past the budget, so that no client spends it for all


class _Second:
    def __init__(self, time: int) -> None:
        self.time = time
        self.requests = 0
        self.recoveries = 0
        self.by_credentials = Counter[bytes]()

    def count_request(self) -> None:
        self.requests += 1

    def count_recovery(self, credentials: bytes) -> None:
        self.recoveries += 1
        self.by_credentials[credentials] += 1


class RetryBudget:
    def __init__(self, share: float) -> None:
        self._share = share
        self._seconds: deque[_Second] = deque(maxlen=60)

    def note_request(self) -> None:
        self._now().count_request()

    def spend(self, credentials: bytes) -> bool:
        """Whether one more recovery is allowed. If so, it is counted."""
        now = self._now()
        minute = [second for second in self._seconds if second.time > now.time - 60]
        requests = sum(second.requests for second in minute)
        recoveries = sum(second.recoveries for second in minute)
        budget = max(_ALWAYS_ALLOWED, self._share * requests)
        has_had_few = sum(second.by_credentials[credentials] for second in minute) < _FEW
        if recoveries + 1 > (2 * budget if has_had_few else budget):
            return False
        now.count_recovery(credentials)
        return True

    def _now(self) -> _Second:
        time = int(monotonic())
        if not self._seconds or self._seconds[-1].time != time:
            self._seconds.append(_Second(time))
        return self._seconds[-1]
