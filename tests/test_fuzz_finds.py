from pathlib import Path

import pytest

from tests.support.fuzz_targets import SEEDS, TARGETS

FINDS = [(file.name.split("-")[0], file.read_bytes()) for file in sorted(Path(__file__).parent.glob("fuzz/finds/*"))]
INPUTS = FINDS + [(name, seed) for name, seeds in SEEDS.items() for seed in seeds]


@pytest.mark.parametrize(("name", "data"), INPUTS, ids=range(len(INPUTS)))
def test_what_the_fuzzer_found_stays_mended(name, data):
    TARGETS[name](data)  # each target asserts its own property
