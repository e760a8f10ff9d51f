"""`python -m tests.stress.mutants [COUNT [SEED]]`: break a sample of the rules, and list what no test notices."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.servers import ROOT

FOLDER = ROOT / ".mutants"
RULES = ["harmony", "request", "stream", "apis", "upstream", "asgi"]
# A mutant lives in the test's own process, so tests that start another cannot see it. The corpus is too slow.
SKIPPED = ["cli", "proxy", "grpc", "test_hosts.py", "test_docs.py", "test_surface.py", "test_settings.py"]
SKIPPED += ["harmony/test_corpus.py", "request/test_bounded_work.py", "stream/test_limits.py"]
# mutmut's exit codes for a test that failed, hung or crashed.
KILLED = (1, 3, 24, -24, 36, 152, 255, -9, -11)


def copy_project():
    """mutmut names a module by its path, so the package must be at the top."""
    shutil.rmtree(FOLDER, ignore_errors=True)
    shutil.copytree(ROOT / "middleware/harmony_sse", FOLDER / "harmony_sse")
    shutil.copytree(ROOT / "tests", FOLDER / "tests", ignore=shutil.ignore_patterns("node_modules"))
    options = {
        "source_paths": ["harmony_sse"],
        "only_mutate": [f"harmony_sse/{name}/*" for name in RULES],
        "pytest_add_cli_args_test_selection": ["tests", *(f"--ignore=tests/{name}" for name in SKIPPED)],
        "pytest_add_cli_args_clean_run": ["-k", "conformance"],
        "timeout_multiplier": 3.0,
        "use_git_change_detection": False,
    }
    table = "".join(f"{name} = {json.dumps(value)}\n" for name, value in options.items())
    (FOLDER / "pyproject.toml").write_text(f"{(ROOT / 'pyproject.toml').read_text()}\n[tool.mutmut]\n{table}")


def mutmut(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "mutmut", *arguments], cwd=FOLDER, **options)


def exit_codes():
    files = sorted(Path(FOLDER, "mutants").rglob("*.meta"))
    return {name: code for file in files for name, code in json.loads(file.read_text())["exit_code_by_key"].items()}


def main(count=300, seed=0):
    copy_project()
    # mutmut has no command that only writes the mutants. This one does that, and then fails.
    mutmut("run", "no-such-mutant", stderr=subprocess.DEVNULL)
    names = sorted(exit_codes())
    sample = random.Random(seed).sample(names, min(count, len(names)))
    mutmut("run", *sample, check=True)
    codes = exit_codes()
    survivors = sorted(name for name in sample if codes[name] not in KILLED)
    for name in survivors:
        mutmut("show", name)
    print(f"{len(sample) - len(survivors)} of {len(sample)} killed, from {len(names)} mutants.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
