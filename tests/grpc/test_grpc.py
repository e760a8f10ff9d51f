import subprocess
import sys
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc

from harmony_sse.grpc import convert
from tests.support import engine
from tests.support.harness import THINK
from tests.support.servers import free_port, proxy, serving, wait_for

LOG = []
Code = grpc.StatusCode


@pytest.fixture(scope="module")
def address():
    port = free_port()
    with serving(engine.build(LOG)) as url, proxy(url, "--grpc-port", port, "--max-body-bytes", 100_000):
        yield f"127.0.0.1:{port}"


def call(address, request, method="CreateChatCompletion", reply=convert.ChatReply, **options):
    with grpc.insecure_channel(address) as channel:
        return reply.FromString(
            channel.unary_unary(f"/{convert.SERVICE}/{method}")(request.SerializeToString(), **options)
        )


def saying(text, **fields):
    return convert.ChatRequest(**{"model": "gpt-oss", "messages": [{"role": "user", "content": text}], **fields})


def test_a_stop_string_ends_the_answer_and_is_named(address):
    choice = call(address, saying("Think twice.", stop="ice")).choices[0]
    assert choice.message.content == "Think tw"
    assert choice.stop_reason == "ice"
    assert choice.finish_reason == "stop"


def test_a_call_with_tools_and_history(address):
    past = {"id": "c1", "function": {"name": "tides", "arguments": "{}"}}
    history = [
        {"role": "assistant", "reasoning_content": "a", "tool_calls": [past]},
        {"role": "tool", "tool_call_id": "c1", "content": "call"},
    ]
    request = saying(
        "",
        messages=history,
        tools=[{"function": {"name": "tides"}}],
        tool_choice="tides",
        top_p=0.9,
        logit_bias={"7": -2},
    )
    request.tools[0].function.parameters.update({"type": "object", "minProperties": 1})
    reply = call(address, request, metadata=[("authorization", "Bearer k")])
    choice, sent = reply.choices[0], LOG[-1]
    assert choice.message.reasoning_content == "Think."
    assert choice.message.tool_calls[0].function.name == "tides"
    assert choice.finish_reason == "tool_calls"
    assert choice.stop_reason == "200012"
    assert choice.logprobs.content[0].logprob == -1.5
    assert reply.usage.total_tokens == 12
    assert sent["authorization"] == "Bearer k"
    assert sent["top_p"] == 0.9
    assert sent["logit_bias"] == {"7": -2}
    assert sent["messages"][0] == {
        "role": "assistant",
        "content": "",
        "reasoning_content": "a",
        "tool_calls": [past | {"type": "function"}],
    }
    assert repr(sent["tools"][0]["function"]["parameters"]) == "{'minProperties': 1, 'type': 'object'}"
    assert sent["tool_choice"] == {"type": "function", "function": {"name": "tides"}}


def test_completions_pass_through(address):
    choice = call(
        address, convert.TextRequest(prompt="a", logprobs=True), "CreateCompletion", convert.TextReply
    ).choices[0]
    assert choice.text == THINK
    assert list(choice.logprobs.tokens) == ["x"]
    assert choice.prompt_logprobs[1].token_map[7].rank == 1
    assert LOG[-1] == {"prompt": "a", "logprobs": 1}


@pytest.mark.parametrize(
    ("request_", "code", "words"),
    [
        (saying("401"), Code.UNAUTHENTICATED, "refused with 401"),
        (saying("429"), Code.RESOURCE_EXHAUSTED, "refused"),
        (saying("500"), Code.INTERNAL, "refused"),
        (saying("", messages=[]), Code.INVALID_ARGUMENT, "messages"),
        (saying("", messages=[{"content": "a"}]), Code.INVALID_ARGUMENT, "messages[0].role"),
        (saying("a", tools=[{}]), Code.INVALID_ARGUMENT, "tools[0].function.name"),
        (saying("a", temperature=float("nan")), Code.INVALID_ARGUMENT, "temperature"),
        (saying("a", tool_choice="{bad"), Code.INVALID_ARGUMENT, "tool_choice"),
        (saying("a" * 100_001), Code.RESOURCE_EXHAUSTED, "100000"),
    ],
)
def test_failures_become_statuses(address, request_, code, words):
    with pytest.raises(grpc.RpcError) as caught:
        call(address, request_)
    assert caught.value.code() == code
    assert words in caught.value.details()


def test_a_deadline_stops_the_upstream(address):
    LOG.clear()
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        call(address, saying("hang"), timeout=1)
    assert wait_for(lambda: "stopped" in LOG)


def test_health(address):
    with grpc.insecure_channel(address) as channel:
        for service in ("", convert.SERVICE):
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_a_second_proxy_cannot_share_the_port(address):
    command = [
        sys.executable,
        "-m",
        "harmony_sse",
        "serve",
        "--upstream",
        f"http://{address}",
        "--grpc-port",
        address.split(":")[1],
    ]
    assert (
        "Choose another, as with --grpc-port"
        in subprocess.run(command, capture_output=True, text=True, timeout=30).stderr
    )


def test_the_compiled_descriptor_is_up_to_date(tmp_path):
    folder = Path(convert.__file__).parent
    command = ["-m", "grpc_tools.protoc", f"-I{folder}", f"--descriptor_set_out={tmp_path}/out", "service.proto"]
    subprocess.run([sys.executable, *command], check=True)
    fresh, shipped = (
        descriptor_pb2.FileDescriptorSet.FromString(p.read_bytes())
        for p in (tmp_path / "out", folder / "service.binpb")
    )
    assert fresh.file[-1] == shipped.file[-1]
