"""Over real sockets: each server, each framework, and each place among the other middleware."""

import sys

import openai
import pytest

from tests.support.hosted import ANSWER, STACKS
from tests.support.servers import Process

APP = "tests.support.hosted:app"
SERVERS = {
    "uvicorn": ["uvicorn", APP, "--port", "{port}"],
    "hypercorn": ["hypercorn", APP, "--bind", "127.0.0.1:{port}"],
    "hypercorn on trio": ["hypercorn", APP, "--bind", "127.0.0.1:{port}", "--worker-class", "trio"],
    "granian": ["granian", "--interface", "asgi", "--port", "{port}", APP],
}


@pytest.fixture(scope="module", params=SERVERS)
def url(request):
    with Process(sys.executable, "-m", *SERVERS[request.param]) as server:
        yield server.url


@pytest.mark.parametrize("stack", STACKS)
def test_the_sdk_gets_a_recovered_answer(url, stack):
    client = openai.OpenAI(
        base_url=f"{url}{stack}/v1", api_key="none", max_retries=0, default_headers={"origin": "http://a"}
    )
    ask = {"model": "gpt-oss", "messages": [{"role": "user", "content": "Go."}]}
    with client.chat.completions.stream(**ask, user=f"{stack} streamed") as events:
        streamed = events.get_final_completion().choices[0].message
    whole = client.chat.completions.with_raw_response.create(**ask, user=f"{stack} whole")
    assert streamed.content == ANSWER
    assert whole.parse().choices[0].message.content == ANSWER
    assert whole.headers["access-control-allow-origin"] == "*"
