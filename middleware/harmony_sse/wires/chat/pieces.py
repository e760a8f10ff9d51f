"""Reads one choice of an upstream chunk or message, in any engine's spelling."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

from ...base.codec import Json, as_count, as_object, as_objects, as_text, dumps
from ...harmony.delta import CallDelta

REASONING_KEYS = ("reasoning", "reasoning_content")
ROUTED = frozenset(("role", "content", "tool_calls", *REASONING_KEYS))
_CALL_KEYS = ("index", "id", "type", "function")
_OTHER_ANSWERS = ("refusal", "function_call", "audio", "tool_calls")


class Piece(Struct, gc=False):
    raw: bytes  # the event as it came
    chunk: Json
    choice: Json
    delta: Json
    index: int
    reasoning: str
    content: str
    finish: str | None
    intact: bool  # whether `raw` has the right shape to go out, if its text stays as it is
    key: str | None = None  # the reasoning's field, or "both"
    calls: Sequence[CallDelta] = ()
    ids: Sequence[int] = ()
    listed: bool = False  # content came as a list of parts

    @property
    def extras(self) -> Json:
        """The fields of the delta that are not routed here."""
        extras = {key: value for key, value in self.delta.items() if key not in ROUTED and value is not None}
        if self.delta.get("tool_calls") and not self.calls:
            extras["tool_calls"] = self.delta["tool_calls"]
        return extras

    @property
    def has_other_answer(self) -> bool:
        return not self.calls and any(map(self.delta.get, _OTHER_ANSWERS))


def read_choice(raw: bytes, chunk: Json, choice: Json, intact: bool, whole: bool = False) -> Piece:
    delta = choice.get("message" if whole else "delta")
    if type(delta) is not dict:
        delta, intact = as_object(choice.get("message") or choice.get("delta")), False
    index = choice.get("index")
    if type(index) is not int or index < 0:
        index, intact = 0, False
    finish = choice.get("finish_reason")
    content = delta.get("content") or ""
    piece = Piece(raw, chunk, choice, delta, index, "", content, str(finish) if finish else None, intact)
    if "reasoning" in delta or "reasoning_content" in delta:
        _read_reasoning(piece, delta)
    if type(content) is not str:
        _read_parts(piece, content)
    if calls := delta.get("tool_calls"):
        _read_calls(piece, as_objects(calls), whole)
    return piece


def _read_reasoning(piece: Piece, delta: Json) -> None:
    new, old = delta.get("reasoning"), delta.get("reasoning_content")
    if new and type(new) is str:
        piece.reasoning, piece.key = new, "both" if old else "reasoning"
        piece.intact &= old != ""  # beside an empty one, some clients lose the reasoning
    elif old and type(old) is str:
        piece.reasoning, piece.key = old, "reasoning_content"


def _read_parts(piece: Piece, content: object) -> None:
    """Databricks sends content as a list of typed parts."""
    reasoning, text = [piece.reasoning], []
    for part in content if isinstance(content, list) else [content]:
        fields = part if isinstance(part, dict) else {"text": part}
        if fields.get("type") in (None, "text", "output_text"):
            text.append(as_text(fields.get("text")))
        else:
            reasoning += (as_text(holder.get("text")) for holder in (fields, *as_objects(fields.get("summary"))))
    piece.reasoning, piece.content = "".join(reasoning), "".join(text)
    piece.intact, piece.listed = False, True


def _read_calls(piece: Piece, calls: list[Json], whole: bool) -> None:
    if any(call.get("type") not in (None, "", "function") for call in calls):
        return  # not function calls: they pass as any unknown field does
    read = []
    for position, call in enumerate(calls):
        function = as_object(call.get("function"))
        name, arguments = as_text(function.get("name")), function.get("arguments")
        if arguments is not None and not isinstance(arguments, str):
            arguments, piece.intact = dumps(arguments).decode(), False
        piece.intact &= call.get("type") == "function" if name else call.get("type", "function") is not None
        extra = {key: value for key, value in call.items() if key not in _CALL_KEYS} or None
        index = position if whole else as_count(call.get("index"))
        read.append(CallDelta(index, as_text(call.get("id")), name, arguments or "", extra, whole))
    piece.calls = read
