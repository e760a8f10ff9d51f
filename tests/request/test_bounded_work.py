"""Work on a request that would hold up other streams is left out. `make soak` measures the pauses."""

import json
import random

import pytest

from harmony_sse.request.prompt import PromptText
from tests.support import corpus
from tests.support.harness import CALL, CHAT, FINAL, RESPONSES, plain_tokens, request_with, run, stream, tools
from tests.support.messages import MESSAGES
from tests.support.tapped import completion

HI = stream("Hi")
RUNS = {"equals signs": "=" * 100_000, "spaces": " " * 1_100_000, "letters": "é" * 50_000, "too long": "word " * 5000}


COSTLY = {
    "values": b"[%b[]]" % (b"[]," * 300_000),
    "depth": b"[" * 5000 + b"]" * 5000,
    "size": b'"%b"' % (b"a" * (17 << 20)),
    "size, and half a character": b'"\\ud83c%b"' % (b"a" * (17 << 20)),
    "digits": b"7" * (4 << 20),
}
PATHS = [CHAT, RESPONSES, MESSAGES, "/invocations"]


def holding(value, model):
    return b'{"stream":true,"messages":[{}],"input":"a","extra":%b,"model":"%b"}' % (value, model)


@pytest.mark.parametrize("kind", COSTLY)
@pytest.mark.parametrize("path", PATHS)
def test_a_body_that_is_costly_to_parse_is_refused_by_name(kind, path):
    result = run(HI, request=holding(COSTLY[kind], b"gpt-oss"), path=path, owner="vllm")
    assert result.status == 413
    assert "too costly to read" in result.error
    assert result.upstream.bodies == []


@pytest.mark.parametrize("kind", COSTLY)
@pytest.mark.parametrize(("model", "options"), [(b"llama", {}), (b"gpt-oss", {"mode": "observe"})])
def test_another_models_costly_request_is_passed_on_and_logged(caplog, kind, model, options):
    body = holding(COSTLY[kind], model)
    result = run(stream(FINAL, "Hi"), request=body, owner="vllm", **options)
    assert result.upstream.bodies == [body]
    assert result.body == result.upstream.sent
    assert "went on unread" in caplog.text


@pytest.mark.parametrize(("top", "inner", "status"), [(b"llama", b"gpt-oss", 200), (b"house", b"llama", 413)])
def test_a_costly_requests_model_is_the_one_at_the_top_by_any_of_its_names(top, inner, status):
    body = holding(b'{"model":"%b","a":%b}' % (inner, COSTLY["values"]), top)
    assert run(HI, request=body, owner=[{"id": "house", "root": "openai/gpt-oss-20b"}]).status == status


@pytest.mark.parametrize("path", PATHS[2:])
@pytest.mark.parametrize(("model", "status"), [(b"gpt-oss", 413), (b"llama", 200)])
def test_the_model_decides_past_the_limit_on_a_path_that_other_apps_use_too(path, model, status):
    assert run(HI, request=holding(b'"%b"' % (b"a" * 2000), model), path=path, max_body_bytes=1000).status == status


@pytest.mark.parametrize("text", [",", "[{", '\\",', '",\\', "7" * 16])
def test_what_stands_in_a_string_costs_nothing(text):
    request = {"messages": [{"role": "user", "content": text * 200_001}], "include_reasoning": False}
    assert run(stream({"reasoning": "Secret."}, "Hi"), request=request).brief == ("", "Hi", [], "stop")


@pytest.mark.parametrize("messages", [[], None])
def test_a_request_with_no_messages_passes_byte_for_byte(messages):
    body = json.dumps(request_with({"messages": messages, "reasoning_effort": "none"})).encode()
    result = run(stream(), request=body, owner="vllm")
    assert result.upstream.bodies == [body]
    assert result.body == result.upstream.sent


@pytest.mark.parametrize("text", RUNS)
@pytest.mark.parametrize("place", ["user", "system", "tool description"])
def test_a_prompt_that_is_pathological_or_cannot_fit_is_left_to_the_engine(text, place):
    fields = {"messages": [{"role": place, "content": RUNS[text]}]}
    if place == "tool description":
        fields = {"tools": [{"type": "function", "function": {"name": "f", "description": RUNS[text]}}]}
    result = run(stream(), HI, request=fields, owner="acme", source="completions")
    assert result.upstream.paths == ["chat/completions"] * 2
    assert result.brief[1] == "Hi"
    assert result.upstream.requests[0] == request_with(fields)


def test_such_reasoning_is_retried_and_not_resumed():
    result = run(stream({"reasoning": "." * 60_000}), HI, owner="sglang", loop_chars=0)
    assert result.upstream.paths == ["chat/completions"] * 2
    assert result.brief[1] == "Hi"


def test_a_run_of_ordinary_length_is_still_rendered():
    fields = {"messages": [{"role": "user", "content": "=" * 2000}]}
    assert run(completion(FINAL + "Hi"), request=fields, source="completions").upstream.paths == ["completions"]


@pytest.mark.parametrize("text", ["<|start|>" * 110_000, f"{CALL}{{}}<|call|>" * 129], ids=["markers", "calls"])
def test_history_that_is_costly_to_clean_is_left_as_it_is(text):
    body = json.dumps(request_with({"messages": [{"role": "assistant", "content": text}], "tools": tools("tides")}))
    result = run(HI, request=body.encode())
    assert result.upstream.bodies == [body.encode()]
    assert result.brief[1] == "Hi"


@pytest.mark.parametrize("seed", range(5))
def test_text_that_is_encoded_in_steps_has_the_same_ids(seed):
    atoms = [*"aB7 \n\r\t'./=_-{\"，。潮é\u0301🌊", "'s", "it", "The", "  ", "123", "<|end|>"]
    text = "".join(random.Random(seed).choices(atoms, k=60_000))
    prompt = PromptText(corpus.library().vocabulary, 10**6)
    prompt.add_text(text)
    assert prompt.ids == plain_tokens(text)


def test_many_runs_that_are_each_cheap_count_together():
    def route(runs):
        request = {"messages": [{"role": "user", "content": " ".join(["=" * 3000] * runs)}]}
        return run(completion(FINAL + "Hi"), request=request, engine="vllm", source="completions").upstream.paths[0]

    assert route(2) == "completions"
    assert route(150) == "chat/completions"


def test_a_body_that_is_declared_too_large_reaches_an_observed_app_whole():
    result = run(HI, mode="observe", max_body_bytes=20)
    assert result.upstream.requests == [request_with()]
    assert result.body == result.upstream.sent


@pytest.mark.parametrize("times", [1, 2000])
def test_numbers_keep_their_values_in_a_request_of_any_size(times):
    numbers = b"[%b0]" % (b"1e300,-0.1,1e999,7," * times)
    body = b'{"model":"gpt-oss","stream":true,"messages":[{"role":"user"}],"reasoning_effort":"max","x":%b}' % numbers
    sent = run(stream("Hi"), request=body).upstream.requests[0]
    assert sent["reasoning_effort"] == "high"
    assert sent["x"] == json.loads(numbers)
