"""`make bench-engines`: inside real vLLM with scripted output, and beside vLLM's parser and the LiteLLM proxy."""

import json
import os
import secrets
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from harmony_sse.cli.display import assemble
from harmony_sse.proxy.relay import Relay
from tests.support import environments, streams
from tests.support.harness import FINAL
from tests.support.inprocess import engine
from tests.support.rigs import MOUNTED, Rig, installed
from tests.support.servers import Process, proxy, serving

KEY = f"sk-{secrets.token_hex(32)}"  # the LiteLLM proxy does not start without one
THOUGHT, SAID = "weigh the tide " * 100, "sail at dawn " * 30
ANALYSIS = f"<|channel|>analysis<|message|>{THOUGHT}<|end|>"
GOOD, BROKEN = f"{ANALYSIS}{FINAL}{SAID}<|return|>", f"{ANALYSIS}<|channel|>final<|message|>{SAID}<|return|>"
AS_JSON = json.dumps({"plan": SAID})
RULES = [
    {"when": "[broken] [json]", "ends_with": "final<|message|>", "say": f"{AS_JSON}<|return|>"},
    {"when": "[broken] [json]", "say": GOOD},
    {"when": "[json]", "say": f"{ANALYSIS}{FINAL}{AS_JSON}<|return|>"},
    {
        "when": "[broken]",
        "ends_with": "<|end|><|start|>assistant<|channel|>final<|message|>",
        "say": SAID + "<|return|>",
    },
    {"when": THOUGHT, "say": f"<|channel|>final<|message|>{SAID}<|return|>"},
    {"when": "[broken]", "say": BROKEN},
    {"when": "[paced]", "say": GOOD},
    {"when": "[fast]", "say": GOOD, "delay": 0.001},
]


def ask(url, text, **fields):
    """Seconds to the first token and to the end, the answer, and the tokens generated."""
    request = {"model": "gpt-oss", "messages": [{"role": "user", "content": text}], "stream": True}
    request |= {"stream_options": {"include_usage": True}, **fields}
    first, body = None, b""
    with httpx.Client(timeout=120, verify=False, headers={"authorization": f"Bearer {KEY}"}) as client:
        began = time.perf_counter()
        with client.stream("POST", f"{url}/v1/chat/completions", json=request) as reply:
            for data in reply.iter_bytes():
                body += data
                first = first or (time.perf_counter() if b"weigh" in data else None)
    used = body.rpartition(b'"completion_tokens":')[2].partition(b",")[0].strip(b"} \n")
    return (
        (first or began) - began,
        time.perf_counter() - began,
        assemble(body).content,
        int(used) if used.isdigit() else 0,
    )


def throughput(rig):
    began, cpu = time.perf_counter(), rig.cpu_seconds
    with ThreadPoolExecutor(16) as pool:
        turns = list(pool.map(lambda _: ask(rig.url, "[fast]"), range(48)))
    assert all(turn[2] == SAID for turn in turns)
    tokens = sum(turn[3] for turn in turns)
    return tokens / (time.perf_counter() - began), (rig.cpu_seconds - cpu) / tokens * 1e6


def inside_vllm(folder):
    with Rig(folder, "vllm-0.33.0", rules=RULES) as bare, Rig(folder, "vllm-0.33.0", MOUNTED, rules=RULES) as ours:
        measures = {
            "tokens a second, 16 streams": lambda rig: throughput(rig)[0],
            "server CPU per token (us)": lambda rig: throughput(rig)[1],
            "first token, short prompt (ms)": lambda rig: ask(rig.url, "[paced]", max_tokens=8)[0] * 1e3,
            "first token, 100,000-token prompt (ms)": lambda rig: (
                ask(rig.url, "[paced]" + " tide" * 100_000, max_tokens=8)[0] * 1e3
            ),
        }
        for name, measure in measures.items():
            rounds = [(measure(bare), measure(ours)) for _ in range(22 if "first" in name else 6)][1:]
            shown = (f"{statistics.median(v):.1f} ({min(v):.1f}-{max(v):.1f})" for v in zip(*rounds, strict=True))
            print(f"{name}: bare {next(shown)}, mounted {next(shown)}")
        print("To a correct answer, for a turn with 300 tokens of reasoning whose last header lacks <|start|>:")
        for step, flags in {"tap": (), "resume": ("--no-tap",)}.items():
            with proxy(bare.url, *flags) as front:
                report(step, [ask(front.url, "[broken]") for _ in range(4)][1:])
        # The script would repeat its fault, so the second request is steered to a sound turn.
        with serving(second_time_lucky(bare.url)) as url, proxy(url, "--no-tap", "--no-resume") as front:
            report("retry", [ask(front.url, "[broken]") for _ in range(4)][1:])
            print("To JSON, for a turn that answers in prose:")
            report("retry", [ask_for_json(front.url) for _ in range(4)][1:], AS_JSON)
        with proxy(bare.url) as front:
            report("constrained resume", [ask_for_json(front.url) for _ in range(4)][1:], AS_JSON)


def ask_for_json(url):
    return ask(url, "[broken] [json]", response_format={"type": "json_object"})


def asking_for_the_prompt(folder):
    """The proxy as it is by default, beside one that stays on the chat route and so asks nothing."""
    rules = [{"when": "[paced]", "say": "<|channel|>final<|message|>We weigh it.<|return|>"}]
    print("First token in ms: the engine alone, the proxy with no question, the proxy")
    for name, flags in {"sglang-1.0.1": (), "llamacpp-9222": (), "ollama-0.24.0": ("--context", "32768")}.items():
        with (
            Rig(folder, name, flags, rules=rules) as rig,
            proxy(rig.url, "--source", "chat", "--no-tap", "--no-resume") as on_chat,
            proxy(rig.url) as front,
        ):
            for words in (10, 7_000):
                text = "[paced]" + " tide" * words
                rounds = [[ask(each.url, text) for each in (rig, on_chat, front)] for _ in range(12)][1:]
                assert all(turn[0] > 0 for turns in rounds for turn in turns)
                medians = [statistics.median(turn[0] * 1e3 for turn in turns) for turns in zip(*rounds, strict=True)]
                print(f"  {name}, {words} tokens:", *(f"{median:.1f}" for median in medians))


def report(step, turns, answer=SAID):
    assert all(turn[2] == answer for turn in turns)
    print(f"  {step}: {statistics.median(turn[1] for turn in turns):.2f} s, {turns[0][3]} tokens")


def second_time_lucky(url):
    count = [0]

    async def app(scope, receive, send):
        async def steered():
            message = await receive()
            count[0] += b"[broken]" in message.get("body", b"")
            return (
                message
                if count[0] % 2 or "body" not in message
                else {**message, "body": message["body"].replace(b"[broken]", b"[paced] ")}
            )

        relay = Relay(url, 10, 0)
        try:
            await relay(scope, steered, send)
        finally:
            await relay.close()

    return app


def peers():
    stream = streams.chat("vLLM", "parsed")
    turn = {
        "ids": stream.ids,
        "answer": stream.turn.answer,
        "payloads": [packet[6:].decode() for packet in stream.packets[:-1]],
    }
    script, quiet = (
        Path(__file__).with_name("vllm_parser.py"),
        {"VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1", "VLLM_LOGGING_LEVEL": "ERROR"},
    )
    subprocess.run(
        [installed("vllm-0.33.0"), "-P", script], input=json.dumps(turn).encode(), env=os.environ | quiet, check=True
    )
    litellm = environments.installed("litellm").with_name("litellm")
    with serving(engine(stream)) as url, proxy(url) as ours:
        command = [
            litellm,
            "--host",
            "127.0.0.1",
            "--port",
            "{port}",
            "--model",
            "hosted_vllm/gpt-oss",
            "--api_base",
            f"{url}/v1",
            "--telemetry",
            "False",
        ]
        with Process(
            *command, ready="/health/liveliness", env=environments.OFFLINE | {"LITELLM_MASTER_KEY": KEY}, seconds=120
        ) as theirs:
            costs = {"harmony-sse serve": [], "LiteLLM proxy": []}
            for _ in range(4):
                for found, front, repeats in zip(costs.values(), (ours, theirs), (10, 1), strict=True):
                    cpu = front.cpu_seconds
                    assert all(ask(front.url, "Go.")[2] == stream.turn.answer for _ in range(repeats))
                    found.append((front.cpu_seconds - cpu) / repeats / len(stream.packets) * 1e6)
    for name, found in costs.items():
        print(f"{name}, whole process, events sent unpaced: {statistics.median(found[1:]):.0f} us an event")


if __name__ == "__main__":
    peers()
    with tempfile.TemporaryDirectory() as scratch:
        inside_vllm(scratch)
        asking_for_the_prompt(scratch)
