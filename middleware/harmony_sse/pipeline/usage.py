"""Usage over several generations: the prompt once, and all that was generated as far as it is known."""

from __future__ import annotations

from ..base.codec import Json, as_count, as_object


class Ledger:
    __slots__ = ("_earlier_reasoning", "_first", "_input", "_output", "_several", "earlier", "latest", "prompt")

    def __init__(self, input: str, output: str) -> None:
        """The arguments name the two counts, which the APIs spell differently."""
        self._input, self._output = input, output
        self.prompt: int | None = None
        self.earlier = 0  # tokens from the generations before this one
        self.latest: Json | None = None  # this generation's own usage
        self._first: Json = {}
        self._earlier_reasoning = 0
        self._several = False

    @property
    def reported(self) -> int | None:
        """What the upstream says this generation has made."""
        return as_count(self.latest.get(self._output)) if self.latest else None

    def note(self, usage: Json) -> Json:
        """Returns the usage to show: `usage` itself while there has been only one generation."""
        self.latest = usage
        return self._total(usage) if self._several else usage

    def note_prompt(self, size: int) -> None:
        self.prompt = self.prompt or size or None

    def next_generation(self, generated: int) -> None:
        if self.latest and not self._several:
            self._first = self.latest
            self.prompt = as_count(self.latest.get(self._input))
        self._earlier_reasoning += self._reasoning(self.latest or {})
        self.earlier += generated
        self.latest, self._several = None, True

    def total(self, generated: int) -> Json:
        """The usage of the whole response. Where the upstream gave none, `generated` stands in."""
        return self.note(self.latest) if self.latest else self._total({self._output: generated})

    def _reasoning(self, usage: Json) -> int:
        return as_count(as_object(usage.get(f"{self._output}_details")).get("reasoning_tokens")) or 0

    def _total(self, usage: Json) -> Json:
        prompt = self.prompt or as_count(usage.get(self._input)) or 0
        generated = self.earlier + (as_count(usage.get(self._output)) or 0)
        total = {**usage, self._input: prompt, self._output: generated, "total_tokens": prompt + generated}
        # A later generation finds the prompt in the cache, which says nothing about the request.
        cache = f"{self._input}_details"
        if details := self._first.get(cache):
            total[cache] = details
        elif as_object(total.get(cache)).get("cached_tokens"):
            total[cache] = {**total[cache], "cached_tokens": 0}
        if reasoning := self._earlier_reasoning + self._reasoning(usage):
            key = f"{self._output}_details"
            total[key] = {**as_object(usage.get(key)), "reasoning_tokens": reasoning}
        return total
