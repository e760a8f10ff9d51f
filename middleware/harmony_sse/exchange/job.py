"""What the assembly makes of a request."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ..memory.visit import Visit
from ..pipeline.reply import Reply
from ..reporting.account import Caller
from ..request.plan import Plan
from ..request.refusals import Complaint
from ..request.upstream_request import Prepared
from ..wires.wire import Wire
from .lessons import Target
from .sniffer import Sniffer


class Job(NamedTuple):
    """All that is needed to serve one request on one course."""

    wire: Wire
    target: Target
    plan: Plan
    first: Prepared
    reply: Reply
    sniffer: Sniffer | None  # for a request that only its response can make ours
    visit: Visit | None
    caller: Caller
    other_course: Callable[[Complaint], Awaitable[Job | None]] | None  # for when the upstream turns it away


class Count(NamedTuple):
    """The answer to a request that only wants to know the size of its prompt."""

    tokens: int
