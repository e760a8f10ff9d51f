"""Unmodified engines, with a tiny model that really samples and gets about a quarter of its turns wrong."""

import httpx
import pytest

from harmony_sse.cli.display import assemble
from tests.support.rigs import RIGS, asking, installed, live
from tests.support.servers import Process, proxy, wait_for

TURNS = 100
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDE = [{"type": "function", "function": {"name": "tide", "parameters": PORT}}]
GOOD = {
    "answer": [(f"Sea at {port} 🌊.", []) for port in ("Brest", "Oslo")],
    "call": [("", [{"name": "tide", "arguments": {"port": port}}]) for port in ("Brest", "Oslo")],
}


def is_good(url, number):
    """For a client that forgives the stream's shape."""
    word = ("answer", "call")[number % 2]
    request = asking(word, temperature=1, max_tokens=200, stream=number % 4 < 2)
    request |= {"tools": TIDE} if word == "call" else {}
    turn = assemble(httpx.post(f"{url}/v1/chat/completions", json=request, timeout=60).content)
    return not turn.error and (turn.content, live.comparable(turn.tool_calls)) in GOOD[word]


@pytest.mark.parametrize(("engine", "least"), [("llamacpp-9222", 96), ("ollama-0.24.0", 0)])
def test_more_turns_are_good(engine, least):
    command = (installed(engine), RIGS / "sampling/serve.py", "--port", "{port}")
    with Process(*command, ready="/v1/models", seconds=240) as rig:
        wait_for(lambda: httpx.get(f"{rig.url}/v1/models").json().get("data"), 60)
        with proxy(rig.url) as front:
            alone, proxied = (sum(is_good(url, number) for number in range(TURNS)) for url in (rig.url, front.url))
    print(f"\nSCORE {engine}, sampled: {alone} of {TURNS} alone, {proxied} proxied")
    assert proxied > alone
    assert proxied >= least
