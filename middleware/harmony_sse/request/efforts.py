"""Harmony knows three reasoning efforts, and engines refuse the others."""

from __future__ import annotations

from ..base.codec import as_text

_NEAREST = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def nearest_effort(effort: object) -> str | None:
    """None for an effort that needs no change, or that is nobody's."""
    return _NEAREST.get(as_text(effort).strip().lower())
