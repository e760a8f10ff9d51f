"""What Chat Completions and Responses spell alike. Whatever changes a request returns a new one."""

from __future__ import annotations

from ..base import schemas
from ..base.codec import Json, as_count, as_object, as_objects, as_requested_count, as_text, omit
from ..engines import Engine
from ..harmony.contract import Contract, Format
from ..harmony.tools import Tools
from ..request.conversation import Options, RequestFormat, Tool
from ..request.refusals import Change, Changes
from ..stream.usage import Counts

BUDGET_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
TEMPLATE_FIELDS = ("chat_template_kwargs", "chat_template_args")  # the second is Dynamo's
_EFFORT_INSIDE = {"reasoning": "effort", **dict.fromkeys(TEMPLATE_FIELDS, "reasoning_effort")}
_NEAREST = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}


class OpenAIRequest(RequestFormat):
    """What both formats ask, and change, alike."""

    def contract(self, request: Json, on_bad_call: str, *, checks_all: bool = False) -> Contract:
        entries = [_fields_of(entry) for entry in as_objects(request.get("tools"))]
        parameters = {as_text(fields.get("name")): fields.get("parameters") for fields in entries}
        strict = frozenset(as_text(fields.get("name")) for fields in entries if fields.get("strict") is True)
        recovers = on_bad_call == "recover"
        checked = frozenset(parameters) if recovers or checks_all else strict
        forced = _forced_tools(request)
        return Contract(
            forced,
            checked,
            {name: schemas.as_bytes(parameters[name]) for name in forced | checked},
            _format_of(request),
            needs_json=on_bad_call != "pass",
            recovers_bad_calls=recovers,
            stands_for_a_grammar=checks_all,
        )

    def with_change(self, request: Json, change: Change, allowed: Changes, engine: Engine) -> Json | None:
        match change:
            case Change.EFFORT:
                return _with_nearest_effort(request)
            case Change.WITHHOLD_EXCLUSION:
                return _without_exclusion(request)
            case Change.UNFORCE:
                return _with_choice_left_open(request)
        return None

    def with_budget(self, request: Json, tokens: int) -> Json:
        budgets = {key: tokens for key in BUDGET_FIELDS if request.get(key)}
        if (as_requested_count(request.get("min_tokens")) or 0) > tokens:
            budgets["min_tokens"] = tokens
        return request | budgets


def options_of(request: Json) -> Options:
    run_on_fields = (request.get("ignore_eos"), request.get("min_tokens"))
    return Options(
        model=as_text(request.get("model")),
        stream=bool(request.get("stream")),
        tools=_offer(request),
        budget=budget_of(request),
        wants_run_on=any(run_on_fields) or bool(as_object(request.get("nvext")).get("ignore_eos")),
        excludes_reasoning=_excludes_reasoning(request),
    )


def budget_of(request: Json) -> int | None:
    budgets = map(as_requested_count, map(request.get, BUDGET_FIELDS))
    return next(filter(None, budgets), None)


def tools_of(request: Json) -> tuple[Tool, ...]:
    return tuple(map(_tool, as_objects(request.get("tools"))))


def wants_json(request: Json) -> bool:
    return _response_format(request).get("type") not in (None, "text")


def _response_format(request: Json) -> Json:
    return as_object(request.get("response_format") or as_object(request.get("text")).get("format"))


def _format_of(request: Json) -> Format | None:
    """Chat has the schema under the name of its kind, and Responses beside it. Some engines take one for any object."""
    fields = _response_format(request)
    schema = as_object(fields.get("json_schema") or fields).get("schema")
    if fields.get("type") == "json_object":
        return Format.of(schema or {"type": "object"})
    return Format.of(schema) if fields.get("type") == "json_schema" else None


def effort_of(request: Json) -> str:
    inner = (as_object(request.get(holder)).get(key) for holder, key in _EFFORT_INSIDE.items())
    effort = request.get("reasoning_effort") or next(filter(None, inner), "")
    return str(effort)


def _with_nearest_effort(request: Json) -> Json | None:
    changes: Json = {}
    if nearest := nearest_effort(request.get("reasoning_effort")):
        changes["reasoning_effort"] = nearest
    for holder, key in _EFFORT_INSIDE.items():
        if nearest := nearest_effort(as_object(request.get(holder)).get(key)):
            changes[holder] = {**request[holder], key: nearest}
    return request | changes if changes else None


def _without_exclusion(request: Json) -> Json | None:
    """Engines mishandle both ways to exclude reasoning, so it is done here."""
    if not _excludes_reasoning(request):
        return None
    changed = omit(request, "include_reasoning")
    reasoning = as_object(request.get("reasoning"))
    if "exclude" in reasoning:
        changed["reasoning"] = omit(reasoning, "exclude")
        if not changed["reasoning"]:
            del changed["reasoning"]
    return changed


def _excludes_reasoning(request: Json) -> bool:
    if request.get("include_reasoning") in (False, "false"):
        return True
    return as_object(request.get("reasoning")).get("exclude") is True


def _with_choice_left_open(request: Json) -> Json | None:
    """The contract still holds the turn to it."""
    forced = _forced_tools(request)
    allowed = [entry for entry in as_objects(request.get("tools")) if _tool(entry).name in forced]
    return request | {"tools": allowed, "tool_choice": "auto"} if forced else None


def _forced_tools(request: Json) -> frozenset[str]:
    """A call of any other kind than a function's would not be seen as one here, so then none is forced."""
    choice = request.get("tool_choice")
    if choice in (None, "auto", "none"):
        return frozenset()
    tools = tools_of(request)
    if any(tool.kind != "function" for tool in tools):
        return frozenset()
    declared = frozenset(tool.name for tool in tools)
    fields = as_object(choice)
    if fields.get("type") == "function":
        return declared & {_tool(fields).name}
    subset = as_object(fields.get("allowed_tools")) or fields
    if subset.get("mode") == "required":
        return declared & {_tool(entry).name for entry in as_objects(subset.get("tools"))}
    return declared if choice == "required" else frozenset()


def _fields_of(entry: Json) -> Json:
    """Chat has a tool's fields under the name of its kind, and Responses beside it."""
    return as_object(entry.get("function") or entry.get("custom") or entry)


def _tool(entry: Json) -> Tool:
    fields = _fields_of(entry)
    return Tool(
        as_text(fields.get("name")), as_text(entry.get("type")), fields.get("description"), fields.get("parameters")
    )


def _offer(request: Json) -> Tools:
    entries = [*as_objects(request.get("tools")), *as_objects(request.get("functions"))]
    in_namespaces = [inner for entry in entries for inner in as_objects(entry.get("tools"))]
    is_forbidden = "none" in (request.get("tool_choice"), request.get("function_call"))
    has_stored_prompt = bool(as_object(request.get("prompt")))  # the upstream keeps it, and may have tools in it
    return Tools(
        frozenset(_tool(entry).name for entry in (*entries, *in_namespaces)) - {""},
        offered=(bool(entries) or has_stored_prompt) and not is_forbidden,
        is_forbidden=is_forbidden,
        parallel=request.get("parallel_tool_calls") is not False,
        json_answer=wants_json(request),
        bare_text=frozenset(_tool(entry).name for entry in entries if entry.get("type") == "custom"),
    )


def nearest_effort(effort: object) -> str | None:
    """None for an effort that needs no change, or that is nobody's."""
    return _NEAREST.get(as_text(effort).strip().lower())


class UsageFormat:
    def __init__(self, prompt: str, generated: str) -> None:
        self._prompt = prompt
        self._generated = generated
        self._prompt_details = f"{prompt}_details"
        self._generated_details = f"{generated}_details"

    def read(self, usage: Json) -> Counts:
        prompt_details = usage.get(self._prompt_details)
        generated_details = usage.get(self._generated_details)
        return Counts(
            as_count(usage.get(self._prompt)),
            as_count(usage.get(self._generated)),
            _count_in(prompt_details, "cached_tokens") if prompt_details else 0,
            _count_in(generated_details, "reasoning_tokens") if generated_details else 0,
            usage,
        )

    def write(self, counts: Counts) -> Json:
        """For counts that were read in this format, whose other fields are kept."""
        origin = as_object(counts.origin)
        if not counts.is_sum:
            return origin
        usage = {**origin, **self._totals(counts)}
        if first_details := as_object(counts.first_origin).get(self._prompt_details):
            usage[self._prompt_details] = first_details
        elif _count_in(usage.get(self._prompt_details), "cached_tokens"):
            usage[self._prompt_details] = {**usage[self._prompt_details], "cached_tokens": 0}
        if counts.reasoning:
            details = as_object(origin.get(self._generated_details))
            usage[self._generated_details] = {**details, "reasoning_tokens": counts.reasoning}
            if "reasoning_tokens" in origin:  # SGLang has it in both places
                usage["reasoning_tokens"] = counts.reasoning
        return usage

    def translate(self, counts: Counts) -> Json:
        """For counts that were read in another format."""
        return {
            **self._totals(counts),
            self._prompt_details: {"cached_tokens": counts.cached},
            self._generated_details: {"reasoning_tokens": counts.reasoning},
        }

    def _totals(self, counts: Counts) -> Json:
        prompt = counts.prompt or 0
        generated = counts.generated or 0
        return {self._prompt: prompt, self._generated: generated, "total_tokens": prompt + generated}


def _count_in(details: object, key: str) -> int:
    return as_count(as_object(details).get(key)) or 0


CHAT_USAGE = UsageFormat("prompt_tokens", "completion_tokens")
RESPONSES_USAGE = UsageFormat("input_tokens", "output_tokens")
