"""Rules that change or hold a turn's events, for every wire format alike. Each is a file, and a row below."""

from ..pipeline.parts import MakeFilter
from .exclusion import ExcludeReasoning

# Events pass them in this order.
FILTERS: list[MakeFilter] = [
    ExcludeReasoning.if_needed,
]
