"""A chat stream that is tapped through its logprobs, as Ollama's is.

They give each token's text and no id. So every text is numbered as it comes, and those numbers are read as
an engine's ids would be. Three things are missing from them:

    the stop token       the finish reason stands for it
    a split character    its parts come as U+FFFD, and the delta beside them has it whole
    a parse error        the stream just stops
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby

from ...base.codec import Json, as_object, as_objects, as_text
from ...harmony.events import Delta
from ...harmony.markers import CALL, ID_OF, RETURN
from ...harmony.read.tokens import Numbering
from ...request.upstream_request import UpstreamRequest
from ...stream import facts
from ...stream.facts import Fact, Output
from ...stream.protocols import Setup
from ...stream.slots import Kind, SlotFinder
from .chunk import Chunk
from .source import TEXT_SLOTS, ChatSource

_BROKEN = "\ufffd"
_NON_ASCII = re.compile(r"[^\x00-\x7f]+")
_STOP_TOKEN = {"stop": RETURN, "tool_calls": CALL}
_MAX_WAITING = 64  # tokens
_SLOTS = SlotFinder(TEXT_SLOTS | {"token": Kind.TEXT, "logprob": Kind.OTHER, "bytes": Kind.OTHER})


class LogprobsSource(ChatSource):
    may_cut_a_failed_turn = True
    numbers_tokens = True
    odd_texts = (_BROKEN, "<|")

    def __init__(self, setup: Setup, request: UpstreamRequest) -> None:
        super().__init__(setup, request)
        self._numbering = Numbering()
        self.vocabulary = self._numbering.vocabulary
        self._waiting: list[str] = []  # tokens that end in part of a character
        self._padding = self._numbering.ids_of([""])  # counts a token whose text stands with another's
        self._count = 0
        self._has_a_hole = False  # in the latest chunk
        self._has_finished = False

    def finish(self) -> Sequence[Fact]:
        found: list[Fact] = [facts.Hole(0)] if self._waiting else []
        # A call that the budget has cut is a parse error to Ollama. More tokens show a budget that it ignores.
        if self._count == self._request.budget and not self._has_finished:
            found.append(facts.Finish(0, "length"))
        return found

    def finder_for(self, output: Output) -> SlotFinder | None:
        """Only for one token that is just the delta's text, so that the two stand in slots that must be equal."""
        delta = output.delta
        is_one_token = len(delta.ids) == 1 and self._numbering.vocabulary.decode(delta.ids) == _utf8(delta.text)
        is_usual = is_one_token and self._hides_ids and not self._waiting
        return _SLOTS if is_usual and super().finder_for(output) else None

    def skip(self, delta: Delta, count: int, last: bytes) -> Delta:
        self._count += count
        return delta.with_text(delta.text, self._numbering.ids_of([delta.text]) + self._padding * (count - 1))

    def _take_ids(self, payload: Json, entry: Json) -> Sequence[int]:
        logprobs = entry.pop("logprobs", None) if self._hides_ids else entry.get("logprobs")
        tokens = [as_text(token.get("token")) for token in as_objects(as_object(logprobs).get("content"))]
        self._count += len(tokens)
        reason = as_text(entry.get("finish_reason"))
        self._has_finished |= bool(reason)
        tokens = self._whole_characters(tokens, _text_in(entry))
        if self._count and reason in _STOP_TOKEN:
            tokens.append(_STOP_TOKEN[reason])
        return self._numbering.ids_of(tokens)

    def _facts_in(self, chunk: Chunk) -> list[Fact]:
        found = super()._facts_in(chunk)
        if self._has_a_hole:
            self._has_a_hole = False
            found.insert(0, facts.Hole(chunk.choice))
        return found

    def _whole_characters(self, tokens: list[str], sent: str) -> list[str]:
        """The tokens that can be read now. `sent` is the text of the delta beside them."""
        tokens = self._waiting + tokens
        self._waiting = []
        if not any(_BROKEN in token for token in tokens):
            return tokens
        may_go_on = tokens[-1].endswith(_BROKEN) and not self._has_finished
        if may_go_on and not sent and len(tokens) < _MAX_WAITING:
            self._waiting = tokens
            return []
        mended = _mended(tokens, sent)
        self._has_a_hole = mended is None
        return mended or tokens


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


def _text_in(entry: Json) -> str:
    message = as_object(entry.get("delta") or entry.get("message"))
    return as_text(message.get("reasoning")) + as_text(message.get("content"))


def _mended(tokens: list[str], sent: str) -> list[str] | None:
    """As many tokens, with the characters that the engine has sent. None where it has not sent them."""
    written = _NON_ASCII.findall("".join(tokens))
    whole = _NON_ASCII.findall(sent)
    if len(written) != len(whole) or not all(map(_may_spell, written, whole)):
        return None
    characters = iter(whole)
    mended: list[str] = []
    for is_marker, group in groupby(tokens, ID_OF.__contains__):
        texts = list(group)
        if not is_marker:
            text = _NON_ASCII.sub(lambda _: next(characters), "".join(texts))
            texts = [text, *[""] * (len(texts) - 1)]
        mended += texts
    return mended


def _may_spell(written: str, whole: str) -> bool:
    if _BROKEN not in written:
        return written == whole
    return whole.startswith(written.partition(_BROKEN)[0]) and whole.endswith(written.rpartition(_BROKEN)[2])
