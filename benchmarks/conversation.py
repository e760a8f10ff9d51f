"""Whole agent conversations with a growing history, over sockets, against an engine that streams as vLLM does."""

import asyncio
import functools
import json
import statistics
import time

import aiohttp
from starlette.responses import JSONResponse

from benchmarks.proxy import nginx_for, summary
from harmony_sse import HarmonyMiddleware
from harmony_sse.apis.chat.request import ChatRequest
from harmony_sse.cli.display import assemble
from harmony_sse.engines import VLLM
from harmony_sse.request.prompt import render_prompt
from tests.support import corpus, streams
from tests.support.servers import on_uvicorn, proxy

STEPS, AGENTS, TOKENS_A_SECOND, ROUNDS = 12, 10, 250, 3
VLLM_CONTEXT = 131_072
SCHEMA = {"type": "object", "properties": {name: {"type": "string", "description": name * 20} for name in "abcd"}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": streams.REASONING[:400], "parameters": SCHEMA}}
    for name in ("tides", *(f"tool_{number}" for number in range(11)))
]


def turn_at(step):
    """Reasoning and then a call, of which every third writes a file. The last step answers."""
    reasoning = streams.REASONING[step * 600 :][:600]
    if step == STEPS - 1:
        return streams.Turn(reasoning, streams.ANSWER[:1500])
    text = streams.CODE[step * 500 :][: 1500 if step % 3 == 2 else 60]
    return streams.Turn(reasoning, arguments=json.dumps({"a": text}))


@functools.cache
def request_at(step):
    messages = [{"role": "system", "content": streams.ANSWER[:12_000]}, {"role": "user", "content": "Mend the parser."}]
    for earlier in range(step):
        turn, id = turn_at(earlier), f"call_{earlier}"
        call = {"id": id, "type": "function", "function": {"name": "tides", "arguments": turn.arguments}}
        messages.append({"role": "assistant", "content": None, "reasoning": turn.reasoning, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": id, "content": streams.CODE[earlier * 500 :][:8000]})
    return json.dumps({"model": "gpt-oss", "stream": True, "messages": messages, "tools": TOOLS}).encode()


def prompt_at(step):
    """The ids that vLLM sends back."""
    request = json.loads(request_at(step))
    return render_prompt(ChatRequest().read(request), VLLM, corpus.library(), VLLM_CONTEXT)


@functools.cache
def packets_at(step, form):
    return streams.chat("vLLM", form, turn_at(step), prompt=prompt_at(step)).packets


async def engine(scope, receive, send):
    if scope["method"] == "GET":
        card = {"id": "gpt-oss", "owned_by": "vllm", "max_model_len": VLLM_CONTEXT}
        return await JSONResponse({"data": [card]})(scope, receive, send)
    body, more = b"", True
    while more:
        part = await receive()
        body, more = body + part["body"], part.get("more_body")
    packets = packets_at(int(scope["query_string"]), "tapped" if b"return_token_ids" in body[-99:] else "parsed")
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"text/event-stream")]})
    for packet in packets:
        await send({"type": "http.response.body", "body": packet, "more_body": True})
        await asyncio.sleep(1 / TOKENS_A_SECOND)
    return await send({"type": "http.response.body", "body": b""})


mounted = HarmonyMiddleware(engine)


async def _agent(session, url, number, waits):
    await asyncio.sleep(number * 0.07)
    for step in range(STEPS):
        began, body, first = time.monotonic(), b"", None
        async with session.post(f"{url}/v1/chat/completions?{step}", data=request_at(step)) as reply:
            async for data in reply.content.iter_any():
                body += data
                first = first or time.monotonic()
        seen = assemble(body)
        assert (seen.reasoning, seen.content, "".join(c["arguments"] for c in seen.tool_calls)) == turn_at(step)
        waits.append(first - began)


async def converse(server, agents=AGENTS):
    """The server's CPU for each generated token in microseconds, and the median milliseconds to the first event."""
    waits, before = [], server.cpu_seconds
    async with aiohttp.ClientSession(headers={"content-type": "application/json"}) as session:
        await asyncio.gather(*(_agent(session, server.url, number, waits) for number in range(agents)))
    return (server.cpu_seconds - before) * 1e6 / (agents * tokens()), statistics.median(waits) * 1e3


def tokens():
    return sum(len(streams.steps(turn_at(step))) for step in range(STEPS))


def run():
    sizes = f"{len(request_at(0)) // 1000} to {len(request_at(STEPS - 1)) // 1000} KB"
    print(f"{AGENTS} agents, each with {STEPS} requests of {sizes} and {tokens()} tokens at {TOKENS_A_SECOND} a second")
    with (
        on_uvicorn("benchmarks.conversation:engine", "--lifespan", "off") as bare,
        on_uvicorn("benchmarks.conversation:mounted", "--lifespan", "off") as inside,
        nginx_for(bare.url) as nginx,
        proxy(bare.url) as ours,
    ):
        servers = {"the engine alone": bare, "the engine, mounted": inside, "nginx": nginx, "serve": ours}

        async def warm_up():
            await asyncio.gather(*(converse(server, 1) for server in servers.values()))

        asyncio.run(warm_up())
        rounds = [{name: asyncio.run(converse(server)) for name, server in servers.items()} for _ in range(ROUNDS)]
    for name in servers:
        cpu, waits = zip(*(figures[name] for figures in rounds), strict=True)
        print(f"  {name:22}CPU a token {summary(cpu)} us, first event after {summary(waits)} ms")


if __name__ == "__main__":
    run()
