"""Real clients in front of real engine frontends, with scripted output. Run with `make test-clients`."""

import contextlib
import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.clients.recipes.tasks import LOOP
from tests.conformance import check
from tests.support.environments import OFFLINE, installed, javascript
from tests.support.rigs import LIVE, RIGS, Rig, expected, live
from tests.support.servers import ROOT, free_port, proxy

HERE = Path(__file__).parent
CLIENTS = ["openai", "javascript", "agents", "agents_responses", "langchain", "pydantic_ai", "litellm"]


@pytest.fixture(scope="module", params=["vllm-0.33.0", "dynamo-1.6.1"])
def servers(request, tmp_path_factory):
    port = free_port()
    with contextlib.ExitStack() as stack:
        rig = stack.enter_context(Rig(tmp_path_factory.mktemp("rig"), request.param, rules=LOOP))
        yield rig, stack.enter_context(proxy(rig.url, "--responses", "bridge", "--grpc-port", port)), port


def last_line(*command, stdin=None, **env):
    done = subprocess.run(
        command, input=stdin, capture_output=True, text=True, env=os.environ | OFFLINE | env, cwd=ROOT
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(
        [line for line in done.stdout.splitlines() if line.startswith(("{", "[", "RESULT"))][-1].removeprefix("RESULT")
    )


@pytest.mark.parametrize("client", CLIENTS)
def test_a_tool_loop_whose_first_turn_is_malformed(servers, client):
    rig, front, _ = servers
    if client == "javascript":
        command = ["node", javascript()]
    else:
        command = [installed("litellm" if client == "litellm" else "loops"), HERE / "loops.py", client]
    alone, repaired = (last_line(*command, f"{server.url}/v1") for server in (rig, front))
    print(f"\n{rig.engine} {client}: alone {alone}, repaired {repaired}")
    assert repaired == {"ports": ["Brest"], "answer": "At 06:10."}


def test_matrixs_own_client_gets_every_live_case(servers):
    requests = [
        check.request_for(case, False)
        | {"model": "gpt-oss", "messages": [{"role": "user", "content": live.prompt_of(case)}]}
        for case in LIVE
    ]
    replies = last_line(
        installed("matrix"), HERE / "matrix_client.py", f"127.0.0.1:{servers[2]}", stdin=json.dumps(requests)
    )
    for case, reply in zip(LIVE, replies, strict=True):
        calls = live.comparable([call["function"] for call in reply.get("tool_calls", [])])
        assert (reply.get("content", ""), calls) == expected(case)
        assert case["expect"].get("reasoning", "") in reply.get("reasoning_content", "")


def test_two_ray_replicas_stream_through_rays_own_proxy():
    # Ray's code can contact outside addresses, so it runs where there is nothing but loopback.
    command = ["sh", RIGS / "common/loopback.sh", installed("ray"), HERE / "ray_check.py"]
    result = last_line(*command, PYTHONPATH=f"{ROOT}:{ROOT}/middleware")
    assert result["replicas"] == 2
    for lines in result["streams"]:
        turn = check.assemble_stream("".join(line for _, line in lines).encode())
        assert turn["reasoning"] == "Read it out."
        assert turn["content"] == "At 06:10."
        assert lines[-1][0] - lines[2][0] > 0.05  # event by event, and not all at the end
