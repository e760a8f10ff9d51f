"""Reads what people paste into bug reports, from the outside in.

    bytes -> fences -> curl's transcript -> log prefixes -> a stream, values or raw Harmony -> turns

A wrong reading is worse than none, so what could be read in two ways is refused.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from dataclasses import replace

from . import raw, stream, values, wrapping
from .found import Block, Pasted, Unreadable
from .values import Value

_LINE_END = re.compile(r"\r{1,4}\n|\r")  # each conversion to CRLF may have added a CR
_STREAM_FIELD = (b"data:", b"event:", b":")
_MAX_QUOTINGS = 3


def read_pasted(data: bytes) -> list[Pasted]:
    """One turn at least."""
    text = _LINE_END.sub("\n", _decode(data))
    turns = []
    for block in wrapping.unfenced(Block(text)):
        for body, status in wrapping.responses_in(_without_blank_end(block)):
            turns += [_with_status(turn, status) for turn in _read_body(body, 0)]
    return turns


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data)).lstrip("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"line {line}: not valid {error.encoding}; save the file as UTF-8") from None


def _without_blank_end(block: Block) -> Block:
    end = block.text.find("\n", len(block.text.rstrip()))
    return block if end < 0 else Block(block.text[:end], block.first_line)


def _with_status(turn: Pasted, status: int) -> Pasted:
    if status >= 400 and not turn.payloads:
        raise Unreadable(f"line {turn.line}: this is the text of an HTTP error, and no output")
    return replace(turn, status=status)


def _read_body(block: Block, quotings: int) -> list[Pasted]:
    if not block.text.strip():
        raise Unreadable(f"line {block.first_line}: there is nothing to replay")
    if raw.opens_as_output(block.text):
        return raw.read_raw(block)
    block = wrapping.without_prefixes(block)
    if stream.is_stream(block.text):
        return stream.read_stream(block)
    if raw.is_bare_list(block.text):
        return [raw.read_bare_list(block)]
    # Output that begins with a call's arguments ends with a marker, as no value does.
    if values.opens_with_value(block.text) and not block.text.rstrip().endswith("|>"):
        return _read_values(block, quotings)
    return raw.read_raw(block)


def _read_values(block: Block, quotings: int) -> list[Pasted]:
    found = [item for value in values.values_in(block) for item in _items_of(value)]
    if not found:
        raise Unreadable(f"line {block.first_filled_line}: there is nothing to replay")
    if all(isinstance(item.value, dict) for item in found):
        return stream.read_objects(found)
    if all(isinstance(item.value, str | bytes) for item in found):
        return _read_strings(found, quotings + 1)
    if all(_is_ids(item.value) for item in found):
        return [raw.read_ids(*item) for item in found]
    raise Unreadable(f"line {found[0].line}: these values are not all objects, all strings or all lists of token ids")


def _items_of(value: Value) -> Iterator[Value]:
    if isinstance(value.value, list) and not _is_ids(value.value):
        yield from (Value(item, value.line) for item in value.value)
    else:
        yield value


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(item) is int for item in value)


def _read_strings(strings: list[Value], quotings: int) -> list[Pasted]:
    line = strings[0].line
    if quotings > _MAX_QUOTINGS:
        raise Unreadable(f"line {line}: the text is quoted too many times over")
    pieces = [_bytes_of(string) for string in strings]
    first_piece = next((piece for piece in pieces if piece.strip()), b"")
    if first_piece.lstrip().startswith(_STREAM_FIELD):
        return _read_quoted(_joined_stream(pieces), line, quotings)
    turns = []
    for piece, string in zip(pieces, strings, strict=True):
        if len(strings) > 1 and not _is_plainly_whole(piece):
            raise Unreadable(f"line {string.line}: this string may be a turn or only a piece of one; join the pieces")
        turns += _read_quoted(piece, string.line, quotings)
    return turns


def _bytes_of(string: Value) -> bytes:
    value: str | bytes = string.value
    return value if isinstance(value, bytes) else value.encode(errors="surrogatepass")


def _joined_stream(pieces: list[bytes]) -> bytes:
    """Pieces are either lines without their ends, or packets that may end anywhere."""
    has_line_ends = any(b"\n" in piece for piece in pieces)
    joined = b"".join(pieces) if has_line_ends else b"\n".join(pieces)
    return joined.replace(b"\r\n", b"\n")


def _is_plainly_whole(piece: bytes) -> bool:
    return raw.has_whole_header(piece.decode(errors="replace"))


def _read_quoted(data: bytes, line: int, quotings: int) -> list[Pasted]:
    try:
        return _read_body(Block(data.decode(errors="surrogatepass")), quotings)
    except UnicodeDecodeError:
        raise Unreadable(f"line {line}: the quoted bytes are not valid utf-8") from None
    except Unreadable as problem:
        raise Unreadable(f"line {line}: in the quoted text, {problem}") from None
