import pytest

from tests.support.harness import CALL, FINAL, THINK, tools
from tests.support.rigs import ANY_PROMPT, LIVE, asking, doctor, live, rigs, score
from tests.support.servers import proxy

OLLAMA = ["ollama-0.24.0"]
# Their streams end as one does that was cut.
AS_IF_CUT = {"arguments-missing-brace", "call-with-empty-arguments", "junk-header-to-assistant"}
NEED_A_RETRY = {case["id"] for case in LIVE if "retry" in case}  # in which the script repeats its fault
NO_START = "<|channel|>final<|message|>"
RULES = [
    *ANY_PROMPT,
    {"when": "[wave]", "say": f'{THINK}{CALL}{{"sea":"🌊 <b>"}}<|call|>'},
    {"when": "[dropped wave]", "say": f"{THINK}{NO_START}A 🌊 b<|return|>"},
    {"when": "[respelled]", "say": f"{THINK}<|channel|>commentary to=functions.tide_times<|message|>{{}}<|call|>"},
    {"when": "[json]", "ends_with": "<|start|>assistant", "say": f'{THINK}{FINAL}{{"a":1}}<|return|>'},
    {"when": "[json]", "say": '{"a":1}<|return|>'},
]
BOTH_FORMS = pytest.mark.parametrize("stream", [True, False])


@pytest.fixture(scope="class")
def front(rig):
    with proxy(rig.url) as started:
        yield started


@rigs(OLLAMA, flags=("--name", "ada/tides:7b", "--name", "gpt-oss"), rules=RULES)
class TestBehindTheProxy:
    def test_every_live_case_that_one_generation_can_decide(self, rig, front):
        assert score("ollama alone", rig.url)
        found = score("ollama proxied", front.url)
        assert set(found) == AS_IF_CUT | NEED_A_RETRY

    @BOTH_FORMS
    @pytest.mark.parametrize("name", sorted(AS_IF_CUT))
    def test_what_ends_as_if_cut_does_not_end_cleanly(self, front, name, stream):
        case = next(case for case in LIVE if case["id"] == name)
        with pytest.raises(AssertionError, match="got 'error'" if stream else "HTTP 502"):
            live.judge(front.url, "gpt-oss", case, stream)

    @BOTH_FORMS
    def test_a_split_character_in_arguments(self, front, stream):
        turn = live.ask(front.url, asking("[wave]", tools=tools("tides"), stream=stream))
        assert live.comparable(turn["tool_calls"]) == [{"name": "tides", "arguments": {"sea": "🌊 <b>"}}]

    def test_a_split_character_that_ollama_dropped_is_an_error(self, front):
        turn = live.ask(front.url, asking("[dropped wave]", stream=True))
        assert turn["content"] == "A"
        assert turn["finish_reason"] == "error"

    def test_a_respelled_name(self, front):
        turn = live.ask(front.url, asking("[respelled]", tools=tools("tide-times")))
        assert turn["tool_calls"] == [{"name": "tide-times", "arguments": "{}"}]

    @BOTH_FORMS
    def test_a_json_answer_for_which_ollama_generates_twice(self, front, stream):
        turn = live.ask(front.url, asking("[json]", response_format={"type": "json_object"}, stream=stream))
        assert turn["reasoning"] == "Think."
        assert turn["content"] == '{"a":1}'
        assert turn["finish_reason"] == "stop"

    @BOTH_FORMS
    def test_a_call_that_the_budget_cuts_ends_in_length(self, front, stream):
        turn = live.ask(front.url, asking("[wave]", tools=tools("tides"), max_tokens=22, stream=stream))
        assert turn["tool_calls"] == []
        assert turn["finish_reason"] == "length"

    def test_doctor_finds_all_well(self, rig):
        result = doctor(rig.url)
        assert (result.returncode, "ollama" in result.stdout) == (0, True), result.stdout


@rigs(OLLAMA, flags=("--parser", "passthrough"))
class TestWithNoParser:
    def test_every_live_case_that_needs_no_second_generation(self, front):
        assert set(score("ollama with no parser, proxied", front.url)) == NEED_A_RETRY
