"""Harmony knows three reasoning efforts, and engines refuse the others."""

from __future__ import annotations

from ..base.codec import Json, as_object, as_text

_NEAREST = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


def use_nearest_effort(request: Json) -> bool:
    """Returns whether the request changed."""
    places = (
        (request, "reasoning_effort"),
        (as_object(request.get("reasoning")), "effort"),
        (as_object(request.get("chat_template_kwargs")), "reasoning_effort"),
    )
    changed = False
    for holder, key in places:
        if nearest := _NEAREST.get(as_text(holder.get(key)).strip().lower()):
            holder[key] = nearest
            changed = True
    return changed
