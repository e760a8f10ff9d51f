"""Seeded slices of the mutation corpus and of the real texts. `make corpus` runs them whole."""

import re

import anyio
import pytest

from tests.support import real_texts
from tests.support.corpus import broken_promises, damaged, damaged_as_models_do, is_right, read_every_way

# With one damage, this is the only way to break a promise from ids or raw text: nothing shows that a preamble is one.
AMBIGUOUS = re.compile(r"<\|channel\|>(commentary|<\|message\|>)A0x")


@pytest.mark.parametrize("start", range(0, 3000, 300))
def test_the_promises_hold_on_damaged_turns(start):
    for sample in map(damaged, range(start, start + 300)):
        results = read_every_way(sample)
        for result in (results["completions text"], results["ids"]):
            broken = broken_promises(sample, result)
            assert not broken & {"1 reasoning as answer", "5 marker"}, sample.text
            if len(sample.damages) == 1 and result[3] != "error":
                assert not broken or AMBIGUOUS.search(sample.text), sample.text


def test_the_kinds_of_damage_that_models_do_are_all_mended():
    for sample in map(damaged_as_models_do, range(800)):
        for way, result in read_every_way(sample).items():
            has_gone_out = way == "chat text" and sample.text.startswith("R0x")
            assert has_gone_out or is_right(sample, result), (way, sample.text)


def test_real_texts_are_not_repaired():
    samples = real_texts.texts(700)
    assert sum("<|" in text for text in samples) > 100
    assert [change for change in anyio.run(real_texts.changed, samples) if not real_texts.is_allowed(*change)] == []
