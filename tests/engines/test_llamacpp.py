import httpx
import ollama
import pytest

from tests.support.harness import CALL, FINAL, THINK, tools
from tests.support.rigs import ANY_PROMPT, SPELLED, asking, check_spelled_markers, doctor, live, rigs, score
from tests.support.servers import proxy

LLAMACPP = ["llamacpp-9222"]
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDES = [{"type": "function", "function": {"name": "tides", "parameters": PORT}}]
INTENDS = CALL.removeprefix("<|start|>assistant") + '{"port":"Brest"}<|call|>'
RULES = [
    *ANY_PROMPT,
    *SPELLED,
    {"when": "[42]", "ends_with": "<|message|>", "say": '{"port":42}<|call|>', "intends": INTENDS},
    {"when": "[42]", "say": f'{THINK}{CALL}{{"port":42}}<|call|>', "intends": INTENDS},
    {"when": "[count]", "say": f"{THINK}{FINAL}one two three four five<|return|>"},
]
BOTH_FORMS = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture(scope="class")
def front(rig):
    with proxy(rig.url) as started:
        yield started


@rigs(LLAMACPP, rules=RULES)
class TestBehindTheProxy:
    def test_every_live_case_but_the_one_that_a_grammar_closes(self, rig, front):
        assert score("llama.cpp alone", rig.url)
        assert set(score("llama.cpp proxied", front.url)) == {"arguments-missing-brace"}

    def test_a_marker_that_is_only_spelled_stays_text(self, front):
        check_spelled_markers(front.url)

    @BOTH_FORMS
    @pytest.mark.parametrize("flags", [(), ("--retries", "0"), ("--tool-calls", "stream"), ("--on-bad-call", "pass")])
    def test_a_call_meets_its_schema_as_it_does_alone(self, rig, stream, flags):
        request = asking("[42]", tools=TIDES, stream=stream)
        with proxy(rig.url, *flags) as front:
            turns = [live.ask(url, request) for url in (rig.url, front.url)]
        for turn in turns:
            (call,) = live.comparable(turn["tool_calls"])
            assert isinstance(call["arguments"]["port"], str)

    def test_a_healthy_turn_is_no_repair_and_has_the_same_usage(self, rig, front):
        before = front.log
        request = asking("What time is it?", tools=tools("get_time"))
        alone, proxied = (httpx.post(f"{url}/v1/chat/completions", json=request).json() for url in (rig.url, front.url))
        for count in ("prompt_tokens", "completion_tokens"):
            assert alone["usage"][count] == proxied["usage"][count]
        assert front.log == before

    @pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
    def test_a_budget_holds(self, front, field):
        turn = live.ask(front.url, asking("[count]", **{field: 13}))
        assert (turn["content"], turn["finish_reason"]) == ("one two", "length")

    def test_ollamas_api_is_served_from_it(self, front):
        reply = ollama.Client(front.url).chat(**asking("[42]"), tools=TIDES)
        assert reply.message.thinking.startswith("Think.")
        assert isinstance(reply.message.tool_calls[0].function.arguments["port"], str)

    def test_doctor_and_the_start_give_its_context(self, rig, front):
        context = httpx.get(f"{rig.url}/props").json()["default_generation_settings"]["n_ctx"]
        result = doctor(rig.url)
        assert "/v1/completions, so the engine's parsers are skipped" in result.stdout
        for said in (result.stdout, front.log):
            assert f"{context} tokens" in said


@rigs(LLAMACPP, flags=("--", "--skip-chat-parsing"))
class TestWithNoParser:
    def test_every_live_case_but_the_one_that_a_grammar_closes(self, front):
        assert set(score("llama.cpp --skip-chat-parsing proxied", front.url)) == {"arguments-missing-brace"}
