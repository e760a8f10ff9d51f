"""Chat chunks and messages, and /v1/completions respelled as them, into facts."""

from __future__ import annotations

from collections.abc import Sequence

from ... import engines
from ...base.codec import Json, as_count, as_object, as_objects, as_text, dumps, load_object
from ...base.errors import Failure, ParseError
from ...base.sse import data_of, event_of
from ...harmony.events import Delta
from ...harmony.markers import TERMINATOR_IDS
from ...harmony.read.engine_text import Content
from ...repairs import Repair
from ...request.refusals import Change
from ...request.upstream_request import UpstreamRequest
from ...stream import facts
from ...stream.facts import Fact, Output
from ...stream.protocols import FastSource, Setup
from ...stream.slots import Kind, SlotFinder
from ..openai_fields import CHAT_USAGE
from . import ids
from .chunk import Chunk, EmptyChunk, read_choice
from .completions import respell_as_chat
from .history import REASONING_KEYS

_WORTH_A_CHUNK = ("choices", "usage", "sglext", "nvext")
_HIDDEN = "Ollama ended the turn with an error that its /v1 stream leaves out"
_HIDDEN_ERROR = Failure(
    f"{_HIDDEN}; most often, the arguments of the model's tool call are not JSON",
    "harmony_error",
    parse_error=ParseError(_HIDDEN),
)

TEXT_SLOTS = dict.fromkeys(("content", *REASONING_KEYS, "text", "arguments"), Kind.TEXT)
_ALWAYS = TEXT_SLOTS | {"usage": Kind.OBJECT, "obfuscation": Kind.OTHER}
_IDS = dict.fromkeys(ids.KEYS, Kind.IDS)
_SLOTS = SlotFinder(_ALWAYS | _IDS | {"logprobs": Kind.OBJECT})
# Where reasoning is excluded, no copy of the output may pass unread.
_SLOTS_WITH_HIDDEN_IDS = SlotFinder(_ALWAYS | _IDS)
_SLOTS_WITHOUT_COPIES = SlotFinder(_ALWAYS)


class ChatSource(FastSource):
    names_finish_reason = True
    ends_at_done = True

    def __init__(self, setup: Setup, request: UpstreamRequest) -> None:
        self.content = Content.ANY_SPELLING if setup.options.is_claimed_by_name else Content.MAYBE_RAW
        self.vocabulary = request.vocabulary
        self._setup = setup
        self._request = request
        self._hides_ids = request.hides_ids
        self._hides_prompt = request.hides_prompt
        self.unparsed_key = ids.PROMPT_KEY if self._hides_prompt else ""
        # Whether its events can be fit to go out as they are.
        self._is_for_the_client = not (request.step or self._hides_ids or request.hides_running_usage)
        self._must_respell = Change.PROMPT in request.made  # the one that has held the prompt

    def feed(self, raw: bytes, payload: Json) -> Sequence[Fact]:
        if payload.get("model") == "" and _hides_an_error(payload):
            return [facts.ResponseEnd(_HIDDEN_ERROR)]
        found = self._read_envelope(payload, whole=False)
        if found and self._must_respell:
            if not any(map(payload.get, _WORTH_A_CHUNK)):
                return found
            raw = event_of(payload)
        choices = payload.get("choices")
        if type(choices) is list and len(choices) == 1 and type(choices[0]) is dict:
            found += self._facts_in(self._read(raw, payload, choices[0], may_repeat=True))
        elif entries := as_objects(choices):
            found.append(self._split(raw, payload, entries))
        else:
            found.append(EmptyChunk(raw, payload, self._is_for_the_client))
        return found

    def feed_whole(self, body: bytes, payload: Json) -> Sequence[Fact] | None:
        entries = as_objects(payload.get("choices"))
        if not entries:
            return None
        found = self._read_envelope(payload, whole=True)
        if found and self._must_respell:
            body = dumps(payload)
        chunks = [self._read(body, payload, entry, whole=True) for entry in entries]
        for chunk in chunks:
            found += self._facts_in(chunk)
        return [*found, facts.ResponseEnd(is_complete=not any(map(_was_cut_off, chunks)))]

    def finder_for(self, output: Output) -> SlotFinder | None:
        if not isinstance(output, Chunk) or output.unrouted or output.has_parts:
            return None
        if output.payload.get("usage") and self._request.step:  # each has to be added up
            return None
        if not self._setup.options.excludes_reasoning:
            return _SLOTS
        return _SLOTS_WITH_HIDDEN_IDS if self._hides_ids else _SLOTS_WITHOUT_COPIES

    def skip(self, delta: Delta, count: int, last: bytes) -> Delta:
        if self._setup.usage.latest and (usage := as_object(as_object(load_object(data_of(last) or b"")).get("usage"))):
            self._setup.usage.note(CHAT_USAGE.read(usage))
        return delta

    def _read_envelope(self, payload: Json, *, whole: bool) -> list[Fact]:
        """Notes the usage, and returns the prompt if that stands here."""
        request = self._request
        usage = payload.get("usage")
        if usage and type(usage) is dict:
            counts = self._setup.usage.note(CHAT_USAGE.read(usage))
            if request.hides_running_usage and payload.get("choices") and not whole:
                del payload["usage"]
            elif counts.is_sum:
                payload["usage"] = CHAT_USAGE.write(counts)
        if ids.PLACES_OF_PROMPT.isdisjoint(payload):
            return []
        prompt = ids.take_prompt(payload, hide=self._hides_prompt)
        return [prompt] if prompt and request.prompt is None else []

    def _read(self, raw: bytes, payload: Json, entry: Json, *, whole: bool = False, may_repeat: bool = False) -> Chunk:
        return read_choice(
            raw,
            payload,
            entry,
            whole=whole,
            is_intact=self._is_for_the_client,
            may_repeat=may_repeat,
            ids=self._take_ids(payload, entry) if self.vocabulary else (),
            vocabulary=self.vocabulary,
        )

    def _take_ids(self, payload: Json, entry: Json) -> Sequence[int]:
        return ids.take_ids(payload, entry, hide=self._hides_ids)

    def _facts_in(self, chunk: Chunk) -> list[Fact]:
        if not chunk.is_intact and chunk.has_parts:
            self._setup.repairs.add(Repair.CONTENT_LIST)
        has_text = bool(chunk.delta.content or chunk.delta.reasoning)
        may_say_more = chunk.finish or chunk.is_whole or chunk.message.get("refusal")
        if has_text and not may_say_more:
            return [chunk]
        found: list[Fact] = []
        if chunk.finish:
            found.append(_finish_of(chunk, chunk.finish))
        if chunk.finish == "content_filter" or chunk.message.get("refusal"):
            found.append(facts.Withheld(chunk.choice))
        found.append(chunk)
        if chunk.has_other_answer:
            found.append(facts.OtherOutput(chunk.choice))
        return found

    def _split(self, raw: bytes, payload: Json, entries: list[Json]) -> Fact:
        payloads = [{**payload, "choices": [entry]} for entry in entries]
        chunks = [self._read(event_of(own), own, own["choices"][0]) for own in payloads]
        found = [fact for chunk in chunks for fact in self._facts_in(chunk)]
        return facts.Split(raw, found, b"".join(chunk.raw for chunk in chunks))


class CompletionsSource(ChatSource):
    names_finish_reason = False  # it knows nothing of calls

    def __init__(self, setup: Setup, request: UpstreamRequest) -> None:
        super().__init__(setup, request)
        self.content = Content.RAW
        self._is_for_the_client = False

    def _read_envelope(self, payload: Json, *, whole: bool) -> list[Fact]:
        respell_as_chat(payload, whole=whole)
        return super()._read_envelope(payload, whole=whole)


class ChatPeeker:
    def __init__(self) -> None:
        self._has_choices = False
        self._has_role = False

    @property
    def may_pass(self) -> bool:
        return self._has_role or not self._has_choices

    def first_text(self, payload: Json, *, whole: bool) -> str | None:
        self._has_choices |= "choices" in payload
        entries = as_objects(payload.get("choices"))
        if not entries:
            return ""
        chunk = read_choice(b"", payload, entries[0], whole=whole)
        self._has_role |= "role" in chunk.message
        text = chunk.delta.reasoning or chunk.delta.content
        return None if not text and (chunk.delta.calls or chunk.finish) else text


def _finish_of(chunk: Chunk, reason: str) -> facts.Finish:
    named = [chunk.fields[key] for key in engines.STOP_STRING_FIELDS if key in chunk.fields]
    return facts.Finish(
        chunk.choice,
        reason,
        is_odd=chunk.fields.get("stop_reason", TERMINATOR_IDS[0]) not in TERMINATOR_IDS,
        stop_string=next(filter(None, map(as_text, named)), None),
        stop_token=next(filter(None, map(as_count, named)), None),
        names_its_stop=bool(named),
    )


def _hides_an_error(chunk: Json) -> bool:
    """Ollama reads its own error as a reply with nothing in it, not even the model's name."""
    is_ollamas = chunk.get("system_fingerprint") == engines.OLLAMA_FINGERPRINT
    return is_ollamas and not any(choice.get("finish_reason") for choice in as_objects(chunk.get("choices")))


def _was_cut_off(message: Chunk) -> bool:
    """Ollama says so with a null. A server that leaves the key out never gives a reason."""
    return message.fields.get("finish_reason", "") is None and not message.delta.calls
