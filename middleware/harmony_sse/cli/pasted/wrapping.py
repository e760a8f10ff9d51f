"""What stands around pasted output: Markdown's fences, a log's prefixes, and what a terminal shows of curl."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import NamedTuple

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
_COMMAND = re.compile(r"\s*+((?:[^{<\n]{0,200}?[$%#>❯] *+)?)curl(?:\.exe)? ")
_STATUS_LINE = re.compile(r"\s*+(?:< )?HTTP/[\d.]+ (\d{3})")
_HEADER_LINE = re.compile(r"\s*+(?!data:|event:)[\w-]++:")
_FIRST_REMARK = re.compile(r"\s*+(?:\* ++(?:Trying|Host|Connected|Uses proxy) |> POST |Note: Unnecessary|% Total )")
_REMARK = re.compile(
    r"[*<>](?: |$)|[{}] \[\d+ bytes data\] *+$|Note: Unnecessary"
    r"| *+(?:% Total|Dload) |[ \d.kMG-]*+:[ \d.kMG:-]*+$"  # the progress meter
)
_LAST_REMARK = re.compile(r"(?<=\})\* (?:Connection #\d|Closing connection)[^\"{}]*+$")
_QUOTED = re.compile(r"""\\.|'[^']*+'|"(?:[^"\\]|\\.)*+"|(['"])""")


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


class Response(NamedTuple):
    body: Block
    status: int = 200


class _Place(Enum):
    COMMAND = auto()
    HEADERS = auto()
    BODY = auto()
    RAW_BODY = auto()  # any line may be the model's


def responses_in(block: Block) -> list[Response]:
    """The whole, where it is no transcript."""
    first_line = block.text.lstrip().partition("\n")[0]
    if not any(opening.match(first_line) for opening in (_COMMAND, _STATUS_LINE, _FIRST_REMARK)):
        return [Response(block)]
    transcript = _Transcript()
    for number, line in block.numbered():
        transcript.feed(line, number)
    return transcript.finish() or [Response(Block("", block.line_at(len(block.text)) + 1))]


class _Transcript:
    def __init__(self) -> None:
        self._responses: list[Response] = []
        self._place = _Place.BODY
        self._prompt = ""
        self._open_quote = ""  # of the command
        self._status = 200
        self._body: list[str] = []
        self._first_line = 0

    def feed(self, line: str, number: int) -> None:
        if self._place is _Place.COMMAND:
            self._skip_command(line)
        elif command := self._command_in(line):
            self._end_response()
            self._prompt = command[1].strip()
            self._skip_command(line[command.end() :])
        elif self._place is _Place.RAW_BODY:
            self._body.append(line)
        elif status_line := _STATUS_LINE.match(line):
            self._end_response()  # 100 Continue has headers of its own
            self._status = int(status_line[1])
            self._place = _Place.HEADERS
        elif _REMARK.match(line):
            self._add("", number)
        elif self._place is not _Place.HEADERS or not _HEADER_LINE.match(line):
            self._place = _Place.BODY
            self._add(line, number)

    def finish(self) -> list[Response]:
        self._end_response()
        return self._responses

    def _command_in(self, line: str) -> re.Match[str] | None:
        command = _COMMAND.match(line)
        if self._place is not _Place.RAW_BODY:
            return command
        has_our_prompt = command and len(self._prompt) > 1 and command[1].strip() == self._prompt
        return command if has_our_prompt else None

    def _skip_command(self, line: str) -> None:
        loose_quotes = (found[1] for found in _QUOTED.finditer(self._open_quote + line) if found[1])
        self._open_quote = next(loose_quotes, "")
        goes_on = self._open_quote or line.rstrip().endswith(("\\", "`", "^", "|"))
        self._place = _Place.COMMAND if goes_on else _Place.BODY

    def _add(self, line: str, number: int) -> None:
        if self._body:
            self._body.append(line)
        elif line.strip():
            self._body = [line]
            self._first_line = number
            if opens_as_output(line):
                self._place = _Place.RAW_BODY

    def _end_response(self) -> None:
        text = self._without_last_prompt("\n".join(self._body).rstrip())
        text = _LAST_REMARK.sub("", text)
        if text:
            self._responses.append(Response(Block(text, self._first_line), self._status))
        self._body = []
        self._status = 200

    def _without_last_prompt(self, text: str) -> str:
        """A body with no line end of its own has the prompt right behind it."""
        rest = text.removesuffix(self._prompt)
        return rest.rstrip() if rest.endswith(("\n", "}")) or not rest else text
