"""`python -m tests.stress.corpus [TURNS]`: the share of damaged turns that each parser recovers exactly."""

import sys
from collections import Counter

from tests.support.corpus import broken_promises, damaged, read, read_with_openai_harmony


def main(turns):
    exact, broken, whole = Counter(), Counter(), 0
    for seed in range(turns):
        sample = damaged(seed)
        ours = {"text": read([sample.text], sample.finish), "ids": read([sample.ids], sample.finish, ids=True)}
        broken.update(f"{promise}, from {way}" for way in ours for promise in broken_promises(sample, ours[way]))
        if "cut" not in sample.damages:  # what was never written cannot be recovered
            whole += 1
            results = {f"harmony-sse from {way}": result[:3] for way, result in ours.items()}
            results |= {
                "openai-harmony strict": read_with_openai_harmony(sample.ids, True),
                "openai-harmony lenient": read_with_openai_harmony(sample.ids, False),
            }
            exact.update(name for name, result in results.items() if result == sample.truth)
    print(f"{turns} turns, of which {whole} are not cut. Recovered exactly:")
    for name, count in exact.most_common():
        print(f"  {name:28}{count / whole:7.1%}")
    print("Turns on which the output differs from what the generator meant, by promise:")
    for name, count in sorted(broken.items()):
        print(f"  {name:45}{count:6} {count / turns:6.2%}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100_000)
