"""Markdown's code fences, with or without prose around them."""

from __future__ import annotations

import re

from ...harmony.markers import MARKER, TERMINATORS
from .found import Block, Unreadable
from .raw import opens_as_output

_FENCE = re.compile(r"[ \t]*+(`{3,}+|~{3,}+)([^`]*+)")
_INLINE_CODE = re.compile(r"`[^`\n]*+`")
_OUTPUT_SIGN = re.compile(
    rf"""{MARKER.pattern}|data: ?[{{\[]|\b20000[58],"""
    r"""|["'](?:choices|output|error|stop_reason|delta|assistant)\\?["'] ?[:,}]"""
)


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
