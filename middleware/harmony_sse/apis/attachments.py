"""What a bridge makes of an image or a file. It stays in the history, so to refuse it would end the conversation."""

from __future__ import annotations

import base64
from contextlib import suppress

from ..repairs import Repair

NO_IMAGE = "[An image was left out here, as this model cannot read images.]"
_NO_FILE = "[An attachment was left out here, as this model can read only text.]"
_NOT_TEXT = ("image/", "audio/", "video/", "application/pdf")


def for_image(repairs: set[Repair], *, is_result: bool = False) -> str:
    repairs.add(Repair.TOOL_IMAGE if is_result else Repair.ATTACHMENT)
    return NO_IMAGE


def for_file(repairs: set[Repair], text: str | None, *about: str | None) -> str:
    """`text` is None for one that is no text, or that is only named. `about` is its title and the like."""
    if text is None:
        repairs.add(Repair.ATTACHMENT)
    return "\n".join(filter(None, (*about, _NO_FILE if text is None else text)))


def text_in(data: str, media_type: str = "") -> str | None:
    """Of a file in base64, or in a data URL."""
    if data.startswith("data:"):
        media_type, _, data = data.removeprefix("data:").partition(",")
    if media_type.lower().startswith(_NOT_TEXT):
        return None
    with suppress(ValueError):
        text = base64.b64decode("".join(data.split()), validate=True).decode("utf-8-sig")
        if text and "\0" not in text and not text.startswith("%PDF-"):
            return text
    return None
