"""One choice of an upstream chunk or message, read from any engine's spelling."""

from __future__ import annotations

from collections.abc import Sequence

from ... import engines
from ...base.codec import Json, as_count, as_object, as_objects, as_text, dumps, omit
from ...base.sse import event_of
from ...harmony.events import CallDelta, Delta
from ...harmony.markers import TERMINATORS
from ...harmony.read.tokens import Vocabulary
from ...stream.facts import Output, SideEvent
from .history import REASONING_KEYS
from .ids import place_of_ids

_TEXT_KEYS = frozenset(("role", "content", *REASONING_KEYS))
_ROUTED = _TEXT_KEYS | {"tool_calls"}
_CALL_KEYS = ("index", "id", "type", "function")
_OTHER_ANSWERS = ("refusal", "function_call", "audio", "tool_calls")
_PLAIN_PAYLOAD = frozenset(("id", "object", "created", "model", "choices", "system_fingerprint", "service_tier"))
_PLAIN_CHOICE = frozenset(("index", "delta", "finish_reason"))
_TERMINATORS = tuple(marker.encode() for marker in TERMINATORS)


class Chunk(Output, gc=False):
    payload: Json
    fields: Json  # of the choice
    message: Json  # its `delta` or `message`
    finish: str | None
    reasoning_key: str | None  # or "both"
    is_whole: bool  # it is an unstreamed message
    is_intact: bool  # `raw` has the right shape to go out, if its text stays as it is
    vocabulary: Vocabulary | None

    @property
    def refusal(self) -> str:
        return as_text(self.message.get("refusal"))

    @property
    def logprobs(self) -> list[Json]:
        return as_objects(as_object(self.fields.get("logprobs")).get("content"))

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

    def show_only(self, answer: str) -> None:
        if hide_in_choice(self.payload, self.fields, self.message, self.delta, answer, self.vocabulary):
            self.is_intact = False


class EmptyChunk(SideEvent, gc=False):
    """A chunk with no choice in it, such as the one with the usage."""

    payload: Json
    is_intact: bool

    def show_only(self, answer: str) -> None:
        if hide_whole_output(self.payload):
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
    return Chunk(
        raw,
        Delta(reasoning, content, calls, ids),
        choice=index,
        ends_message=finish is not None and "message" in fields,
        may_repeat=may_repeat,
        payload=payload,
        fields=fields,
        message=message,
        finish=finish,
        reasoning_key=key,
        is_whole=whole,
        is_intact=is_intact,
        vocabulary=vocabulary,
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
    extra = omit(entry, *_CALL_KEYS)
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


def hide_in_choice(
    payload: Json, choice: Json, message: Json, delta: Delta, answer: str, vocabulary: Vocabulary | None
) -> bool:
    """Keeps hidden text out of all that copies the output. Returns whether the chunk has to be written again."""
    spelled = answer.encode(errors="replace")
    changes = [
        bool(delta.reasoning),
        _remove(message, engines.OTHER_REASONING_FIELDS),
        _remove(choice, engines.WHOLE_OUTPUT_FIELDS),
        hide_whole_output(payload),
        _hide_copied_token(choice, message, delta, answer),
        _hide_logprobs(choice, spelled),
        _hide_ids(*place_of_ids(payload, choice), delta, spelled, vocabulary),
    ]
    return any(changes)


def hide_whole_output(payload: Json) -> bool:
    """Returns whether the chunk had a copy of the whole turn."""
    holder, key = engines.OUTPUT_ID_FIELD
    changes = [_remove(payload, engines.WHOLE_OUTPUT_FIELDS), _remove(as_object(payload.get(holder)), (key,))]
    if not payload.get("choices"):
        ids_holder, key = place_of_ids(payload, {})
        changes.append(_remove(ids_holder, (key,)))
    return any(changes)


def _remove(holder: Json, keys: tuple[str, ...]) -> bool:
    removed = [holder.pop(key, None) for key in keys]
    return any(removed)


def _hide_copied_token(choice: Json, message: Json, delta: Delta, answer: str) -> bool:
    """Together repeats each token in `text` and `token_id`."""
    changed = False
    if choice.get("text") and choice["text"] != answer:
        choice["text"] = answer
        changed = True
    is_all_answer = bool(answer) and answer == delta.content
    if not is_all_answer and message.get("token_id") is not None:
        del message["token_id"]
        changed = True
    return changed


def _hide_logprobs(choice: Json, answer: bytes) -> bool:
    logprobs = choice.get("logprobs")
    if not logprobs or not isinstance(logprobs, dict | list):
        return False
    entries = as_objects(as_object(logprobs).get("content"))
    kept = entries[_span([_bytes_of(entry) for entry in entries], answer)]
    # Any other list, such as the `tokens` of the older format, cannot be aligned.
    others = {key: value for key, value in as_object(logprobs).items() if key == "refusal" or not value}
    choice["logprobs"] = {**others, "content": kept} if kept else None
    return bool(choice["logprobs"] != logprobs)


def _hide_ids(holder: Json, key: str, delta: Delta, answer: bytes, vocabulary: Vocabulary | None) -> bool:
    ids = holder.get(key)
    if not ids or not isinstance(ids, list):
        return False
    if vocabulary and delta.ids:
        tokens = [vocabulary.spell([id]) for id in delta.ids]
    else:
        tokens = [delta.content.encode(errors="replace")] if len(ids) == 1 else []
    holder[key] = ids[_span(tokens, answer)] or None
    return bool(holder[key] != ids)


def _bytes_of(entry: Json) -> bytes:
    try:
        if isinstance(entry.get("bytes"), list):
            return bytes(entry["bytes"])
    except (TypeError, ValueError):
        pass
    return as_text(entry.get("token")).encode(errors="replace")


def _span(tokens: list[bytes], answer: bytes) -> slice:
    """The tokens that spell the answer at the end of `tokens`; none if they do not."""
    end = len(tokens)
    while end and (tokens[end - 1] in _TERMINATORS or not tokens[end - 1]):
        end -= 1
    start = end
    size = 0
    while start and size < len(answer):
        start -= 1
        size += len(tokens[start])
    return slice(start, end) if b"".join(tokens[start:end]) == answer else slice(0)
