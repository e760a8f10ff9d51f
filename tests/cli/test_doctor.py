"""`doctor`, against scripted engines over a socket. Each script answers a greeting, a call, and then a resume."""

import pytest
from click.testing import CliRunner

from harmony_sse.cli.commands import commands
from tests.support import ollama
from tests.support.harness import CALL, FINAL, THINK, Body, Upstream, call_delta, stream
from tests.support.servers import free_port, serving
from tests.support.tapped import TURN, completion, limited, tapped

A_CALL = CALL.replace("tides", "get_time") + "{}<|call|>"
HELLO, PARSED_CALL = stream({"reasoning": "So."}, "Hi"), stream(call_delta("{}", "get_time"), finish="tool_calls")
RESUMED, REFUSED = completion(TURN), Body({"error": {"message": "no such thing"}}, 404)
ON_OLLAMA = [ollama.generates(TURN), ollama.generates(A_CALL)]
TEXT_ONLY = [completion(TURN, with_ids=False), completion(A_CALL, with_ids=False)]


def examine(owner, scripts, **options):
    upstream = Upstream(list(scripts), owner, **options)
    with serving(upstream) as url:
        result = CliRunner().invoke(commands, ["doctor", f"{url}/v1"])
    return result.exit_code, " ".join(result.output.split()), upstream


@pytest.mark.parametrize(
    ("owner", "scripts", "said"),
    [
        ("vllm", [tapped(TURN), PARSED_CALL, RESUMED], ["ok tap works", "ok resume works", "use: the defaults"]),
        ("vllm", [tapped(TURN), tapped(A_CALL), RESUMED], ["note tool calls the tool parser is off"]),
        ("nvidia", [tapped(TURN), tapped(A_CALL), RESUMED], ["note agents", "use --source completions"]),
        ("nvidia", [HELLO, TEXT_ONLY[1]], ["ok route /v1/completions", "use: the defaults"]),
        ("sglang", [RESUMED, completion(A_CALL)], ["ok route /v1/completions", "ok tap works"]),
        ("tensorrt_llm", TEXT_ONLY, ["note tap no token ids come, so an answer", "ok tool calls"]),
        (ollama.CARDS, ON_OLLAMA, ["ok route /api/generate", "ok tap works", "ok context 131072 tokens"]),
        ("llamacpp", list(map(ollama.completed, (TURN, A_CALL))), ["ok tap works", "note context not known"]),
        ("Cerebras", [HELLO, PARSED_CALL], ["what the engine's parser drops is lost"]),
        ("Cerebras", [stream(THINK, FINAL, "Hi"), stream(A_CALL)], ["note parsers off, which does no harm"]),
        ("Cerebras", [HELLO, PARSED_CALL], ["a hosted provider bills each one"]),
        ("acme", [HELLO, PARSED_CALL, RESUMED], ["Settings to use: --source completions"]),
        ("acme", [HELLO, HELLO, REFUSED, HELLO], ["the model made no call", "use: the defaults"]),
    ],
)
def test_what_works_is_no_problem(owner, scripts, said):
    status, output, upstream = examine(owner, scripts)
    assert [text for text in [*said, "All is well"] if text not in output] == [], output
    assert status == 0
    assert upstream.scripts == []


@pytest.mark.parametrize(
    ("owner", "scripts", "said"),
    [
        ("vllm", [HELLO, PARSED_CALL, RESUMED], ["problem tap", "Settings to use: --source completions"]),
        ("vllm", [tapped(TURN), PARSED_CALL, REFUSED, HELLO], ["HTTP 404: no such thing", "use: --no-resume"]),
        ("vllm", [Body({"error": "Unauthorized"}, 401)], ["HTTP 401: Unauthorized"]),
        ("sglang", [REFUSED, HELLO, REFUSED, PARSED_CALL], ["chat, as /v1/completions fails: HTTP 404: no such"]),
        ("sglang", [completion("analysisSo", with_ids=False)] * 4, ["markers stripped", "use: --source chat"]),
        ("Cerebras", [stream("analysisSo.assistantfinalHi"), HELLO], ["headers can only be guessed"]),
        ("Cerebras", [stream({"reasoning": "So."})] * 4, ["the answer was lost", "the turn was lost"]),
    ],
)
def test_what_loses_turns_is(owner, scripts, said):
    status, output, _ = examine(owner, scripts)
    assert [text for text in said if text not in output] == [], output
    assert status == 1


def test_a_context_that_is_too_small_for_agents_is_a_problem():
    status, output, _ = examine(ollama.CARDS, ON_OLLAMA, context=4096)
    assert status == 1
    assert "4096 tokens, which is too small for agents: raise it to 32768 with OLLAMA_CONTEXT_LENGTH" in output


def test_the_engine_gets_the_budget_that_a_proxy_would_ask_for():
    engine = limited(1000, 4)
    status, output, upstream = examine("sglang", [engine] * 3)
    assert [len(sent["prompt"]) + sent["max_tokens"] for sent in upstream.requests] == [4096, 996, 996]
    assert status == 0
    assert "takes fewer tokens than /v1/models says" in output


def test_the_settings_of_the_environment_are_tried(monkeypatch):
    monkeypatch.setenv("HARMONY_SSE_SOURCE", "chat")
    _, output, upstream = examine("sglang", [HELLO, PARSED_CALL, RESUMED])
    assert upstream.paths == ["chat/completions", "chat/completions", "completions"]
    assert "Settings to use: --source auto" in output


def test_an_engine_that_does_not_show_its_prompt_is_a_problem():
    status, output, _ = examine("sglang", [HELLO, PARSED_CALL, HELLO], shows_prompt=REFUSED)
    assert status == 1
    assert "did not show its prompt: HTTP 404" in output


def test_a_model_with_another_name_is_tried_as_if_it_were_claimed():
    _, output, _ = examine([{"id": "house", "owned_by": "vllm"}], [tapped(TURN), PARSED_CALL, RESUMED])
    assert "ok tap works" in output
    assert "Settings to use: --models house" in output


def test_with_no_engine_or_no_vocabulary(monkeypatch, tmp_path):
    result = CliRunner().invoke(commands, ["doctor", f"http://127.0.0.1:{free_port()}"])
    assert result.exit_code == 1
    assert "cannot be reached" in result.output
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(tmp_path))
    status, output, _ = examine("vllm", [HELLO] * 3)
    assert status == 1
    assert "set TIKTOKEN_ENCODINGS_BASE" in output
    assert "note tap off, so" in output


def test_the_doctors_staged_failure_is_not_recorded(monkeypatch, tmp_path):
    monkeypatch.setenv("HARMONY_SSE_RECORD", str(tmp_path))
    monkeypatch.setattr("concurrent.futures.ThreadPoolExecutor.submit", lambda _, work, *given: work(*given))
    status, _, _ = examine("vllm", [tapped(TURN), PARSED_CALL, RESUMED])
    assert status == 0
    assert list(tmp_path.iterdir()) == []
