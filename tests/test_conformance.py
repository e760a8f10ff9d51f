import asyncio
import json
from pathlib import Path

import pytest

from harmony_sse import HarmonyMiddleware
from tests.conformance import check

CASES = [json.loads(line) for line in Path(check.__file__).with_name("cases.jsonl").read_bytes().splitlines()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_case_in_every_delivery(case):
    for delivery in check.DELIVERIES:
        asyncio.run(check.run(case, delivery, HarmonyMiddleware))  # it asserts the turn and its shape
