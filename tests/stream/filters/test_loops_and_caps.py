import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harmony_sse.request import recovery
from harmony_sse.stream.filters import loops
from tests.support import harness, messages, responses
from tests.support.harness import FINAL, Body, encoding, message, stream, tokens, tools
from tests.support.responses import assemble_response, message_item, reasoning_item, response_stream
from tests.support.tapped import START, completion, in_step, resumed_from, said, with_prompt

ANALYSIS = "<|channel|>analysis<|message|>"
CLOSED = f"<|end|>{FINAL}"
PASSAGE = " Wait, check the rota again."
ANSWER = completion("Nobody.<|return|>")
SHORT = {"loop_chars": 2000}  # it keeps these tests quick
BOTH_FORMS = pytest.mark.parametrize("streamed", [True, False])


def run(*scripts, **options):
    return harness.run(*scripts, **SHORT | options)


def words(text):
    return [encoding().decode([token]) for token in tokens(text)]


def reasoning(text, finish="length"):
    return stream(*({"reasoning": word} for word in words(text)), finish=finish)


def with_ids(text, *more, finish="length"):
    return in_step(ANALYSIS, *said("reasoning", *words(text)), *more, finish=finish)


def prose(size):
    rng = random.Random(size)
    return "".join(rng.choice("abcdefg ") for _ in range(size))


LOOP = "Who is it?" + PASSAGE * 500


@settings(max_examples=500, deadline=None)
@given(st.text("ab", max_size=8), st.text("ab", min_size=1, max_size=8), st.integers(1, 9), st.integers(1, 24))
def test_the_search_finds_what_the_rule_says(before, passage, times, least):
    text = before + passage * times
    runs = {period: max(least, 3 * period) for period in range(1, len(text))}
    periods = [p for p, run in runs.items() if run <= len(text) and text[-run:-p] == text[-run + p :]]
    assert loops._period(text, least) == min(periods, default=0)


@pytest.mark.parametrize("play", [with_ids, lambda text: with_prompt(reasoning(text))])
def test_a_loop_is_cancelled_and_resumed_without_its_repeats(play):
    result = run(play(LOOP), ANSWER, owner="vllm")
    assert result.brief[1:] == ("Nobody.", [], "stop")
    assert result.repairs == {"loop", "resumed"}
    assert 2000 <= len(result.brief[0]) < 3010
    assert resumed_from(result) == f"{ANALYSIS}Who is it?{PASSAGE}{CLOSED}"


def test_a_loop_of_whole_messages_or_of_split_characters_is_cancelled():
    again = f"<|end|>{START}{ANALYSIS}"
    steps = in_step(f"{ANALYSIS}Look.", *[again, "Look."] * 2000, finish="length")
    assert resumed_from(run(steps, ANSWER, owner="vllm")) == f"{ANALYSIS}Look.{CLOSED}"
    steps = in_step(f"{ANALYSIS}Look", *["𓀀 🌊"] * 2000, finish="length")
    assert resumed_from(run(steps, ANSWER, owner="vllm")) == f"{ANALYSIS}Look𓀀 🌊{CLOSED}"


@pytest.mark.parametrize(
    ("text", "is_a_loop"),
    [
        ("x" * 3000, True),
        (prose(3000) * 4, True),
        (prose(3001) * 5, False),
        (prose(2500) * 2 + prose(2500)[:-1], False),
        (prose(5000) + PASSAGE * 70 + prose(1000), False),
        ("".join(f" Step {n}: check." for n in range(500)), False),
    ],
    ids=range(6),
)
def test_what_is_a_loop(text, is_a_loop):
    script = stream(*({"reasoning": text[at : at + 7]} for at in range(0, len(text), 7)), "First.")
    assert run(script, stream("Second.")).brief[1] == ("Second." if is_a_loop else "First.")


@pytest.mark.parametrize(
    ("text", "is_a_loop"),
    [
        (str([[0] * 30] * 30), False),
        (str([0.0] * 1536), False),
        ("I will not talk in class.\n" * 100, False),
        (PASSAGE * 1300, True),
    ],
    ids=["grid", "vector", "lines", "loop"],
)
def test_by_default_reasoning_may_write_out_what_repeats(text, is_a_loop):
    script = stream(*({"reasoning": text[at : at + 7]} for at in range(0, len(text), 7)), "First.")
    assert harness.run(script, stream("Second.")).brief[1] == ("Second." if is_a_loop else "First.")


@pytest.mark.parametrize(("budget", "answer"), [(1024, "First."), (4096, "Second.")])
def test_a_loop_is_cancelled_for_a_retry_only_while_more_is_left_than_was_spent(budget, answer):
    script = stream(*[{"reasoning": "0, 0"}] * 800, "First.")
    assert run(script, stream("Second."), request={"max_tokens": budget}).brief[1] == answer


def test_the_last_generation_that_is_allowed_runs_on():
    script = reasoning(LOOP)
    result = run(script, script, script, retries=2)
    assert len(result.upstream.requests) == 3
    assert result.brief[3] == "length"
    assert result.brief[0].endswith("\n" + LOOP)


@pytest.mark.parametrize(
    ("fields", "options"),
    [({}, {"retries": 0}), ({}, {"loop_chars": 0}), ({"ignore_eos": True}, {}), ({"max_tokens": 100}, {})],
)
def test_a_loop_is_left_alone_where_no_recovery_can_follow(fields, options):
    script = reasoning(LOOP)
    result = run(script, request=fields, **options)
    assert result.body == b"".join(script)
    assert result.reports == []


def test_a_loop_is_left_alone_where_the_shared_budget_is_spent(monkeypatch):
    monkeypatch.setattr(recovery, "_ALWAYS_ALLOWED", 0)
    assert run(reasoning(LOOP)).brief == (LOOP, "", [], "length")


@pytest.mark.parametrize("on_empty", ["pass", "error"])
def test_if_the_recovery_is_turned_away_the_turn_ends_in_length(on_empty):
    assert run(reasoning(LOOP), Body({}, 503), on_empty=on_empty).brief[1:] == ("", [], "length")


def test_a_response_that_is_not_streamed_is_not_judged():
    assert run(message(reasoning=LOOP, finish="length"), request={"stream": False}).brief == (LOOP, "", [], "length")


def test_the_other_formats_and_excluded_reasoning():
    assert messages.brief(messages.ask(reasoning(LOOP), stream("Hi"), request={"max_tokens": 9000}, **SHORT))[1] == "Hi"
    scripts = response_stream(reasoning_item(*words(LOOP)), status="incomplete"), response_stream(message_item("Hi"))
    assert assemble_response(responses.ask(*scripts, **SHORT))[1:] == ("Hi", [], "completed")
    assert run(reasoning(LOOP), stream("Hi"), request={"include_reasoning": False}).brief == ("", "Hi", [], "stop")


LONG = "".join(f" Step {n}." for n in range(400))


@BOTH_FORMS
@pytest.mark.parametrize(
    ("fields", "options", "cap"),
    [
        ({}, {"max_reasoning_tokens": 50}, 50),
        ({}, {"max_reasoning_tokens": 900, "retries": 0}, 900),
        ({"reasoning": {"max_tokens": 40}}, {"max_reasoning_tokens": 50}, 40),
        ({"thinking": {"type": "enabled", "budget_tokens": 60}}, {"max_reasoning_tokens": 50}, 50),
        ({"thinking_token_budget": 30}, {}, 30),
        ({"max_tokens": 300}, {"answer_reserve": 40}, 260),
        ({"max_tokens": 30}, {"answer_reserve": 40}, 4),
    ],
)
def test_reasoning_is_closed_at_the_least_cap(fields, options, cap, streamed, monkeypatch):
    monkeypatch.setattr(recovery, "_ALWAYS_ALLOWED", 0)
    result = run(with_ids(LONG), ANSWER, request=fields | {"stream": streamed}, owner="vllm", **options)
    thought = "".join(words(LONG)[: cap - 3])  # the header takes three
    assert result.brief == (thought, "Nobody.", [], "stop")
    assert result.repairs == {"reasoning_cap", "resumed"}
    assert resumed_from(result) == f"{ANALYSIS}{thought}{CLOSED}"
    first, second = result.upstream.requests
    assert first.keys().isdisjoint({"reasoning", "thinking", "thinking_token_budget"})
    assert "max_tokens" not in fields or second["max_tokens"] == fields["max_tokens"] - cap


def test_an_answer_may_run_past_the_cap():
    script = with_ids("Short.", CLOSED, *said("content", *words(LONG)), finish="stop")
    result = run(script, owner="vllm", max_reasoning_tokens=50)
    assert result.brief == ("Short.", LONG, [], "stop")
    assert result.reports == []


def test_a_cap_applies_once_and_leaves_the_retry_for_a_turn_that_then_fails():
    scripts = with_ids(LONG), completion(f"{ANALYSIS}{LONG}<|return|>"), completion(f"{FINAL}Hi<|return|>")
    result = run(*scripts, request={"tools": tools("tides")}, owner="vllm", max_reasoning_tokens=50)
    assert result.brief[0].endswith(LONG)
    assert result.brief[1] == "Hi"


@pytest.mark.parametrize(("owner", "options"), [("Cerebras", {}), ("vllm", {"resume": False})])
def test_where_resume_is_impossible_nothing_changes(owner, options):
    request = {"reasoning": {"max_tokens": 5}, "stream": False}
    result = run(message(reasoning=LONG, content="Hi"), request=request, owner=owner, tap=False, **options)
    assert result.brief[:2] == (LONG, "Hi")
    assert result.reports == []
    assert request.items() <= result.upstream.requests[0].items()


def test_the_other_formats_have_caps_of_their_own():
    thinking = {"thinking": {"type": "enabled", "budget_tokens": 20}, "tools": []}
    assert messages.brief(messages.ask(with_ids(LONG), ANSWER, request=thinking, owner="vllm"))[1] == "Nobody."
    result = responses.ask(
        with_ids(LONG), ANSWER, request={"store": False, "tools": [], "reasoning": {"max_tokens": 20}}, owner="vllm"
    )
    assert assemble_response(result)[1:] == ("Nobody.", [], "completed")


@pytest.mark.parametrize(
    ("text", "options", "repair"), [(LOOP, {}, "loop"), (LONG, {"max_reasoning_tokens": 9}, "reasoning_cap")]
)
def test_observe_mode_counts_and_changes_nothing(text, options, repair):
    script = reasoning(text)
    result = run(script, mode="observe", **options)
    assert result.body == b"".join(script)
    assert result.repairs == {repair}


@pytest.mark.parametrize("status", [404, 503])
@pytest.mark.parametrize("retries", [0, 1])
def test_where_the_resume_is_turned_away_the_client_gets_the_turn_that_it_would_have_had(status, retries):
    whole = with_ids(LONG[:300], CLOSED, *said("content", "Hi"), finish="stop")
    request = {"reasoning": {"max_tokens": 40}, "max_tokens": 200}
    result = run(whole, Body({}, status), whole, request=request, owner="vllm", retries=retries)
    assert result.brief[1:] == ("Hi", [], "stop")
    assert result.upstream.requests[-1]["max_tokens"] == 200


def test_a_long_loop_is_resumed_without_its_repeats_too():
    card = [{"id": "gpt-oss", "owned_by": "vllm"}]
    result = harness.run(with_ids("Who is it?" + PASSAGE * 1300), ANSWER, owner=card)
    assert 32_768 <= len(result.brief[0]) < 33_800
    assert resumed_from(result) == f"{ANALYSIS}Who is it?{PASSAGE}{CLOSED}"
