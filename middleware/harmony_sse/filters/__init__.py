"""Rules that change or hold a turn's events, for every wire format alike. Each is a file, and a row below."""

from ..pipeline.parts import MakeFilter
from .exclusion import ExcludeReasoning
from .remembering import RememberReasoning

# Events pass them in this order.
FILTERS: list[MakeFilter] = [
    RememberReasoning.if_needed,
    ExcludeReasoning.if_needed,
]
