"""The ways into an engine that are open to one request: its routes, and its tap on each."""

from __future__ import annotations

from dataclasses import dataclass

from ..engines import Engine, Preference, Tap
from ..settings import Settings
from .options import Options
from .refusals import Lesson
from .upstream_request import COMPLETIONS


def for_engine(options: Options, engine: Engine, settings: Settings) -> Options:
    """Tokens show a call as the model wrote it, where the engine's deltas would have mended its name and text."""
    if engine.tap is not Tap.LOGPROBS or not settings.tap:
        return options
    # Its own calls come whole, and one of them may have to take the place of a call that was read from tokens.
    tools = options.tools._replace(streams=False)
    as_shown = tools.as_identifiers() if engine.respells_tools else tools
    if as_shown is None:
        return options._replace(may_be_tapped=False)
    return options._replace(tools=as_shown)


@dataclass(frozen=True, slots=True)
class Ways:
    options: Options
    settings: Settings
    engine: Engine
    lessons: frozenset[Lesson]
    has_library: bool
    is_next_to_engine: bool  # no code of the host's own stands behind the chat route

    @property
    def may_resume(self) -> bool:
        return self.settings.resume and self.settings.retries > 0 and self._may_use_completions

    @property
    def begins_with_completions(self) -> bool:
        source = self.settings.source
        is_wanted = source == "completions" or (source == "auto" and self._completions_lose_less)
        return is_wanted and self._may_use_completions

    @property
    def would_use_completions_without_ids(self) -> bool:
        """Whether to learn that the chat route sends no ids would move later requests."""
        return self._may_choose and self.engine.prefers_completions is Preference.WITHOUT_IDS

    def tap_on(self, route: str) -> Tap | None:
        options = self.options
        # Without a Harmony grammar, an engine may make a forced call out of output that is no call in Harmony.
        may_invent_the_call = options.forces_call and not self.engine.strict_tools
        is_on = self.settings.tap and self.settings.mode == "repair"
        is_allowed = is_on and options.may_be_tapped and options.choices == 1
        if not is_allowed or may_invent_the_call:
            return None
        tap = self.engine.completions_tap if route == COMPLETIONS else self.engine.tap
        return tap if self.has_library or tap is Tap.LOGPROBS else None

    @property
    def _may_use_completions(self) -> bool:
        options = self.options
        has_the_route = self.engine.completions or self.settings.source == "completions"
        if not has_the_route or not self.has_library or Lesson.COMPLETIONS in self.lessons:
            return False
        needs_a_grammar = options.has_strict_tools and self.engine.strict_tools
        return options.fits_completions and options.choices == 1 and not needs_a_grammar

    @property
    def _may_choose(self) -> bool:
        """`resume=false` keeps every request off /v1/completions, and a gateway's chat route must not be skipped."""
        return self.settings.source == "auto" and self.settings.resume and self.is_next_to_engine

    @property
    def _completions_lose_less(self) -> bool:
        if self.would_use_completions_without_ids:
            return not self.lessons.isdisjoint((Lesson.NO_IDS, Lesson.TAP))
        return self._may_choose and self.engine.prefers_completions is Preference.ALWAYS
