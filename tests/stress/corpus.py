"""`python -m tests.stress.corpus [TURNS]`: the share of damaged turns that each parser recovers exactly."""

import sys
from collections import Counter

from tests.support import corpus


def synthetic(turns):
    exact, broken, whole = Counter(), Counter(), 0
    for sample in map(corpus.damaged, range(turns)):
        ours = corpus.read_every_way(sample)
        for way, result in ours.items():
            broken.update(f"{promise}, from {way}" for promise in corpus.broken_promises(sample, result))
        if "cut" not in sample.damages:  # what was never written cannot be recovered
            whole += 1
            results = {f"harmony-sse from {way}": result[:3] for way, result in ours.items()}
            results["openai-harmony strict"] = corpus.read_with_openai_harmony(sample.ids, True)
            results["openai-harmony lenient"] = corpus.read_with_openai_harmony(sample.ids, False)
            exact.update(name for name, result in results.items() if result == sample.truth)
    print(f"{turns} turns, of which {whole} are not cut. Recovered exactly:")
    for name, count in exact.most_common():
        print(f"  {name:36}{count / whole:7.1%}")
    print("Turns on which the output differs from what the generator meant, by promise:")
    for name, count in sorted(broken.items()):
        print(f"  {name:55}{count:6} {count / turns:6.2%}")


def as_models_do(turns_a_kind):
    right = {kind: Counter() for kind in corpus.REAL_KINDS}
    for sample in map(corpus.damaged_as_models_do, range(turns_a_kind * len(right))):
        for way, result in corpus.read_every_way(sample).items():
            right[sample.damages[0]][way] += corpus.is_right(sample, result)
    print(f"{turns_a_kind} turns of each real kind. Exact, or known to need a recovery:")
    for kind, counts in right.items():
        print(f"  {kind:45}", *(f"{way} {count / turns_a_kind:6.1%}  " for way, count in counts.items()))


if __name__ == "__main__":
    turns = int(sys.argv[1]) if sys.argv[1:] else 100_000
    synthetic(turns)
    as_models_do(turns // 100)
