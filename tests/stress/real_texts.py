"""`python -m tests.stress.real_texts [COUNT]`: real files as answers, arguments and reasoning. None may change."""

import logging
import sys

import anyio

from tests.support.real_texts import changed, is_allowed, taken_for_loops, texts

logging.disable(logging.WARNING)
samples = texts(int(sys.argv[1]) if sys.argv[1:] else 10_000)
changes = anyio.run(changed, samples)
wrong = [change for change in changes if not is_allowed(*change)]
print(f"{len(samples)} texts, {sum('<|' in text for text in samples)} with markers, five ways each.")
print(f"{len(changes) - len(wrong)} parsed answers changed that open with a header or end in a terminator.")
print(f"{len(wrong)} false repairs", *(f"\n  {way}: {text[:200]!r}" for way, text in wrong[:20]))
loops = anyio.run(taken_for_loops, samples)
print(f"{len(loops)} taken for a loop as reasoning", *(f"\n  {text[:200]!r}" for text in loops))
sys.exit(bool(wrong or loops))
