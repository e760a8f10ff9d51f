"""Harmony's control markers and header words, as text and as token ids."""

from __future__ import annotations

import re
from collections.abc import Iterable

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
MESSAGE = "<|message|>"
END = "<|end|>"
RETURN = "<|return|>"
CALL = "<|call|>"
END_OF_TEXT = "<|endoftext|>"

HEADER_MARKERS = (START, CHANNEL, CONSTRAIN, MESSAGE)
TERMINATORS = (END, RETURN, CALL, END_OF_TEXT)
MARKERS = HEADER_MARKERS + TERMINATORS
MARKER = re.compile("|".join(map(re.escape, MARKERS)))
AT_MARKERS = re.compile(f"({MARKER.pattern})")  # splits a text, and keeps them
MARKER_START = "<|"
MARKER_ROOM = 16  # characters; enough for any marker

ID_OF = {
    END_OF_TEXT: 199999, RETURN: 200002, CONSTRAIN: 200003, CHANNEL: 200005,
    START: 200006, END: 200007, MESSAGE: 200008, CALL: 200012,
}  # fmt: skip
MARKER_OF = {token: marker for marker, token in ID_OF.items()}
TERMINATOR_IDS = tuple(ID_OF[marker] for marker in TERMINATORS)
END_OF_TURN_IDS = (ID_OF[RETURN], ID_OF[CALL], ID_OF[END_OF_TEXT])
HEADER_IDS = frozenset(ID_OF[marker] for marker in HEADER_MARKERS)
FIRST_SPECIAL_ID = 199998
ASSISTANT_ID = 173781
USER_ID = 1428

CHANNELS = ("analysis", "commentary", "final")
OTHER_ROLES = ("user", "system", "developer", "tool")
CONTENT_TYPES = ("json", "code")
HEADER_WORDS = ("assistant", *CHANNELS, *CONTENT_TYPES)

# A header is given up, and text after the end of a turn is cut off, past this many characters.
PATIENCE = 256


class Suffixes:
    """Finds the end of a text that more text could turn into one of some words."""

    def __init__(self, words: Iterable[str], *, whole: bool = False) -> None:
        """`whole`: an end that already is one of the words counts too."""
        prefixes: set[str] = set()
        for word in words:
            longest = len(word) if whole else len(word) - 1
            prefixes.update(word[:size] for size in range(1, longest + 1))
        alternatives = "|".join(map(re.escape, sorted(prefixes)))
        self._reach = max(map(len, prefixes))
        self._search = re.compile(rf"(?:{alternatives})\Z").search

    def start(self, text: str, since: int = 0) -> int:
        """Where the longest such end begins; the text's length where there is none."""
        found = self._search(text, max(since, len(text) - self._reach))
        return found.start() if found else len(text)


PARTIAL_MARKER = Suffixes(MARKERS)
