"""One choice of an upstream chunk or message, read from any engine's spelling."""

from __future__ import annotations

from collections.abc import Sequence

from ...base.codec import Json, as_count, as_object, as_objects, as_text, dumps
from ...base.sse import event_of
from ...harmony.delta import CallDelta, Delta
from ...harmony.tokens import Vocabulary
from ...pipeline.facts import Output, SideEvent
from . import exclusion
from .history import REASONING_KEYS

_TEXT_KEYS = frozenset(("role", "content", *REASONING_KEYS))
_ROUTED = _TEXT_KEYS | {"tool_calls"}
_CALL_KEYS = ("index", "id", "type", "function")
_OTHER_ANSWERS = ("refusal", "function_call", "audio", "tool_calls")
_PLAIN_PAYLOAD = frozenset(("id", "object", "created", "model", "choices", "system_fingerprint", "service_tier"))
_PLAIN_CHOICE = frozenset(("index", "delta", "finish_reason"))


class Chunk(Output, gc=False):
    payload: Json
    fields: Json  # of the choice
    message: Json  # its `delta` or `message`
    finish: str | None
    reasoning_key: str | None  # or "both"
    is_whole: bool  # it is an unstreamed message
    is_intact: bool  # `raw` has the right shape to go out, if its text stays as it is
    vocabulary: Vocabulary | None

    @classmethod
    def of(cls, output: Output) -> Chunk:
        """Output of another format has nothing that a chat sink could reuse."""
        if isinstance(output, Chunk):
            return output
        return cls(b"", output.delta, output.choice, False, False, {}, {}, {}, None, None, False, False, None)

    @property
    def refusal(self) -> str:
        return as_text(self.message.get("refusal"))

    @property
    def has_parts(self) -> bool:
        return not isinstance(self.message.get("content") or "", str)

    @property
    def has_other_answer(self) -> bool:
        return bool(self.message) and not self.delta.calls and any(map(self.message.get, _OTHER_ANSWERS))

    @property
    def unrouted(self) -> Json:
        """The fields of the message that pass as they are."""
        if _TEXT_KEYS.issuperset(self.message):
            return {}
        fields = {key: value for key, value in self.message.items() if key not in _ROUTED and value is not None}
        if self.message.get("tool_calls") and not self.delta.calls:
            fields["tool_calls"] = self.message["tool_calls"]
        return fields

    @property
    def has_extras(self) -> bool:
        """Whether it carries something besides text that a client could miss."""
        if _has_other_values(self.fields, _PLAIN_CHOICE) or _has_other_values(self.payload, _PLAIN_PAYLOAD):
            return True
        return bool(self.message) and bool(self.unrouted)

    def must_be_rewritten(self) -> None:
        self.is_intact = False

    def hide_reasoning(self, answer: str) -> None:
        if exclusion.hide_in_choice(self.payload, self.fields, self.message, self.delta, answer, self.vocabulary):
            self.is_intact = False


class EmptyChunk(SideEvent, gc=False):
    """A chunk with no choice in it, such as the one with the usage."""

    payload: Json
    is_intact: bool

    def hide_reasoning(self, answer: str) -> None:
        if exclusion.hide_whole_output(self.payload):
            self.raw = event_of(self.payload)


def read_choice(
    raw: bytes,
    payload: Json,
    fields: Json,
    *,
    whole: bool,
    is_intact: bool = True,
    may_repeat: bool = False,
    ids: Sequence[int] = (),
    vocabulary: Vocabulary | None = None,
) -> Chunk:
    message = fields.get("message" if whole else "delta")
    if type(message) is not dict:
        message = as_object(fields.get("message") or fields.get("delta"))
        is_intact = False
    index = fields.get("index")
    if type(index) is not int or index < 0:
        index = 0
        is_intact = False

    reasoning, key = _reasoning_in(message)
    if key == "reasoning" and message.get("reasoning_content") == "":
        is_intact = False  # beside an empty one, some clients lose the reasoning
    content = message.get("content") or ""
    if type(content) is not str:
        reasoning, content = _read_parts(reasoning, content)
        is_intact = False
    calls: Sequence[CallDelta] = ()
    if message.get("tool_calls"):
        entries = _function_calls(message)
        calls = [_read_call(entry, position, whole) for position, entry in enumerate(entries)]
        is_intact = is_intact and all(map(_is_well_formed, entries))

    reason = fields.get("finish_reason")
    finish = str(reason) if reason else None
    delta = Delta(reasoning, content, calls, ids)
    ends_message = finish is not None and "message" in fields
    return Chunk(
        raw, delta, index, ends_message, may_repeat, payload, fields, message, finish, key, whole, is_intact, vocabulary
    )


def _has_other_values(fields: Json, usual: frozenset[str]) -> bool:
    for key, value in fields.items():  # noqa: SIM110 (each held event comes here, and a generator costs twice as much)
        if value is not None and key not in usual:
            return True
    return False


def _reasoning_in(message: Json) -> tuple[str, str | None]:
    """The text, and the field that it stands in."""
    new = message.get("reasoning")
    old = message.get("reasoning_content")
    if new and type(new) is str:
        return new, "both" if old else "reasoning"
    if old and type(old) is str:
        return old, "reasoning_content"
    return "", None


def _read_parts(reasoning: str, content: object) -> tuple[str, str]:
    """Databricks sends content as a list of typed parts."""
    thoughts = [reasoning]
    texts = []
    for part in content if isinstance(content, list) else [content]:
        fields = part if isinstance(part, dict) else {"text": part}
        if fields.get("type") in (None, "text", "output_text"):
            texts.append(as_text(fields.get("text")))
        else:
            thoughts += (as_text(holder.get("text")) for holder in (fields, *as_objects(fields.get("summary"))))
    return "".join(thoughts), "".join(texts)


def _function_calls(message: Json) -> list[Json]:
    """Beside a call of another type, they all pass as any unknown field does."""
    entries = as_objects(message["tool_calls"])
    return entries if all(entry.get("type") in (None, "", "function") for entry in entries) else []


def _read_call(entry: Json, position: int, whole: bool) -> CallDelta:
    function = as_object(entry.get("function"))
    arguments = function.get("arguments")
    if not isinstance(arguments, str):
        arguments = "" if arguments is None else dumps(arguments).decode()
    extra = {key: value for key, value in entry.items() if key not in _CALL_KEYS}
    index = position if whole else as_count(entry.get("index"))
    return CallDelta(index, as_text(entry.get("id")), as_text(function.get("name")), arguments, extra or None, whole)


def _is_well_formed(entry: Json) -> bool:
    """A call's first delta needs its type, and a later one must not have a null there."""
    function = as_object(entry.get("function"))
    if not isinstance(function.get("arguments"), str | None):
        return False
    if as_text(function.get("name")):
        return entry.get("type") == "function"
    return entry.get("type", "function") is not None
