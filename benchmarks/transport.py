"""What each transport adds to an event, as a share of what OpenAI's SDK spends on it. The engine runs apart."""

import asyncio
import logging

import openai

from benchmarks.timing import interleaved, spread
from harmony_sse import AsyncHarmonyTransport, HarmonyTransport
from tests.support import streams
from tests.support.inprocess import REQUEST, engine
from tests.support.servers import on_uvicorn

ROUNDS = 11
TURN = streams.Turn(streams.REASONING[:3000], streams.ANSWER[:3000])
STREAM = streams.chat("vLLM", "tapped", TURN)
unpaced = engine(STREAM)


async def paced(scope, receive, send):
    """So that each event is a read of its own, as from a real engine."""

    async def slowly(message):
        await send(message)
        await asyncio.sleep(0.001)

    await unpaced(scope, receive, slowly)


def check(chunks):
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == TURN.answer


def blocking(url, **options):
    sdk = openai.OpenAI(base_url=url, api_key="a", http_client=openai.DefaultHttpxClient(**options))
    return lambda: check(sdk.chat.completions.create(**REQUEST))


def asynchronous(url, **options):
    sdk = openai.AsyncOpenAI(base_url=url, api_key="a", http_client=openai.DefaultAsyncHttpxClient(**options))

    async def ask():
        check([chunk async for chunk in await sdk.chat.completions.create(**REQUEST)])

    return ask


async def measure(url):
    for name, client, transport in (
        ("sync", blocking, HarmonyTransport),
        ("async", asynchronous, AsyncHarmonyTransport),
    ):
        times = await interleaved({"alone": client(url), "ours": client(url, transport=transport())}, ROUNDS + 1)
        alone, ours = (each[1:] for each in times.values())
        share = spread([mine / theirs - 1 for mine, theirs in zip(ours, alone, strict=True)])
        unit = spread(alone)["median"] / len(STREAM.packets) * 1e6
        print(f"  {name:6}{{median:.2f}} ({{low:.2f}}-{{high:.2f}})".format(**share), f"of the SDK's {unit:.0f} us")


def run():
    logging.getLogger("harmony_sse").setLevel(logging.ERROR)
    for app in ("paced", "unpaced"):
        print(f"Added CPU per event through a transport, {app} (median and quartiles)")
        with on_uvicorn(f"benchmarks.transport:{app}", "--lifespan", "off", "--interface", "asgi3") as server:
            asyncio.run(measure(f"{server.url}/v1"))


if __name__ == "__main__":
    run()
