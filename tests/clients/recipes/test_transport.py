"""The recipes of docs/transport.md, with no proxy, in front of Dynamo's real frontend with scripted output."""

import secrets
from pathlib import Path

import anyio.from_thread
import httpx
import openai
import pytest

from harmony_sse import AsyncHarmonyTransport, HarmonyTransport
from harmony_sse.cli.display import assemble
from tests.clients.recipes.stage import snippets_in
from tests.clients.test_clients import last_line
from tests.conformance import check
from tests.support.environments import OFFLINE, installed
from tests.support.rigs import LIVE, asking, expected, live, score
from tests.support.servers import ROOT, Process, on_uvicorn

RECIPES = snippets_in("transport.md")
LOOPS = {"OpenAI's SDK": "openai", "LangChain": "langchain", "pydantic-ai": "pydantic_ai", "The Agents SDK": "agents"}
LOOPS |= {"LiteLLM": "litellm"}
ON_THE_PATH = {"PYTHONPATH": str(ROOT / "middleware")}
KEY = f"sk-{secrets.token_hex(32)}"  # LiteLLM's proxy does not start without one
WITH_KEY = {"authorization": f"Bearer {KEY}"}
REQUESTS = [
    (case, check.request_for(case, stream) | asking(live.prompt_of(case), stream=stream))
    for case in LIVE
    for stream in (True, False)
]
MOUNTED_IN_LITELLM = """
from litellm import run_server
from litellm.proxy.proxy_server import app
from harmony_sse import HarmonyMiddleware
app.add_middleware(HarmonyMiddleware)
run_server()
"""

pytestmark = pytest.mark.parametrize("engine", ["dynamo-1.6.1"], indirect=True)


@pytest.fixture
def url(engine):
    return engine[0].url


def recipe(title, url):
    return [snippet.replace("http://127.0.0.1:8000", url) for snippet in RECIPES[title]]


def wrong_cases(label, body_for):
    """For a client that forgives the stream's shape."""
    turns = ((case, assemble(body_for(request))) for case, request in REQUESTS)
    wrong = {case["id"] for case, turn in turns if (turn.content, live.comparable(turn.tool_calls)) != expected(case)}
    print(f"\nSCORE {label}: {len(LIVE) - len(wrong)} of {len(LIVE)}")
    return wrong


def as_body(parts, request):
    events = (b"data: %b\n\n" % part.to_json(indent=None).encode() for part in parts)
    return b"".join(events) if request["stream"] else parts.to_json().encode()


def test_the_sdk_gets_every_live_case(url):
    sdk = openai.OpenAI(base_url=f"{url}/v1", api_key="a", http_client=httpx.Client(transport=HarmonyTransport()))
    assert not wrong_cases("sync transport", lambda request: as_body(create(sdk, request), request))


def create(sdk, request):
    named = {name: request[name] for name in ("model", "messages", "stream")}
    return sdk.chat.completions.create(**named, extra_body=request)


def test_so_does_the_async_one(url):
    async def ask(request):
        reply = await create(sdk, request)
        return as_body([part async for part in reply] if request["stream"] else reply, request)

    http_client = openai.DefaultAsyncHttpxClient(transport=AsyncHarmonyTransport())
    sdk = openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="a", http_client=http_client)
    with anyio.from_thread.start_blocking_portal() as portal:
        assert not wrong_cases("async transport", lambda request: portal.call(ask, request))


def test_so_does_a_client_of_the_example_gateway(url, monkeypatch):
    monkeypatch.setenv("ENGINE_URL", f"{url}/v1")
    with on_uvicorn("examples.gateway:app") as gateway:
        assert not score("the example gateway", gateway.url)


def litellm_proxy(folder, *command):
    flags = ["--config", folder / "config.yaml", "--host", "127.0.0.1", "--port", "{port}", "--telemetry", "False"]
    env = OFFLINE | ON_THE_PATH | {"HOME": str(folder), "LITELLM_MASTER_KEY": KEY}
    return Process(*command, *flags, ready="/health/liveliness", env=env, seconds=120)


def test_and_one_of_litellms_proxy(url, tmp_path):
    for name, text in zip(("harmony.py", "config.yaml"), recipe("LiteLLM", url), strict=True):
        (tmp_path / name).write_text(text)
    with (
        litellm_proxy(tmp_path, installed("litellm").with_name("litellm")) as gateway,
        httpx.Client(headers=WITH_KEY) as client,
    ):
        chat = f"{gateway.url}/v1/chat/completions"
        assert not wrong_cases("LiteLLM's proxy", lambda request: client.post(chat, json=request, timeout=60).content)


def test_mounted_in_litellm_it_says_where_it_belongs(url, tmp_path):
    (tmp_path / "config.yaml").write_text(recipe("LiteLLM", url)[1].partition("litellm_settings")[0])
    with litellm_proxy(tmp_path, installed("litellm"), "-c", MOUNTED_IN_LITELLM) as gateway:
        request = asking("Case missing-start-between-messages;", stream=True)
        httpx.post(f"{gateway.url}/v1/chat/completions", json=request, headers=WITH_KEY, timeout=60)
        assert gateway.log.count("HarmonyTransport") == 1, gateway.log[-3000:]


@pytest.mark.parametrize("title", [title for title, snippets in RECIPES.items() if snippets])
def test_a_tool_loop_whose_first_turn_is_malformed(url, title, tmp_path):
    (tmp_path / "recipe.py").write_text(recipe(title, url)[0])
    python = installed("litellm" if title == "LiteLLM" else "loops")
    command = python, Path(__file__).parents[1] / "loops.py", LOOPS[title], f"{url}/v1", tmp_path / "recipe.py"
    assert last_line(*command, **ON_THE_PATH) == {"ports": ["Brest"], "answer": "At 06:10."}
