"""A list of token ids."""

from __future__ import annotations

import re

from ...harmony.markers import MARKER_OF
from ..vocabulary import NoVocabulary, local_library
from .found import Block, Pasted, Unreadable
from .raw import is_prompt

_BARE_LIST = re.compile(r"\s*+\d{1,9}+(?:[\s,]++\d{1,9}+)++[\s,]*+")
_VOCABULARY_SIZE = 201088


def is_bare_list(text: str) -> bool:
    return bool(_BARE_LIST.fullmatch(text))


def read_bare_list(block: Block) -> Pasted:
    numbers = block.text.replace(",", " ").split()
    return read_ids([int(number) for number in numbers], block.first_filled_line)


def read_ids(ids: list[int], line: int) -> Pasted:
    is_in_range = all(0 <= token < _VOCABULARY_SIZE for token in ids)
    if not is_in_range or MARKER_OF.keys().isdisjoint(ids):
        raise Unreadable(f"line {line}: these numbers are no token ids of a Harmony turn")
    try:
        library = local_library()
    except NoVocabulary as problem:
        raise Unreadable(f"line {line}: token ids cannot be read, because {problem}") from None
    bytes_of = library.vocabulary.bytes_of
    pieces = (MARKER_OF[token].encode() if token in MARKER_OF else bytes_of[token] for token in ids)
    text = b"".join(pieces).decode(errors="replace")
    if is_prompt(text):
        raise Unreadable(f"line {line}: these token ids begin with a prompt; keep only those of the output")
    return Pasted("ids", line, text=text, ids=ids)
