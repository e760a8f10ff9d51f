"""Headers as real models write them, and text that only looks like them."""

import pytest

from tests.support.harness import THINK, call_delta, message, run, stream, tools
from tests.support.tapped import START, tapped

TOOLS = {"tools": tools("tides")}
OBJECT = '{"tide":"high"}'
AGAIN = stream("Again.")


def every_way(text, request=TOOLS):
    """The one result of a raw turn: whole, by characters and from ids. It ends in "Again." where it is retried."""
    briefs = [
        run(script, AGAIN, request=request, owner=owner, resume=False).brief[1:]
        for script, owner in ((stream(text), None), (stream(*text), None), (tapped(text), "vllm"))
    ]
    assert briefs == [briefs[0]] * 3
    return briefs[0]


@pytest.mark.parametrize("request_fields", [TOOLS, {}])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>final <|constrain|>commentary<|message|>",
        "<|channel|>final<|constrain|>analysis<|message|>",
        "<|channel|>final <|constrain|>response<|message|>",
        "<|channel|>final <|constrain|>result<|constrain|>",
        "<|channel|>final <|constrain|>JSON",
        "<|channel|>final <|constrain|>application/json ",
        "<|channel|>final <|constrain|>commentary",
        "<|constrain|>final<|message|>",
        "<|channel|>commentary to=final<|message|>",
        "<|channel|>commentary to=final json",
        "<|channel|>analysis to=final <|constrain|>json<|message|>",
        "<|channel|>commentary to=finaljson<|message|>",
        " to=final<|channel|>commentary<|message|>",
        " to=final<|message|>",
        "<|channel|>final to=user<|message|>",
        "<|channel|>final to=commentary<|message|>",
    ],
)
def test_headers_that_begin_the_answer(header, request_fields):
    assert every_way(f"{THINK}{START}{header}{OBJECT}<|return|>", request_fields) == (OBJECT, [], "stop")


@pytest.mark.parametrize("body", ["High water at six.", "144", "高潮在六点。"])
def test_an_answer_directly_after_the_constrain_marker_keeps_its_first_word(body):
    assert every_way(f"{THINK}{START}<|channel|>final<|constrain|>{body}<|return|>") == (body, [], "stop")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>analysis <|constrain|>final",
        " to=final<|channel|>analysis",
        *(f"<|channel|>commentary to={name}" for name in ("developer", "system", "tool", "functions", "analysis")),
    ],
)
def test_headers_that_begin_neither_an_answer_nor_a_call(header):
    assert every_way(f"{THINK}{START}{header}<|message|>{OBJECT}<|call|>") == ("Again.", [], "stop")


@pytest.mark.parametrize("name", ["final", "developer", "functions"])
def test_an_odd_recipient_is_a_call_where_a_tool_has_that_name(name):
    turn = f"{THINK}{START}<|channel|>commentary to={name}<|message|>{OBJECT}<|call|>"
    assert every_way(turn, {"tools": tools(name)}) == ("", [(name, OBJECT)], "tool_calls")


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary <|constrain|>name=functions.tides<|message|>",
        "<|channel|>commentary functions.tides <|constrain|>json<|message|>",
        "<|channel|>commentary call functions.tides<|message|>",
        "<|channel|>commentary tool:functions.tides json",
        "<|channel|>final <|constrain|>functions.tides<|message|>",
        " recipient=functions.tides<|channel|>commentary<|message|>",
    ],
)
def test_a_declared_name_in_its_namespace_is_the_recipient_anywhere(header):
    assert every_way(f"{THINK}{START}{header}{OBJECT}<|call|>") == ("", [("tides", OBJECT)], "tool_calls")


@pytest.mark.parametrize("prose", ["Skip functions.tides", "We do not need functions.tides for this one."])
def test_a_declared_name_is_no_recipient_in_reasoning_that_lost_its_message_marker(prose):
    result = run(stream(f"<|channel|>analysis {prose}<|channel|>final<|message|>Hi.<|return|>"), request=TOOLS)
    assert result.brief == (prose, "Hi.", [], "stop")


@pytest.mark.parametrize("name", ["final", "final<|constrain|>json"])
def test_a_call_to_final_that_the_engine_has_parsed_is_the_answer(name):
    result = run(stream({"reasoning": "So."}, call_delta(OBJECT, name), finish="tool_calls"), request=TOOLS)
    assert result.brief == ("So.", OBJECT, [], "stop")


@pytest.mark.parametrize("words", ["assistantjson", "assistantcommentaryjson", "assistantcommentary code"])
@pytest.mark.parametrize("split", [list, lambda text: [text]])
def test_header_words_glued_to_an_object_are_a_call_that_lost_its_recipient(words, split):
    script = stream({"reasoning": "So."}, *split(words + OBJECT))
    assert run(script, AGAIN, request=TOOLS).brief == (f"So.\n{OBJECT}", "Again.", [], "stop")
    assert run(script, AGAIN).brief[1] == words + OBJECT


def test_the_header_of_a_declared_call_shows_that_prose_before_it_was_reasoning():
    text = "We look <|channel|>it up.<|channel|>commentary to=functions.tides<|message|>{}<|call|>"
    result = run(message(content=text), request=TOOLS | {"stream": False})
    assert result.brief[1:] == ("", [("tides", "{}")], "tool_calls")


@pytest.mark.parametrize(
    "answer",
    [
        "Write <|channel|>commentary to=functions.other<|message|>{} to call it.",
        "Write <|channel|>commentary to=functions.tides<|message|>{}<|call|> to call it.",
        "Write `<|channel|>commentary to=functions.tides<|message|>{}` to call it.",
        "Write <|channel|>final<|message|> first.",
        "The word assistantfinal is left.",
        "It ends. assistantfinalHere",
        "It ends.assistantfinal Here",
        "Look for `end.assistantfinalHere` in it.",
        'It is."assistantfinal" there.',
        "Call x.assistantfinal_text or y.assistantfinal.",
        "It ends.assistant",
    ],
)
@pytest.mark.parametrize("split", [list, lambda text: [text]])
def test_an_answer_that_only_mentions_one_is_unchanged(answer, split):
    script = stream(*split(answer))
    assert run(script, request=TOOLS).brief == ("", answer, [], "stop")


@pytest.mark.parametrize("thought", ["Keep it short.", 'They ask "why?"', "要简短。"])
def test_assistantfinal_starts_the_answer_with_no_opening_word(thought):
    text = f"{thought}assistantfinal**Yes.**"
    assert run(message(content=text), request={"stream": False}).brief == (thought, "**Yes.**", [], "stop")
    assert run(stream(*text)).brief == ("", f"{thought}\n**Yes.**", [], "stop")
    assert run(stream({"reasoning": "So."}, text)).brief[1] == text
