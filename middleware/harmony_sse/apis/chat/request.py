"""How a Chat Completions request is spelled."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from ...base.codec import Json, as_object, as_objects, as_requested_count, omit
from ...engines import OLLAMA_GENERATE, Engine, Tap
from ...harmony.contract import Contract
from ...harmony.markers import END_OF_TURN_IDS, MARKER, TERMINATOR_IDS
from ...request.conversation import Conversation, Message, Options, RawGeneration
from ...request.refusals import Change, Changes
from ...request.upstream_request import ShownPrompt
from .. import openai_fields
from . import completions, generate, history, ids, question

_STREAM_WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
# Past these the engine gets them, as to look for them here would be slow.
_MAX_STOP_STRINGS = 32
_MAX_STOP_CHARS = 256
_KEEP_THE_MATCH = ("include_stop_str_in_output", "no_stop_trim")  # vLLM's, and SGLang's
_CAP_FIELD = "thinking_token_budget"
_CAP_INSIDE = {"reasoning": "max_tokens", "thinking": "budget_tokens"}


class ChatRequest(openai_fields.OpenAIRequest):
    route = "chat/completions"

    def options(self, request: Json) -> Options:
        options = openai_fields.options_of(request)
        forces_call = request.get("tool_choice") not in (None, "auto", "none")
        functions = (as_object(tool.get("function")) for tool in as_objects(request.get("tools")))
        stop_strings = stop_strings_in(request) if not _leaves_stops_to_engine(request, options) else ()
        return replace(
            options,
            stop_strings=stop_strings,
            echoes_prompt=bool(request.get("echo")),
            includes_stop_string=includes_stop_string(request),
            reasoning_cap=reasoning_cap_in(request),
            choices=as_requested_count(request.get("n")) or 1,
            has_stop_strings=bool(request.get("stop") or request.get("stop_regex")),
            stop_tokens=stop_tokens_in(request),
            wants_usage=bool(as_object(request.get("stream_options")).get("include_usage")),
            may_be_tapped=_ids_would_match_the_text(request, is_stopped_here=bool(stop_strings)),
            fits_completions=not _begins_elsewhere(request) and completions.can_honour(request),
            forces_call=forces_call,
            has_strict_tools=any(function.get("strict") for function in functions),
        )

    def contract(self, request: Json, on_bad_call: str, *, checks_all: bool = False) -> Contract:
        contract = super().contract(request, on_bad_call, checks_all=checks_all)
        if contract.format is None:
            return contract
        messages = as_objects(request.get("messages"))
        may_go_on = bool(messages) and messages[-1].get("role") == "assistant"  # some engines continue that unasked
        return contract._replace(format=None) if may_go_on or _begins_elsewhere(request) else contract

    def read(self, request: Json) -> Conversation:
        return Conversation(
            request,
            history.read_messages(request),
            openai_fields.tools_of(request),
            openai_fields.effort_of(request),
            continues_last_message=_begins_elsewhere(request),
        )

    def with_history(self, conversation: Conversation, messages: Sequence[Message], engine: Engine) -> Json:
        pairs = zip(conversation.messages, messages, strict=True)
        return {**conversation.request, "messages": [history.write_message(*pair, engine) for pair in pairs]}

    def with_change(self, request: Json, change: Change, allowed: Changes, engine: Engine) -> Json | None:
        match change:
            case Change.STREAM:
                return None if request.get("stream") else request | _STREAM_WITH_USAGE
            case Change.PROMPT:
                return ids.asking_for_prompt(request, engine)
            case Change.RUNNING_USAGE:
                return _with_running_usage(request)
            case Change.BUDGET:
                return _with_budget_in(engine.only_budget_field, request)
            case Change.WITHHOLD_STOP:
                return omit(request, "stop", *_KEEP_THE_MATCH) | (generate.NO_STOPS if engine.has_ollama_api else {})
            case Change.WITHHOLD_CAP:
                return without_reasoning_cap(request)
            case Change.DESCRIBE_TOOLS:
                return {**request, "tools": list(map(_described, as_objects(request.get("tools"))))}
            case Change.CONTENT_AS_TEXT:
                return history.with_content_as_text(request)
            case Change.EFFORT_AS_FIELD:
                return _with_effort_as_field(request)
            case Change.RENAME:
                return history.with_reasoning_where_it_is_read(request, engine)
            case Change.AVOID_REASONING_CONTENT:
                return history.with_reasoning_moved(request, "reasoning_content", "reasoning")
            case Change.AVOID_REASONING:
                spare = None if Change.AVOID_REASONING_CONTENT in allowed else "reasoning_content"
                return history.with_reasoning_moved(request, "reasoning", spare)
        return super().with_change(request, change, allowed, engine)

    def with_tap(self, request: Json, tap: Tap) -> Json | None:
        return ids.asking_for_ids(request, tap)

    def as_question(self, request: Json, engine: Engine, route: str, *, omitting: int = 0) -> Json:
        if omitting:
            request = {**request, "messages": request["messages"][:-omitting]}
        if route == self.route:
            return question.as_shortest_chat(request, engine)
        return question.as_tokenize_request(request)

    def shown_in(self, answer: bytes) -> ShownPrompt:
        return question.shown_in(answer)

    def is_kept_by_completions(self, request: Json, engine: Engine) -> bool:
        return completions.loses_nothing(request, engine)

    def as_completion(self, request: Json, engine: Engine, raw: RawGeneration) -> Json:
        if engine.raw_route == OLLAMA_GENERATE:
            return generate.generate_request(generate.as_ollama_reads(request), raw)
        return completions.completion_request(request, engine, raw)


def _with_budget_in(field: str, request: Json) -> Json | None:
    budget = openai_fields.budget_of(request)
    return {**request, field: budget} if field and budget and request.get(field) is None else None


def _with_effort_as_field(request: Json) -> Json | None:
    if not isinstance(request.get("reasoning"), dict):
        return None
    effort = request.get("reasoning_effort") or request["reasoning"].get("effort")
    return omit(request, "reasoning") | ({"reasoning_effort": effort} if effort else {})


def _with_running_usage(request: Json) -> Json | None:
    """None where the client gets no usage, or has asked for this itself."""
    options = as_object(request.get("stream_options"))
    if not options.get("include_usage") or options.get("continuous_usage_stats"):
        return None
    return {**request, "stream_options": {**options, "continuous_usage_stats": True}}


def _described(tool: Json) -> Json:
    function = as_object(tool.get("function"))
    return {**tool, "function": {**function, "description": function.get("description") or ""}}


def _begins_elsewhere(request: Json) -> bool:
    """Whether the output does not begin where a turn does."""
    if request.get("add_generation_prompt") is False:
        return True
    return bool(request.get("echo") or request.get("continue_final_message"))


def _leaves_stops_to_engine(request: Json, options: Options) -> bool:
    has_other_choices = (as_requested_count(request.get("n")) or 1) > 1
    return has_other_choices or options.wants_run_on or _begins_elsewhere(request)


def _ids_would_match_the_text(request: Json, *, is_stopped_here: bool) -> bool:
    """A stop string or token is cut from the text but not from the ids. A legacy call has no Harmony of its own."""
    is_stopped_there = request.get("stop_regex") or (request.get("stop") and not is_stopped_here)
    if is_stopped_there or request.get("functions") or _begins_elsewhere(request):
        return False
    stop_tokens = request.get("stop_token_ids")
    return not isinstance(stop_tokens, list) or all(token in TERMINATOR_IDS for token in stop_tokens)


def stop_strings_in(request: Json) -> tuple[str, ...]:
    """None, unless they can all be applied here."""
    stop = request.get("stop")
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, list) or len(strings) > _MAX_STOP_STRINGS:
        return ()
    return tuple(strings) if all(map(_can_be_applied, strings)) else ()


def stop_tokens_in(request: Json) -> frozenset[int]:
    tokens = request.get("stop_token_ids")
    listed = map(as_requested_count, tokens) if isinstance(tokens, list) else ()
    return frozenset(token for token in listed if token is not None and token not in END_OF_TURN_IDS)


def includes_stop_string(request: Json) -> bool:
    return any(request.get(key) is True for key in _KEEP_THE_MATCH)


def reasoning_cap_in(request: Json) -> int | None:
    inner = (as_object(request.get(holder)).get(key) for holder, key in _CAP_INSIDE.items())
    caps = map(as_requested_count, (request.get(_CAP_FIELD), *inner))
    return min((cap for cap in caps if cap is not None), default=None)


def without_reasoning_cap(request: Json) -> Json | None:
    if reasoning_cap_in(request) is None:
        return None
    changed = omit(request, _CAP_FIELD, "thinking", "reasoning")
    if rest := omit(as_object(request.get("reasoning")), "max_tokens"):
        changed["reasoning"] = rest
    return changed


def _can_be_applied(string: object) -> bool:
    """A marker never stands in the answer, so only the engine can stop at one."""
    return isinstance(string, str) and 0 < len(string) <= _MAX_STOP_CHARS and not MARKER.search(string)
