"""What a bridge makes of an image or a file. It stays in the history, so to refuse it would end the conversation."""

from __future__ import annotations

import base64
import re
from contextlib import suppress
from urllib.parse import unquote_to_bytes

from ..repairs import Repair

NO_IMAGE = "[An image was left out here, as this model cannot read images.]"
_NO_FILE = "[An attachment was left out here, as this model can read only text.]"
_NOT_TEXT = ("image/", "audio/", "video/", "application/pdf")
_CHARSET = re.compile(r'charset="?((?:utf|iso|windows|cp|gb|euc|shift|big|koi)[\w-]{1,12})')  # no codec of Python's own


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
    is_base64 = True
    if data.startswith("data:"):
        media_type, _, data = data.removeprefix("data:").partition(",")
        is_base64 = media_type.endswith(";base64")
    kind = media_type.lower()
    if kind.startswith(_NOT_TEXT):
        return None
    charset = _CHARSET.search(kind)
    with suppress(ValueError, LookupError):
        raw = base64.b64decode("".join(data.split()), validate=True) if is_base64 else unquote_to_bytes(data)
        text = raw.decode(charset[1] if charset else "utf-8", "replace" if kind.startswith("text/") else "strict")
        if text and "\0" not in text and not text.startswith("%PDF-"):
            return text.removeprefix("\ufeff")
    return None
