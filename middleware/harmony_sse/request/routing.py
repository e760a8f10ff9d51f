"""What is open to one request on its engine: the routes, and the tap on each."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from ..engines import RAW_ROUTES, Engine, Preference, PromptField, Tap
from ..settings import Settings
from .conversation import Options
from .refusals import Change, Changes, Limitation, usual_changes


def for_engine(options: Options, engine: Engine) -> Options:
    """Raw output has a call as the model wrote it, where the engine's chat route would have mended its name."""
    as_shown = options.tools.as_identifiers() if engine.respells_tools else options.tools
    return replace(options, fits_completions=False) if as_shown is None else replace(options, tools=as_shown)


class Mount(NamedTuple):
    """What follows from the app that the middleware is mounted in. The defaults are the proxy's."""

    may_have_guardrail: bool = False
    may_skip_chat: bool = True  # a first generation may go to another route
    has_completions: bool = True
    may_use_completions: bool = True


class Routing(Struct, frozen=True):
    options: Options
    settings: Settings
    engine: Engine
    limitations: frozenset[Limitation]
    has_library: bool
    mount: Mount = Mount()

    @property
    def may_resume(self) -> bool:
        return self._can_resume and (self.settings.retries > 0 or self.reasoning_cap is not None)

    @property
    def reasoning_cap(self) -> int | None:
        """The tokens after which reasoning is closed, where a resume can then follow."""
        return self.wanted_reasoning_cap if self._can_resume_midway else None

    @property
    def wanted_reasoning_cap(self) -> int | None:
        options = self.options
        reserve = self.settings.answer_reserve
        if options.wants_run_on or not options.is_claimed_by_name:
            return None
        left_by_reserve = options.budget - reserve if options.budget and reserve else None
        caps = (options.reasoning_cap, self.settings.max_reasoning_tokens or None, left_by_reserve)
        return min((cap for cap in caps if cap is not None), default=None)

    @property
    def options_for_reply(self) -> Options:
        """With what follows from the routes."""
        tools = self.options.tools
        return replace(
            self.options,
            tools=tools._replace(may_grow=self.gets_prompt_last and not tools.is_forbidden),
            reasoning_cap=self.reasoning_cap,
            may_have_guardrail=self.mount.may_have_guardrail,
        )

    @property
    def changes(self) -> Changes:
        """What may be done to the request before any refusal."""
        if not self.options.is_claimed_by_name:
            return frozenset()
        changes = usual_changes(self.limitations)
        if not self.options.stop_strings:
            changes -= {Change.WITHHOLD_STOP}
        return changes - {Change.WITHHOLD_CAP} if self.reasoning_cap is None else changes

    @property
    def _may_end_early(self) -> bool:
        """Whether a generation may have to be cancelled, which takes a stream."""
        return bool(self.options.stop_strings) or self.reasoning_cap is not None

    @property
    def begins_with_completions(self) -> bool:
        source = self.settings.source
        has_a_prompt = self.renders_prompt or self.may_ask_for_prompt
        is_wanted = source == "completions" or (self._completions_lose_less and has_a_prompt)
        may_skip_chat = self.mount.may_skip_chat and not self._may_get_a_grammar
        return is_wanted and may_skip_chat and self._may_use_completions

    @property
    def renders_prompt(self) -> bool:
        """Whether a whole prompt may be rendered here. Any other raw generation starts from the upstream's own."""
        is_known = not self.engine.has_template and not self.mount.may_have_guardrail
        return is_known or self.settings.source == "completions"

    @property
    def may_ask_for_prompt(self) -> bool:
        """Whether the upstream may be sent a request for nothing but that."""
        is_in_vain = not self.limitations.isdisjoint((Limitation.PROMPT, Limitation.TAP))
        return self.engine.prompt_field is not None and not is_in_vain and not self.mount.may_have_guardrail

    @property
    def checks_prompt(self) -> bool:
        """Whether the prompt is asked for in any case, to see that the engine has not cut it."""
        may_ask = self.may_ask_for_prompt and (self.settings.tap or self.settings.resume)
        return self.engine.cuts_prompt and may_ask and self.options.is_claimed_by_name

    @property
    def needs_prompt_size(self) -> bool:
        """Whether a prompt that is shown as text has to be counted, as nothing would tell its size after a cancel."""
        return self._may_end_early and (self.options.wants_usage or not self.options.stream)

    @property
    def gets_prompt_last(self) -> bool:
        """Whether the chat route is asked to end its reply with its prompt."""
        can_show_it = self.engine.prompt_field in (PromptField.NVEXT, PromptField.SGLEXT)
        shows_added_tools = self.is_fit_for_tap and (self.engine.tap is not None or self.mount.may_have_guardrail)
        is_of_use = self._may_use_completions or (self.has_library and shows_added_tools)
        return can_show_it and self.settings.tap and is_of_use

    @property
    def would_use_completions_without_ids(self) -> bool:
        """Whether to learn that the chat route sends no ids would move later requests."""
        return self._may_choose and self.engine.prefers_completions is Preference.WITHOUT_IDS

    @property
    def is_fit_for_tap(self) -> bool:
        """Whether nothing in the request stands in the way."""
        options = self.options
        # Without a Harmony grammar, an engine may make a forced call out of output that is no call in Harmony.
        may_invent_the_call = options.forces_call and not (self.engine.strict_tools or self.engine.takes_text)
        return options.may_be_tapped and options.choices == 1 and not may_invent_the_call

    @property
    def is_fit_for_completions(self) -> bool:
        """What the chat route would enforce has to be in the contract, so that it is checked here."""
        options = self.options
        has_another_choice = options.forces_call and not options.contract.forced
        has_another_format = options.tools.json_answer and not options.contract.format
        return options.fits_completions and options.choices == 1 and not (has_another_choice or has_another_format)

    @property
    def _may_get_a_grammar(self) -> bool:
        """Whether the chat route may hold a first generation to what the request asks."""
        options = self.options
        engine = self.engine
        if options.tools.json_answer or (options.forces_call and not engine.ignores_tool_choice):
            return True
        if engine.checks_every_call and options.tools.offered:
            return not (options.contract.checked and self.settings.retries)  # a check and a resume stand in for it
        return options.has_strict_tools and engine.strict_tools

    def additions_on(self, route: str, tap: Tap | None) -> list[Change]:
        """What is asked of the upstream for our own sake, besides that tap. Each may depend on those before it."""
        is_chat = route not in RAW_ROUTES
        # Nothing else would tell the size of the prompt after a cancel.
        needs_usage = self._may_end_early and self.engine.has_running_usage and not self._gets_prompt_first
        wanted = {
            Change.PROMPT: is_chat and self.gets_prompt_last,
            Change.STREAM: tap is Tap.TEXT or self._may_end_early,
            Change.RUNNING_USAGE: is_chat and needs_usage,
        }
        return [change for change, is_wanted in wanted.items() if is_wanted]

    def tap_on(self, route: str) -> Tap | None:
        if not self._has_tap:
            return None
        if route in RAW_ROUTES and self.mount.may_have_guardrail:
            return None  # its text is the whole turn, less only what a guardrail has taken
        tap = self.engine.completions_tap if route in RAW_ROUTES else self.engine.tap
        return tap if self._has_vocabulary else None

    @property
    def _has_vocabulary(self) -> bool:
        """Text needs none of its own, unless a prompt is to be rendered here."""
        can_do_without = self.engine.takes_text and self.options.is_claimed_by_name and not self.renders_prompt
        return self.has_library or can_do_without

    @property
    def _has_tap(self) -> bool:
        return self.settings.tap and self.is_fit_for_tap

    @property
    def _gets_prompt_first(self) -> bool:
        return self.engine.prompt_field is PromptField.WITH_IDS and self._has_tap and self.has_library

    @property
    def _can_resume(self) -> bool:
        return self._can_resume_midway or (self._may_resume_with_a_prompt and self.gets_prompt_last)

    @property
    def _can_resume_midway(self) -> bool:
        """Also a generation that is cancelled, and so never comes to its last chunk."""
        has_a_prompt = self.renders_prompt or self.may_ask_for_prompt or self._gets_prompt_first
        return self._may_resume_with_a_prompt and has_a_prompt

    @property
    def _may_resume_with_a_prompt(self) -> bool:
        return self.settings.resume and self._may_use_completions

    @property
    def _may_use_completions(self) -> bool:
        is_fit = self.engine.completions and self.mount.may_use_completions
        has_the_route = is_fit or self.settings.source == "completions"
        is_open = has_the_route and self._has_vocabulary and Limitation.COMPLETIONS not in self.limitations
        return is_open and self.is_fit_for_completions

    @property
    def _may_choose(self) -> bool:
        """`resume=false` keeps every request off the raw route, and a gateway's chat route must not be skipped."""
        return self.settings.source == "auto" and self.settings.resume and not self.mount.may_have_guardrail

    @property
    def _completions_lose_less(self) -> bool:
        if self.would_use_completions_without_ids:
            return Limitation.NO_IDS in self.limitations
        return self._may_choose and self.engine.prefers_completions is Preference.ALWAYS
