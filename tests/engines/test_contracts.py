"""A scripted model that errs whenever it may choose, and is right once its header has been written for it."""

import inspect
import json
import os
import subprocess

import openai
import pytest
from pydantic import BaseModel

from tests.grpc.test_grpc import call, saying
from tests.support.contracts import BREACHES, BREST, CALL_HEADER, FINAL_HEADER, PORT, answering, calling
from tests.support.environments import OFFLINE, installed
from tests.support.harness import THINK
from tests.support.rigs import asking, live
from tests.support.servers import free_port, proxy


class Tide(BaseModel):
    height: float
    is_high: bool


class Forecast(BaseModel):
    port: str
    tides: list[Tide]


FORECAST = Forecast(port="Brest", tides=[Tide(height=6.1, is_high=True)])
NESTED = {"[prose]": answering("High, at 6.1 m."), "[fence]": answering(f"```json\n{FORECAST.model_dump_json()}\n```")}
NESTED |= {"[none]": f"{THINK[:-7]}<|return|>", "[call]": calling('{"port":"Brest","tides":[6.1]}')}
RULES = [
    *({"when": mark, "ends_with": "<|message|>", "say": f"{FORECAST.model_dump_json()}<|return|>"} for mark in NESTED),
    *({"when": mark, "say": wrote} for mark, wrote in NESTED.items()),
    {"when": "[breach", "ends_with": CALL_HEADER, "say": f"{BREST}<|call|>"},
    {"when": "[breach", "ends_with": FINAL_HEADER, "say": f"{BREST}<|return|>"},
    *({"when": f"[breach: {name}]", "say": wrote} for name, (_, wrote, _, _) in BREACHES.items()),
]

PYDANTIC_AI = f"""
import sys
from pydantic import BaseModel
from pydantic_ai import Agent, ToolOutput
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

{inspect.getsource(Tide)}
{inspect.getsource(Forecast)}
model = OpenAIChatModel("gpt-oss", provider=OpenAIProvider(base_url=sys.argv[1], api_key="none"))
agent = Agent(model, output_type=ToolOutput(Forecast, name="tides", strict=True), retries=0)
for mark in sys.argv[2:]:
    print(agent.run_sync(mark).output.model_dump_json())
"""


@pytest.fixture(scope="class")
def grpc_port():
    return free_port()


@pytest.fixture(scope="class")
def front(rig, grpc_port):
    with proxy(rig.url, "--grpc-port", grpc_port) as started:
        yield started


def as_schema(logged):
    return json.loads(logged) if isinstance(logged, str) else logged


SGLANG_PARSERS = ("--reasoning-parser", "gpt-oss", "--tool-call-parser", "gpt-oss")
ENGINES = {"vllm-0.35.0": (), "dynamo-1.6.1": (), "sglang-1.0.1": SGLANG_PARSERS}


@pytest.mark.parametrize(
    "rig",
    [{"engine": name, "flags": flags, "rules": RULES} for name, flags in ENGINES.items()],
    indirect=True,
    ids=ENGINES,
)
class TestContracts:
    @pytest.mark.parametrize("stream", [True, False])
    @pytest.mark.parametrize("name", BREACHES)
    def test_only_the_body_is_generated_again_under_its_schema(self, rig, front, name, stream):
        if rig.engine.startswith("sglang") and name == "no JSON for a strict tool":
            pytest.skip("its parser drops the call, so nothing shows which header is due")
        request = BREACHES[name][0]
        earlier = len(rig.printed("prompt"))
        turn = live.ask(front.url, asking(f"[breach: {name}]", stream=stream, **request))
        is_answer = "response_format" in request
        assert turn["content"] == (BREST if is_answer else "")
        assert turn["tool_calls"] == ([] if is_answer else [{"name": "tides", "arguments": BREST}])
        first, resume = rig.printed("prompt")[earlier:]
        assert resume["text"].startswith(first["text"] + THINK[:-7])
        assert resume["text"].endswith(FINAL_HEADER if is_answer else CALL_HEADER)
        assert as_schema(resume["schema"]) == PORT

    @pytest.mark.parametrize("mark", ["[prose]", "[fence]", "[none]"])
    def test_the_openai_sdk_parses_a_nested_model(self, front, mark):
        client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none")
        completion = client.chat.completions.parse(**asking(mark), response_format=Forecast)
        assert completion.choices[0].message.parsed == FORECAST
        with client.chat.completions.stream(**asking(mark), response_format=Forecast) as events:
            assert events.get_final_completion().choices[0].message.parsed == FORECAST
        response = client.responses.parse(model="gpt-oss", input=mark, text_format=Forecast, store=False)
        assert response.output_parsed == FORECAST

    def test_the_openai_sdk_parses_a_strict_call(self, front):
        client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none")
        tools = [openai.pydantic_function_tool(Forecast, name="tides")]
        message = client.chat.completions.parse(**asking("[call]"), tools=tools).choices[0].message
        assert message.tool_calls[0].function.parsed_arguments == FORECAST

    def test_pydantic_ai_gets_its_object_from_a_forced_tool(self, front):
        marks = ["[prose]", "[none]", "[call]"]
        command = [installed("loops"), "-c", PYDANTIC_AI, f"{front.url}/v1", *marks]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | OFFLINE)
        assert done.stdout.splitlines() == [FORECAST.model_dump_json()] * len(marks), done.stderr[-2000:]

    def test_a_forced_call_over_grpc(self, front, grpc_port):
        tools = [{"function": {"name": "tides", "description": "Tide times."}}]
        request = saying("[breach: prose under a forced call]", tools=tools, tool_choice="tides")
        request.tools[0].function.parameters.update(PORT)
        (made,) = call(f"127.0.0.1:{grpc_port}", request).choices[0].message.tool_calls
        assert made.function.arguments == BREST
