"""`harmony-sse replay` for a recorded turn."""

from __future__ import annotations

import json
import sys
from dataclasses import asdict

from rich.console import Console
from rich.text import Text

from ..request.prompt import Library
from . import recorded
from .case import case_of
from .display import comparison, printable
from .seen import assemble
from .vocabulary import NoVocabulary, local_library


def show_recording(recording: recorded.Recording, *, as_json: bool, as_case: bool) -> None:
    library = None
    try:
        library = local_library()
    except NoVocabulary as problem:
        if any(b'token_ids":[' in answered.as_bytes() for answered in recording.responses):
            _note(f"The saved token ids are ignored, because {problem}")
    if any(answered.shortened for answered in recording.responses):
        _note("A response was too long to record whole, so its end is missing here.")
    if as_case:
        print(json.dumps(case_of(recording, library)))
    else:
        _show(recording, library, as_json)


def _show(recording: recorded.Recording, library: Library | None, as_json: bool) -> None:
    before = assemble(recording.turns[0].as_bytes())
    after, repairs = recorded.replayed(recording, library)
    if as_json:
        shown = {"input": "recording", "before": asdict(before), "after": asdict(after), "repairs": repairs}
        print(json.dumps(shown | {"recorded": {"outcome": recording.outcome, "cause": recording.cause}}))
        return
    title = printable(f"{recording.model} on {recording.engine}, {recording.time}")
    console = Console()
    console.print(comparison(title, before, after, repairs))
    console.print(Text(printable(f"At the time: {recording.outcome}, with the cause {recording.cause}.")))


def _note(text: str) -> None:
    print(text, file=sys.stderr)
