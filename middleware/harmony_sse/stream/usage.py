"""Usage over several generations: the prompt once, and all that was generated as far as it is known."""

from __future__ import annotations

from msgspec import Struct


class Counts(Struct, frozen=True, gc=False):
    """Tokens."""

    prompt: int | None = None
    generated: int | None = None
    cached: int = 0  # of the prompt
    reasoning: int = 0  # of those generated
    # The upstream's own usage objects, for a sink of the same format: this generation's, and the first's.
    origin: object = None
    first_origin: object = None
    is_sum: bool = False  # it differs from `origin`, or there is none

    @property
    def lacks_the_prompt(self) -> bool:
        """Whether it was made up here with nothing to tell the prompt's size. A 0 there would be billed as true."""
        return self.is_sum and self.prompt is None


class Usage:
    def __init__(self) -> None:
        self.prompt: int | None = None
        self.earlier = 0  # tokens from the generations before this one
        self.latest: Counts | None = None  # as the upstream has reported this generation
        self._first: Counts | None = None  # set once there is a second generation
        self._earlier_reasoning = 0
        self._seen_reasoning = 0  # in this generation, as counted here
        self._is_raw = False

    @property
    def reported(self) -> int | None:
        """What the upstream says this generation has made."""
        return self.latest.generated if self.latest else None

    def note(self, counts: Counts) -> Counts:
        """Returns the usage to show."""
        self.latest = counts
        is_true = self._first is None and counts.reasoning == self._reasoning
        return counts if is_true else self._sum(counts)

    def note_prompt(self, size: int) -> None:
        self.prompt = self.prompt or size or None

    def note_route(self, *, is_raw: bool) -> None:
        """On a raw route the engine does not know which tokens are reasoning."""
        self._is_raw = is_raw

    def count_reasoning(self, tokens: int) -> None:
        self._seen_reasoning += tokens

    def forget_prompt(self) -> None:
        """Nothing came of it, and the next generation has another."""
        self.prompt = None
        self.latest = None

    def next_generation(self, generated: int) -> None:
        if self._first is None:
            self._first = self.latest or Counts()
            self.prompt = self._first.prompt or self.prompt
        self._earlier_reasoning += self._reasoning
        self.earlier += generated
        self.latest = None
        self._seen_reasoning = 0

    def total(self, generated: int) -> Counts:
        """The usage of the whole response. Where the upstream gave none, `generated` stands in."""
        return self.note(self.latest) if self.latest else self._sum(Counts(generated=generated))

    @property
    def _reasoning(self) -> int:
        """Of this generation."""
        latest = self.latest
        if latest is None:
            return self._seen_reasoning
        if latest.reasoning or not self._is_raw:
            return latest.reasoning
        return min(self._seen_reasoning, latest.generated or 0)

    def _sum(self, latest: Counts) -> Counts:
        first = self._first or latest  # a later generation finds the prompt in the cache, which says nothing
        return Counts(
            prompt=self.prompt or latest.prompt or None,
            generated=self.earlier + (latest.generated or 0),
            cached=first.cached,
            reasoning=self._earlier_reasoning + self._reasoning,
            origin=latest.origin,
            first_origin=first.origin,
            is_sum=True,
        )
