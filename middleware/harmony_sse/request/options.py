"""What a response depends on in its request, so that the parsed request need not be kept."""

from __future__ import annotations

from dataclasses import dataclass

from ..base.codec import Json, as_object, as_objects, as_requested_count, as_text
from ..harmony.tools import Tools


@dataclass(frozen=True, slots=True)
class Asked:
    model: str = ""
    matched: bool = True  # claimed by its model's name, and not by what came back
    stream: bool = False
    tools: Tools = Tools()  # noqa: RUF009 (frozen)
    choices: int = 1
    budget: int | None = None  # tokens
    stop_strings: bool = False
    runs_on: bool = False  # the client wants generation to go on past the end
    exclude_reasoning: bool = False
    reasoning_field: str = "auto"
    usage: bool = False

    @classmethod
    def of(cls, request: Json, *, matched: bool = True, reasoning_field: str = "auto") -> Asked:
        """Reads Chat Completions and Responses requests alike. What is malformed is the upstream's to refuse."""
        budgets = (as_requested_count(request.get(key)) for key in BUDGET_FIELDS)
        nvext = as_object(request.get("nvext"))
        return cls(
            model=as_text(request.get("model")),
            matched=matched,
            stream=bool(request.get("stream")),
            tools=tools_of(request),
            choices=as_requested_count(request.get("n")) or 1,
            budget=next((budget for budget in budgets if budget), None),
            stop_strings=bool(request.get("stop")),
            runs_on=bool(request.get("ignore_eos") or request.get("min_tokens") or nvext.get("ignore_eos")),
            exclude_reasoning=excludes_reasoning(request),
            reasoning_field=reasoning_field,
            usage=bool(as_object(request.get("stream_options")).get("include_usage")),
        )


BUDGET_FIELDS = ("max_completion_tokens", "max_tokens", "max_output_tokens")


def tools_of(request: Json) -> Tools:
    tools = [*as_objects(request.get("tools")), *as_objects(request.get("functions"))]
    nested = [inner for tool in tools for inner in as_objects(tool.get("tools"))]  # in a namespace
    holders = (as_object(tool.get("function") or tool.get("custom") or tool) for tool in (*tools, *nested))
    names = frozenset(as_text(holder.get("name")) for holder in holders)
    return Tools(
        names - {""},
        offered=bool(tools) and "none" not in (request.get("tool_choice"), request.get("function_call")),
        parallel=request.get("parallel_tool_calls") is not False,
        json_answer=wants_json(request),
    )


def wants_json(request: Json) -> bool:
    format = request.get("response_format") or as_object(request.get("text")).get("format")
    return as_object(format).get("type") not in (None, "text")


def excludes_reasoning(request: Json) -> bool:
    return (
        request.get("include_reasoning") in (False, "false")
        or as_object(request.get("reasoning")).get("exclude") is True
    )


def withhold_exclusion(request: Json) -> bool:
    """Engines mishandle both ways to ask for it, so it is done here. Returns whether the request changed."""
    if not excludes_reasoning(request):
        return False
    request.pop("include_reasoning", None)
    if as_object(request.get("reasoning")).pop("exclude", None) is not None and not request["reasoning"]:
        del request["reasoning"]
    return True


def with_budget(request: Json, tokens: int) -> Json:
    budgets = {key: tokens for key in BUDGET_FIELDS if request.get(key)}
    if (as_requested_count(request.get("min_tokens")) or 0) > tokens:
        budgets["min_tokens"] = tokens
    return {**request, **budgets}
