"""Seeded slices of the mutation corpus and of the real texts. `make corpus` runs them whole."""

import re

import anyio
import pytest

from tests.stress import real_texts
from tests.support.corpus import broken_promises, damaged, read

# With one damage, these are the only ways to break a promise. docs/robustness.md lists them.
AMBIGUOUS = re.compile(
    r"commentary <\|constrain\|>json<\|message\|>"  # the recipient is gone
    r"|<\|channel\|>(commentary|<\|message\|>)A0x"  # nothing shows that a preamble is one
)


@pytest.mark.parametrize("start", range(0, 3000, 300))
def test_the_promises_hold_on_damaged_turns(start):
    for sample in map(damaged, range(start, start + 300)):
        for result in (read([sample.text], sample.finish), read([sample.ids], sample.finish, ids=True)):
            broken = broken_promises(sample, result)
            assert not broken & {"1 reasoning as answer", "5 marker"}, sample.text
            assert len(sample.damages) > 1 or not broken or AMBIGUOUS.search(sample.text) or result[3] == "error", (
                sample.text
            )


def test_real_texts_are_not_repaired():
    samples = real_texts.texts(700)
    assert sum("<|" in text for text in samples) > 100
    assert [change for change in anyio.run(real_texts.changed, samples) if not real_texts.is_allowed(*change)] == []
