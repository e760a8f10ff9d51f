import asyncio
import json
from pathlib import Path

import pytest

from harmony_sse import HarmonyMiddleware
from tests.conformance import check

FILES = sorted(Path(check.__file__).parent.glob("*.jsonl"))
CASES = [json.loads(line) for file in FILES for line in file.read_bytes().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case_in_every_delivery(case):
    for delivery in check.DELIVERIES:
        asyncio.run(check.run(case, delivery, HarmonyMiddleware))  # it asserts the turn and its shape
