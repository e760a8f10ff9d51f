"""A turn with no answer and no call is an error, unless that is what the model or the client chose."""

import pytest

from tests.support.harness import DONE, FINAL, THINK, chunk, message, run, stream, usage
from tests.support.tapped import START, completion, tapped, with_prompt

LOST = stream({"reasoning": "So."})


def stopped(**fields):
    return [*stream({"reasoning": "So."}, finish=None), chunk({}, "stop", **fields), DONE]


def test_an_empty_turn_is_an_error_with_no_settings():
    assert run(LOST, LOST).brief == ("So.\nSo.", "", [], "error")
    whole = run(message(reasoning="So."), request={"stream": False})
    assert whole.status == 502
    assert whole.json["error"]["code"] == "empty_turn"


def test_one_that_has_spent_its_budget_ends_in_length():
    assert run(stream({"reasoning": "So."}, used=usage(5, 9)), request={"max_tokens": 9}).brief[3] == "length"


@pytest.mark.parametrize(("header", "finish"), [(FINAL, "stop"), (f"{START}<|channel|>finall<|message|>", "error")])
def test_an_empty_final_message_is_an_answer_if_it_is_well_formed(header, finish):
    assert run(stream(THINK + header)).brief[1:] == ("", [], finish)
    assert run(tapped(f"{THINK}{header}<|return|>"), owner="vllm").brief[1:] == ("", [], finish)


@pytest.mark.parametrize("with_ids", [True, False])
def test_an_empty_final_message_is_no_answer_if_a_resume_wrote_its_header(with_ids):
    first = tapped(f"{THINK}<|return|>") if with_ids else with_prompt(LOST)
    result = run(first, completion("<|return|>", with_ids), owner="vllm")
    assert result.upstream.paths[-1] == "completions"
    assert result.brief[3] == "error"


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize("texts", [("Hi", None), (None, "Hi"), (None, None)])
def test_one_empty_choice_of_two_goes_out_as_it_came(streamed, texts):
    deltas = [{"role": "assistant", "reasoning": "So.", "content": text} for text in texts]
    whole = message()
    whole.content["choices"] = [{"index": i, "message": d, "finish_reason": "stop"} for i, d in enumerate(deltas)]
    parts = [chunk(delta, index=at) for at, delta in enumerate(deltas)]
    script = [*parts, chunk({}, "stop", index=0), chunk({}, "stop", index=1), DONE] if streamed else whole
    reports = []
    result = run(script, request={"n": 2, "stream": streamed}, on_report=reports.append)
    assert (result.body == result.upstream.sent) == any(texts)
    assert (b"empty_turn" in result.body) == (not any(texts))
    assert [report.outcome for report in reports] == ["empty"]


@pytest.mark.parametrize("named", [{"stop_reason": 13}, {"matched_stop": 13}, {"stop_reason": 200007}, {}])
def test_a_stop_on_the_clients_own_token_is_no_failure(named):
    script = stopped(**named)
    result = run(script, request={"stop_token_ids": [13, 200007]})
    assert result.body == b"".join(script)
    assert len(result.upstream.requests) == 1


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"stop_token_ids": [13]}, {"stop_reason": None}),
        ({"stop_token_ids": [13]}, {"matched_stop": 200002}),
        ({"stop_token_ids": [200002, 200012]}, {"stop_reason": 200012}),
        ({"stop_token_ids": [200002, 200012]}, {}),
        ({"stop": ["<|end|>"]}, {"stop_reason": None}),
    ],
)
def test_an_empty_turn_that_stops_on_no_token_of_the_clients_is_a_failure(fields, named):
    assert run(stopped(**named), stream("Hi"), request=fields).brief[1] == "Hi"


def test_an_empty_turn_counts_as_empty_also_where_reasoning_is_excluded():
    reports = []
    run(stream({"reasoning": "Hm."}), request={"include_reasoning": False}, on_report=reports.append)
    assert reports[0].outcome == "empty"
