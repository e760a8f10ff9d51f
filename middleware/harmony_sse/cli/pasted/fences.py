"""What people put around output: Markdown's code fences, and the prefixes of a log."""

from __future__ import annotations

import re

from ...harmony.markers import MARKER, TERMINATORS
from .found import Block, Unreadable
from .raw import opens_as_output, refuse_printed_object

_FENCE = re.compile(r"[ \t]*+(`{3,}+|~{3,}+)([^`]*+)")
_INLINE_CODE = re.compile(r"`[^`\n]*+`")
_OUTPUT_SIGN = re.compile(
    rf"""{MARKER.pattern}|data: ?[{{\[]|\b20000[58],"""
    r"""|["'](?:choices|output|error|stop_reason|delta|assistant)\\?["'] ?[:,}]"""
)
_EVENT = re.compile(
    r"""\bb['"]|['"](?:data|event): """  # as Python prints a piece of the stream
    r"|data: ?(?:\{|\[DONE\])"
    r"""|\{(?=["'](?:id|object|choices|type)["']:)"""  # a chunk that was logged without its `data:`
)
_HOLDS_DATA = re.compile(rf"[{{}}]|{MARKER.pattern}")
_SIGN_OF_STREAM = re.compile(r"""data: ?[{\[]|event: |["'](?:choices|type|output)["']:""")
_BYTES = re.compile(r"""\bb['"]""")
_QUOTE_MARKS = ("'", '"')


def unfenced(block: Block) -> list[Block]:
    """The fenced parts that hold output. The whole, where it has none or its fences are the model's own."""
    if opens_as_output(block.text):
        return [block]
    fenced, prose = _split(block)
    if not fenced:
        return [block]
    if _is_one_fenced_answer(block, fenced[0]):
        inside = block.text.strip().partition("\n")[2].rpartition("\n")[0]
        return [Block(inside.rstrip("\n"), block.first_filled_line + 1)]
    if _OUTPUT_SIGN.search(_INLINE_CODE.sub("", prose)):
        return [block]
    for part in fenced[:-1]:
        if _is_open_output(part):
            raise Unreadable(
                f"line {part.line_at(len(part.text)) + 1}: this fence may be the model's own; keep only the output"
            )
    return [part for part in fenced if _holds_output(part)] or fenced[:1]


def _split(block: Block) -> tuple[list[Block], str]:
    fenced = []
    prose = []
    inside: list[str] = []
    opening = ""
    first_line = 0
    for number, line in block.numbered():
        fence = _FENCE.fullmatch(line)
        if not opening and fence:
            opening = fence[1]
            first_line = number + 1
            inside = []
        elif not opening:
            prose.append(line)
        elif fence and fence[1].startswith(opening) and not fence[2].strip():
            fenced.append(Block("\n".join(inside).rstrip("\n"), first_line))
            opening = ""
        else:
            inside.append(line)
    if opening:
        fenced.append(Block("\n".join(inside).rstrip("\n"), first_line))
    return fenced, "\n".join(prose)


def _is_one_fenced_answer(block: Block, first: Block) -> bool:
    """An answer with code in it closes the outer fence too early, unless that fence is longer."""
    text = block.text.strip()
    has_outer_fence = text.startswith("```") and text.endswith("\n```")
    has_one_answer = text.count("<|channel|>final") <= 1
    opens_code = any(_FENCE.fullmatch(line) for _, line in first.numbered())
    is_cut_by_its_own_code = opens_code and _is_open_output(first)
    return has_outer_fence and has_one_answer and is_cut_by_its_own_code


def _is_open_output(part: Block) -> bool:
    return opens_as_output(part.text) and not part.text.rstrip().endswith(TERMINATORS)


def _holds_output(part: Block) -> bool:
    return opens_as_output(part.text) or bool(_OUTPUT_SIGN.search(part.text))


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
    is_quoted = event[0].startswith(_QUOTE_MARKS) or _BYTES.match(event[0])
    if is_quoted and not line.rstrip().endswith(_QUOTE_MARKS):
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
