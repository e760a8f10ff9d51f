"""A stream that was logged, an event a line, behind a time, a level or a container's name."""

from __future__ import annotations

import re

from ...harmony.markers import MARKER
from .found import Block, Unreadable
from .raw import refuse_printed_object

_EVENT = re.compile(
    r"""\bb['"]|['"](?:data|event): """  # as Python prints a piece of the stream
    r"|data: ?(?:\{|\[DONE\])"
    r"""|\{(?=["'](?:id|object|choices|type)["']:)"""  # a chunk that was logged without its `data:`
)
_HOLDS_DATA = re.compile(rf"[{{}}]|{MARKER.pattern}")
_SIGN_OF_STREAM = re.compile(r"""data: ?[{\[]|event: |["'](?:choices|type|output)["']:""")
_BYTES = re.compile(r"""\bb['"]""")
_QUOTES = ("'", '"')


def without_prefixes(block: Block) -> Block:
    """The whole, where it is no log."""
    if not _is_log(block):
        return block
    lines = [_event_or_blank(line, number) for number, line in block.numbered()]
    return Block("\n".join(lines), block.first_line)


def _is_log(block: Block) -> bool:
    for _, line in block.numbered():
        start = _start_of_event(line)
        if start is not None and _SIGN_OF_STREAM.search(line, start):
            prefix = line[:start].strip()
            return prefix not in ("", "[", "(")
        if _HOLDS_DATA.search(line) or line.strip() in ("[", "("):
            return False
    return False


def _start_of_event(line: str) -> int | None:
    event = _EVENT.search(line)
    if not event or _HOLDS_DATA.search(line, 0, event.start()):
        return None
    is_quoted = event[0].startswith(_QUOTES) or _BYTES.match(event[0])
    if is_quoted and not line.rstrip().endswith(_QUOTES):
        return None
    return event.start()


def _event_or_blank(line: str, number: int) -> str:
    start = _start_of_event(line)
    if start is not None:
        return line[start:]
    if _HOLDS_DATA.search(line):
        refuse_printed_object(Block(line, number))
        raise Unreadable(f"line {number}: this log line holds data, but no event of the stream; remove it")
    return ""
