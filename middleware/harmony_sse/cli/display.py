"""A turn before and after, side by side."""

from __future__ import annotations

import re
from collections.abc import Iterable

from rich import box
from rich.table import Table
from rich.text import Text

from ..harmony.markers import MARKER
from .seen import Seen

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Model output must not be able to steer a terminal."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def comparison(title: str, before: Seen, after: Seen, repairs: Iterable[str]) -> Table:
    names = ", ".join(repairs)
    table = Table(
        title=Text(title, "bold"),
        caption=Text(f"repairs: {names}" if names else "no repairs", "yellow"),
        title_justify="left",
        caption_justify="left",
        box=box.ROUNDED,
        expand=True,
    )
    table.add_column(style="dim", width=9)
    table.add_column("without harmony-sse", ratio=1, overflow="fold")
    table.add_column("with harmony-sse", ratio=1, overflow="fold")
    for (name, left), (_, right) in zip(_rows(before), _rows(after), strict=True):
        if left or right:
            table.add_row(name, left or Text("(none)", "dim"), right or Text("(none)", "dim"))
    return table


def _rows(seen: Seen) -> list[tuple[str, Text]]:
    calls = "\n".join(f"{call['name']}({call['arguments']})" for call in seen.tool_calls)
    ending = _marked(f"error: {seen.error}", "bold red") if seen.error else _marked(seen.finish_reason or "", "")
    return [
        ("reasoning", _marked(seen.reasoning, "cyan")),
        ("content", _marked(seen.content, "green")),
        ("calls", _marked(calls, "magenta")),
        ("ending", ending),
    ]


def _marked(text: str, style: str) -> Text:
    marked = Text(printable(text), style)
    marked.highlight_regex(MARKER.pattern, "bold red")
    return marked
