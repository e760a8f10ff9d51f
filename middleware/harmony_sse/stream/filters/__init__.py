"""Rules that change or hold a turn's events, for every API alike. Each is a file, and a row below."""

from ..protocols import MakeFilter
from .exclusion import ExcludeReasoning
from .loops import Loops
from .reasoning_cap import ReasoningCap
from .remembering import RememberReasoning
from .stop_strings import StopStrings

# Events pass them in this order.
FILTERS: list[MakeFilter] = [
    StopStrings.if_needed,
    Loops.if_needed,
    ReasoningCap.if_needed,
    RememberReasoning.if_needed,
    ExcludeReasoning.if_needed,
]
