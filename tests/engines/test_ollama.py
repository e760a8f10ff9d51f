import anthropic
import httpx
import ollama
import openai
import pytest

from tests.conformance import check
from tests.support.harness import CALL, FINAL, THINK, tools
from tests.support.rigs import (
    ANY_PROMPT,
    LIVE,
    SPELLED,
    asking,
    check_spelled_markers,
    check_the_bridge,
    doctor,
    expected,
    live,
    rigs,
    score,
)
from tests.support.servers import proxy

OLLAMA = ["ollama-0.24.0"]
NO_START = "<|channel|>final<|message|>"
RULES = [
    *ANY_PROMPT,
    *SPELLED,
    {"when": "[wave]", "say": f'{THINK}{CALL}{{"sea":"🌊 <b>"}}<|call|>'},
    {"when": "[dropped wave]", "say": f"{THINK}{NO_START}A 🌊 b<|return|>"},
    {"when": "[respelled]", "say": f"{THINK}<|channel|>commentary to=functions.tide_times<|message|>{{}}<|call|>"},
    {"when": "[json]", "ends_with": "<|start|>assistant", "say": f'{THINK}{FINAL}{{"a":1}}<|return|>'},
    {"when": "[json]", "say": '{"a":1}<|return|>'},
    {"when": "[count]", "say": f"{THINK}{FINAL}one two three four five<|return|>"},
    {"when": "[bad]", "say": f"{THINK}{CALL}not JSON<|call|>"},
    {"when": "[memory]", "ends_with": "06:10<|end|><|start|>assistant", "say": f"{NO_START}At 06:10.<|return|>"},
    {"when": "[memory]", "say": f'<|channel|>analysis<|message|>Look it up.<|end|>{CALL}{{"port":"Brest"}}<|call|>'},
]
BOTH_FORMS = pytest.mark.parametrize("stream", [True, False])
WITH_OBJECTS = [case for case in LIVE if all(isinstance(call["arguments"], dict) for call in expected(case)[1])]


@pytest.fixture(scope="class")
def front(rig):
    with proxy(rig.url, "--memory", "local") as started:
        yield started


def native_turn(url, text, stream, **fields):
    """(content, calls), as the `ollama` library gives them."""
    reply = ollama.Client(url).chat(**asking(text), stream=stream, **fields)
    messages = [part.message for part in (reply if stream else [reply])]
    calls = [dict(call.function) for message in messages for call in message.tool_calls or ()]
    assert "<|" not in "".join(message.thinking or "" for message in messages)
    return "".join(message.content or "" for message in messages), calls


def native_score(label, url):
    def is_right(case, stream):
        offered = check.request_for(case, stream).get("tools")
        try:
            return native_turn(url, live.prompt_of(case), stream, tools=offered) == expected(case)
        except (ollama.ResponseError, AssertionError):
            return False

    wrong = [case["id"] for case in WITH_OBJECTS if not (is_right(case, True) and is_right(case, False))]
    print(f"\nSCORE {label}: {len(WITH_OBJECTS) - len(wrong)} of {len(WITH_OBJECTS)}")
    return wrong


@rigs(OLLAMA, flags=("--name", "ada/tides:7b", "--name", "gpt-oss"), rules=RULES)
class TestBehindTheProxy:
    def test_every_live_case(self, rig, front):
        assert score("ollama alone", rig.url)
        assert not score("ollama proxied", front.url)

    def test_every_live_case_on_its_own_api(self, rig, front):
        assert native_score("ollama alone, /api/chat", rig.url)
        assert not native_score("ollama proxied, /api/chat", front.url)

    def test_every_live_case_on_responses(self, front):
        check_the_bridge(front.url)

    def test_a_marker_that_is_only_spelled_stays_text(self, front):
        check_spelled_markers(front.url)

    @BOTH_FORMS
    def test_a_healthy_call_is_no_repair(self, front, stream):
        before = front.log
        turn = live.ask(front.url, asking("[wave]", tools=tools("tides"), stream=stream))
        assert turn["tool_calls"] == [{"name": "tides", "arguments": '{"sea":"🌊 <b>"}'}]
        assert native_turn(front.url, "[wave]", stream, tools=tools("tides"))[1][0]["arguments"] == {"sea": "🌊 <b>"}
        assert front.log == before

    def test_a_split_character_in_text_that_its_parser_drops(self, front):
        assert live.ask(front.url, asking("[dropped wave]", stream=True))["content"] == "A 🌊 b"

    def test_a_respelled_name(self, front):
        turn = live.ask(front.url, asking("[respelled]", tools=tools("tide-times")))
        assert turn["tool_calls"] == [{"name": "tide-times", "arguments": "{}"}]

    @BOTH_FORMS
    def test_a_json_answer_for_which_ollama_generates_twice(self, front, stream):
        turn = live.ask(front.url, asking("[json]", response_format={"type": "json_object"}, stream=stream))
        assert (turn["reasoning"], turn["content"], turn["finish_reason"]) == ("Think.", '{"a":1}', "stop")
        assert native_turn(front.url, "[json]", stream, format="json") == ('{"a":1}', [])

    @BOTH_FORMS
    @pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
    def test_a_call_that_the_budget_cuts_ends_in_length(self, front, stream, field):
        turn = live.ask(front.url, asking("[wave]", tools=tools("tides"), stream=stream, **{field: 22}))
        assert (turn["tool_calls"], turn["finish_reason"]) == ([], "length")

    def test_usage_after_a_stop_string_has_the_prompt(self, rig, front):
        def ask(url, **fields):
            return httpx.post(f"{url}/v1/chat/completions", json=asking("[count]", **fields)).json()

        stopped = ask(front.url, stop=["three"])
        assert stopped["choices"][0]["message"]["content"] == "one two "
        assert stopped["usage"]["prompt_tokens"] == ask(rig.url)["usage"]["prompt_tokens"]

    def test_count_tokens(self, front):
        client = anthropic.Anthropic(base_url=front.url, api_key="none")
        assert 5 < client.messages.count_tokens(**asking("Say hello.")).input_tokens < 100

    @BOTH_FORMS
    def test_arguments_that_its_own_api_cannot_hold_are_an_error_that_says_so(self, front, stream):
        with pytest.raises(ollama.ResponseError, match="arguments"):
            native_turn(front.url, "[bad]", stream, tools=tools("tides"))

    def test_an_earlier_response_can_be_named(self, front):
        client = openai.OpenAI(base_url=f"{front.url}/v1", api_key="none")
        offered = [{"type": "function", "name": "tides", "parameters": {"type": "object"}}]
        first = client.responses.create(model="gpt-oss", input="[memory]", tools=offered)
        result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "06:10"}
        second = client.responses.create(model="gpt-oss", input=[result], tools=offered, previous_response_id=first.id)
        assert second.output_text == "At 06:10."

    def test_reasoning_is_put_back_for_a_client_that_replays_a_call_with_no_id(self, rig, front):
        client = ollama.Client(front.url)
        messages = asking("[memory] again")["messages"]
        calls = client.chat("gpt-oss", messages, tools=tools("tides")).message.tool_calls
        messages += [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "06:10"}]
        assert client.chat("gpt-oss", messages, tools=tools("tides")).message.content == "At 06:10."
        assert "Look it up." in rig.printed("prompt")[-1]["text"]

    def test_its_other_routes_pass(self, front):
        assert {model.model for model in ollama.Client(front.url).list().models} == {"gpt-oss:latest", "ada/tides:7b"}
        assert ollama.Client(front.url).chat("gpt-oss", []).done_reason == "load"
        assert ollama.Client(front.url).generate("gpt-oss", "Say hello.").response == "Hello."
        assert 'reason="own_route"} 1' in httpx.get(f"{front.url}/harmony-sse/metrics").text

    def test_doctor_finds_all_well(self, rig):
        result = doctor(rig.url)
        assert (result.returncode, "131072 tokens" in result.stdout) == (0, True), result.stdout


@rigs(OLLAMA, flags=("--context", "4096"), rules=RULES)
class TestWithItsDefaultContext:
    LONG = "The tide is high. " * 1200

    def test_doctor_and_the_start_say_that_it_is_too_small(self, rig, front):
        result = doctor(rig.url)
        assert result.returncode == 1
        for said in (result.stdout, front.log):
            assert "4096 tokens, which is too small for agents" in said

    def test_a_task_that_it_would_drop_is_an_error_on_every_api(self, front):
        messages = [{"role": "user", "content": "Say hello."}, {"role": "assistant", "content": self.LONG}]
        requests = {
            "/v1/chat/completions": {"messages": [*messages, {"role": "user", "content": "Say hello." + self.LONG}]},
            "/api/chat": {"messages": [{"role": "user", "content": "Say hello." + self.LONG}]},
            "/v1/responses": {"input": [*messages, {"role": "user", "content": "Say hello."}]},
            "/v1/messages": {"messages": messages[:1], "system": self.LONG, "max_tokens": 99},
        }
        for path, fields in requests.items():
            reply = httpx.post(front.url + path, json={"model": "gpt-oss", **fields})
            assert reply.status_code == 400, path
            assert "4096" in reply.text
            assert "OLLAMA_CONTEXT_LENGTH" in reply.text

    def test_old_messages_of_a_chat_may_go_as_they_do_alone(self, front):
        messages = [{"role": "user", "content": self.LONG}, {"role": "assistant", "content": "So it is."}]
        turn = live.ask(front.url, {"model": "gpt-oss", "messages": [*messages, *asking("Say hello.")["messages"]]})
        assert turn["content"] == "Hello."
        assert 'reason="dropped_messages"} 1' in httpx.get(f"{front.url}/harmony-sse/metrics").text

    def test_a_clients_own_num_ctx_holds(self, front):
        assert native_turn(front.url, "Say hello." + self.LONG, True, options={"num_ctx": 16384}) == ("Hello.", [])


@rigs(OLLAMA, flags=("--parser", "passthrough"))
class TestWithNoParser:
    def test_every_live_case(self, front):
        assert not score("ollama with no parser, proxied", front.url)
