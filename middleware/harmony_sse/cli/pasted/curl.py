"""What a terminal shows of curl: the prompt and command, the headers of `-i`, and the remarks of `-v`."""

from __future__ import annotations

import re
from enum import Enum, auto
from typing import NamedTuple

from .found import Block
from .raw import opens_as_output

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
