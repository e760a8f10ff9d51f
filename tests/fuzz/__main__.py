"""`python -m tests.fuzz TARGET SECONDS`. A find is saved in tests/fuzz/finds, where the tests replay it."""

import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["harmony_sse"]):
    from tests.support.fuzz_targets import SEEDS, TARGETS

name, seconds = sys.argv[1:]
folder, finds = Path(".fuzz", name), Path(__file__).with_name("finds")
folder.mkdir(parents=True, exist_ok=True)
finds.mkdir(exist_ok=True)
for number, seed in enumerate(SEEDS[name]):
    (folder / f"seed-{number}").write_bytes(seed)
options = [
    f"-max_total_time={seconds}",
    f"-max_len={400 if name == 'parser' else 6000}",
    "-timeout=10",
    "-print_final_stats=1",
]
atheris.Setup([name, str(folder), f"-artifact_prefix={finds}/{name}-", *options], TARGETS[name])
atheris.Fuzz()
