"""What a request asks for, apart from its conversation. It is small, so it is kept while the response streams."""

from __future__ import annotations

from msgspec import Struct

from ..harmony.tools import Tools


class Options(Struct, frozen=True):
    model: str = ""
    is_claimed_by_name: bool = True  # if not, only its response can make it ours
    stream: bool = False
    tools: Tools = Tools()
    choices: int = 1
    budget: int | None = None  # tokens
    has_stop_strings: bool = False
    stop_tokens: frozenset[int] = frozenset()  # the client's own, besides those that end any turn
    stop_strings: tuple[str, ...] = ()  # where they are applied here, and not by the engine
    includes_stop_string: bool = False
    reasoning_cap: int | None = None  # tokens
    forced_tools: frozenset[str] = frozenset()  # the turn has to end in a call to one of them
    wants_run_on: bool = False  # generation is to go on past the end of the turn
    wants_usage: bool = False
    echoes_prompt: bool = False  # the output begins with some of it
    excludes_reasoning: bool = False
    reasoning_field: str = "auto"

    # What may be done for it.
    may_have_guardrail: bool = False  # between the engine and us
    may_be_retried: bool = True
    may_be_tapped: bool = False
    fits_completions: bool = False  # a rendered prompt would give all that it relies on
    forces_call: bool = False
    has_strict_tools: bool = False
