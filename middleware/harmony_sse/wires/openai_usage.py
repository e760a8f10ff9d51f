"""Usage objects. Chat Completions and Responses differ only in what they call the two counts."""

from __future__ import annotations

from ..base.codec import Json, as_count, as_object
from ..pipeline.usage import Counts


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
