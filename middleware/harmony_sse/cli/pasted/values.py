"""JSON and Python values, one after another."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from .found import Block, Unreadable
from .raw import refuse_printed_object

# The closing quote is optional, so that a string without one is not scanned again from every quote in it.
_STRING = r"""b?"(?:[^"\\]++|\\.)*+"?|b?'(?:[^'\\]++|\\.)*+'?"""
_STRINGS = re.compile(_STRING, re.DOTALL)
_TOKEN = re.compile(rf'''""".*?(?:"""|\Z)|\'\'\'.*?(?:\'\'\'|\Z)|{_STRING}|([\[{{(])|([\]}})])''', re.DOTALL)
_OPENING = re.compile(r"""[\[(\s]*+(?:\{|b?["'])|\s*+\[[\[\s]*+(?:\]|\d++\s*+[,\]])""")
_GAP = re.compile(r"[\s,\x1e]*+")
_MAX_PYTHON_CHARS = 2 << 20  # its syntax tree takes a hundred times as much


class Value(NamedTuple):
    value: Any
    line: int


def opens_with_value(text: str) -> bool:
    return bool(_OPENING.match(text))


def depth_of(line: str) -> int:
    """How many more objects it opens than it closes."""
    bare = _STRINGS.sub("", line)
    return bare.count("{") - bare.count("}")


def values_in(block: Block) -> Iterator[Value]:
    text = block.text
    line = block.first_line
    previous = 0
    start = _after_gap(text, 0)
    while start < len(text):
        line += text.count("\n", previous, start)
        end = _end_of_value(text, start)
        if end is None:
            raise Unreadable(f"line {line}: other text stands after the JSON or the quoted text; remove it")
        yield Value(parse(Block(text[start:end], line)), line)
        previous = start
        start = _after_gap(text, end)


def parse(block: Block) -> Any:
    try:
        return json.loads(block.text)
    except json.JSONDecodeError as error:
        line = block.first_line + error.lineno - 1
        problem = f"line {line}: invalid or cut-off JSON ({error.msg}: column {error.colno})"
    except (RecursionError, ValueError):
        line = block.first_line
        raise Unreadable(f"line {line}: the JSON is nested too deeply, or holds too long a number") from None
    if len(block.text) > _MAX_PYTHON_CHARS:
        raise Unreadable(f"{problem}; a Python value may have {_MAX_PYTHON_CHARS} characters at most")
    try:
        return _python_value(block.text)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError, OverflowError):
        refuse_printed_object(Block(_STRINGS.sub(_only_line_ends, block.text), block.first_line))
        raise Unreadable(f"{problem}, and no Python value") from None


def _python_value(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # of unknown escapes
        value = ast.literal_eval(text)
    # From here on, only what JSON can hold is met.
    return value if isinstance(value, bytes) else json.loads(json.dumps(value))


def _only_line_ends(string: re.Match[str]) -> str:
    return "\n" * string[0].count("\n")


def _after_gap(text: str, start: int) -> int:
    gap = _GAP.match(text, start)
    return gap.end() if gap else start


def _end_of_value(text: str, start: int) -> int | None:
    if not _TOKEN.match(text, start):
        return None
    depth = 0
    for token in _TOKEN.finditer(text, start):
        if token[1]:
            depth += 1
        elif token[2]:
            depth -= 1
        if depth <= 0:
            return token.end()
    return len(text)
