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


class Usage:
    __slots__ = ("_earlier_reasoning", "_first", "_generations", "earlier", "latest", "prompt")

    def __init__(self) -> None:
        self.prompt: int | None = None
        self.earlier = 0  # tokens from the generations before this one
        self.latest: Counts | None = None  # as the upstream has reported this generation
        self._first = Counts()
        self._earlier_reasoning = 0
        self._generations = 1

    @property
    def reported(self) -> int | None:
        """What the upstream says this generation has made."""
        return self.latest.generated if self.latest else None

    def note(self, counts: Counts) -> Counts:
        """Returns the usage to show."""
        self.latest = counts
        return counts if self._generations == 1 else self._sum(counts)

    def note_prompt(self, size: int) -> None:
        self.prompt = self.prompt or size or None

    def forget_prompt(self) -> None:
        """Nothing came of it, and the next generation has another."""
        self.prompt = None
        self.latest = None

    def next_generation(self, generated: int) -> None:
        if self.latest and self._generations == 1:
            self._first = self.latest
            self.prompt = self.latest.prompt
        self._earlier_reasoning += self.latest.reasoning if self.latest else 0
        self.earlier += generated
        self.latest = None
        self._generations += 1

    def total(self, generated: int) -> Counts:
        """The usage of the whole response. Where the upstream gave none, `generated` stands in."""
        return self.note(self.latest) if self.latest else self._sum(Counts(generated=generated))

    def _sum(self, latest: Counts) -> Counts:
        return Counts(
            prompt=self.prompt or latest.prompt or 0,
            generated=self.earlier + (latest.generated or 0),
            cached=self._first.cached,  # a later generation finds the prompt in the cache, which says nothing
            reasoning=self._earlier_reasoning + latest.reasoning,
            origin=latest.origin,
            first_origin=self._first.origin,
            is_sum=True,
        )
