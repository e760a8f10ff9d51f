"""The routing rules, one row each, through the exported parser and in every chunking."""

import pytest

from harmony_sse import Answer, End, HarmonyParser, Reasoning, Repair, ToolCall
from harmony_sse.harmony.grammar import header
from harmony_sse.harmony.tools import Tools
from tests.support.harness import CALL, FINAL, PREAMBLE, THINK

A = "<|start|>assistant"
TIDES = [("tides", "{}")]


def parse(pieces, finish="stop", tools=("tides", "Tide Times", "a.b")):
    parser = HarmonyParser(tools)
    events = [event for piece in pieces for event in parser.feed(piece)] + parser.finish(finish)
    reasoning, answer = ("".join(e.text for e in events if isinstance(e, kind)) for kind in (Reasoning, Answer))
    return reasoning, answer, [(e.name, e.arguments) for e in events if isinstance(e, ToolCall)], events[-1].reason


def check(text, expected, **options):
    for pieces in ([text], list(text), [text[at : at + 7] for at in range(0, len(text), 7)]):
        assert parse(pieces, **options)[: len(expected)] == expected


@pytest.mark.parametrize(
    ("header", "name"),
    [
        ("<|channel|>commentary to=functions/tides", "tides"),
        ("<|channel|>commentary to=functions.tidesjson", "tides"),
        ("<|channel|>commentary to= functions.tides", "tides"),
        ("<|channel|>comment to=functions.Tide Times json", "Tide Times"),
        ("<|channel|>final to=a.b", "a.b"),
        ("<|channel|>tides", "tides"),
        ("<|channel|>commentary<|constrain|>functions.tides", "tides"),
        ("<|channel|>commentary to=functions.tides to=functions.other", "tides"),
        ("<|channel|>commentary to=functions.tide", "tide"),
        ("<|start|>commentary to=functions.tides to=assistant", "tides"),
        ("commentary to=functions.tides<|channel|>", "tides"),
        ("<|channel|>commentary to=functions.tides<|message|><|constrain|>json", "tides"),
    ],
)
def test_call_headers(header, name):
    check(f"{THINK}{header}<|message|>{{}}<|call|>", ("Think.", "", [(name, "{}")], "tool_calls"))


@pytest.mark.parametrize(
    "header",
    [
        "<|start|>final", "<|start|>assistantfinal", "<|channel|>analysis<|channel|>final", "<|channel|>final?",
        "<|channel|>fina", "<|channel|>final banana", "<|channel|>final to=user", "<|channel|>commentary to=all",
        "final", "\n<|start|>assistant<|start|>assistant<|channel|>final", "<|channel|>banana", "",
    ],
)  # fmt: skip
def test_answer_headers(header):
    check(f"{THINK}{header}<|message|>Hi.", ("Think.", "Hi.", [], "stop"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        # Missing markers
        (f"{THINK}{A}<|channel|>final json is a format", ("Think.", "json is a format")),
        (f"{THINK}{A}<|channel|>final  two spaces", ("Think.", " two spaces")),
        (f'{THINK}{A}<|channel|>final <|constrain|>json{{"a":1}}', ("Think.", '{"a":1}')),
        (f"{THINK}{A}<|channel|>final {'long ' * 99}", ("Think.", "long " * 99)),
        (f"<|channel|>analysis final answer is 4<|end|>{FINAL}4", ("final answer is 4", "4")),
        ("<|channel|>analysis of the final step we need<|message|>More.", ("of the final step we need\nMore.", "")),
        (f"{THINK}{A}<|channel|>commentary to=functions.tides<|call|>", ("Think.", "", [])),
        (f"{THINK} to=functions.tides {{}}<|call|>", ("Think.", "", TIDES)),
        (
            f'{THINK}{A}<|channel|>commentary to=tides {{"a":1}}<|message|><|call|>',
            ("Think.", "", [("tides", '{"a":1}')]),
        ),
        (f"{THINK}{FINAL}a<|message|>b", ("Think.", "ab")),
        (f'{CALL[:-15]}<|message|>json{{"a":1}}<|call|>', ("", "", [("tides", '{"a":1}')])),
        ("<|channel|><|message|>analysisThink.<|return|>", ("Think.", "")),
        ("<|channel|><|message|>analysis of variance", ("", "analysis of variance")),
        ("<|channel|><|message|>fin", ("", "fin")),
        # Unlabelled text
        (f"{THINK}Ask the user<|channel|>final<|message|>Hi", ("Think.\nAsk the user", "Hi")),
        (f"{THINK}{FINAL}Hi<|end|>after", ("Think.\nafter", "Hi")),
        (f"{THINK} \n<|return|>", ("Think.", "")),
        (f"{THINK}Hi<|end|><|return|>", ("Think.", "Hi")),
        (f"{PREAMBLE}So.<|end|>{CALL}{{}}<|call|>", ("So.", "", TIDES)),
        (f"{THINK}{PREAMBLE}So.<|end|>{CALL}{{}}<|call|>", ("Think.", "So.", TIDES)),
        (f"{THINK}{PREAMBLE}{{x}} is a set<|end|>{CALL}{{}}<|call|>", ("Think.", "{x} is a set", TIDES)),
        (f'{THINK}{PREAMBLE} {{"a":1}}<|end|>{CALL}{{}}<|call|>', ('Think.\n {"a":1}', "", TIDES)),
        # A recipient at the end of a body
        (f"{THINK}{PREAMBLE}Go to it. to=functions.tides<|channel|>x<|message|>{{}}", ("Think.", "Go to it.", TIDES)),
        (f"{THINK}{PREAMBLE}Set to=5{FINAL}Hi", ("Think.", "Set to=5\nHi", [])),
        (f"{PREAMBLE}So. to=tides{A}<|channel|>commentary<|message|>{{}}", ("So.", "", TIDES)),
        (f"{CALL}{{}} to=functions.tides<|channel|>commentary<|message|>{{}}", ("", "", TIDES * 2)),
        # Calls that are none
        (f"{THINK}{A} to=python<|message|>print(1)<|call|>", ("Think.\nprint(1)", "", [], "stop")),
        (f"{THINK}{A} to=python<|message|><|call|>", ("Think.", "", [("python", "{}")])),
        (f"{A} to=python<|message|>x<|end|>{FINAL}Hi", ("x", "Hi", [], "stop")),
        (f"{CALL}print(1)<|call|>", ("", "", [("tides", "print(1)")])),
        (f"{CALL}print(1)<|end|>", ("", "", [("tides", "print(1)")])),
        (f"{CALL}No, again.<|end|><|end|>{CALL}{{}}<|call|>", ("No, again.", "", TIDES)),
        (f'{CALL}{{"a":"Hm. Again.<|end|>{CALL}{{"a":1}}<|call|>', ('{"a":"Hm. Again.', "", [("tides", '{"a":1}')])),
        (f"{CALL}No.<|end|>{THINK}", ("No.\nThink.", "", [], "error")),
        (f"{CALL}{{}}<|end|>{CALL}{{}}<|call|>", ("", "", TIDES * 2)),
        (f"{CALL}{{}}<|call|>So. to=functions.tides<|channel|>x<|message|>", ("", "", TIDES)),
        # No opening header
        (f" …?<|end|>{FINAL}Hi", (" …?", "Hi")),
        ("…and so on.", ("", "…and so on.")),
        (f"See `<|end|>{FINAL}` here", ("", f"See `<|end|>{FINAL}` here")),
        (f"See <|end|>{CALL}{{}}<|call|> here", ("", f"See <|end|>{CALL}{{}}<|call|> here", [])),
        (f"See <|end|>{A} {'x' * 300}<|end|>{FINAL}Hi", ("", f"See <|end|>{A} {'x' * 300}<|end|>{FINAL}Hi")),
        # The end of the turn
        (f"{FINAL}Hi<|endoftext|>{FINAL}More", ("", "Hi")),
        (f"{FINAL}Hi<|end|><|start|>user<|message|>More<|end|>{FINAL}More", ("", "Hi")),
        (f"{CALL}{{}}<|call|>So.{CALL}{{}}<|call|>", ("", "", TIDES)),
        (f"{CALL}{{}}<|call|>\n{CALL}{{}}<|call|>", ("", "", TIDES * 2)),
        (f"{CALL}{{}}<|call|><|start|>functions.tides<|channel|>commentary<|message|>{{}}<|end|>", ("", "", TIDES)),
        (f'{CALL}{{"a":"x{FINAL}Hi', ("", "", [], "error")),
        # Quoting
        (f'{FINAL}Say "<|end|>" now<|return|>', ("", 'Say "<|end|>" now')),
        (f'{FINAL}Say "hi"<|return|>', ("", 'Say "hi"')),
        (f"{FINAL}Use ``a`<|end|>`` now", ("", "Use ``a`<|end|>`` now")),
        (f"{FINAL}Use `a<|end|>\nb`", ("\nb`", "Use `a")),
        (f"{FINAL}~~~\n<|end|>\n~~~<|return|>", ("", "~~~\n<|end|>\n~~~")),
        (f"{FINAL}````\n```\n<|end|>\n````", ("", "````\n```\n<|end|>\n````")),
        (f'{FINAL}["a <|end|> \\" b"]<|return|>', ("", '["a <|end|> \\" b"]')),
        (f'{FINAL}He said "a <|return|> b"', ("", 'He said "a ')),
        (f"<|channel|>analysis<|message|>```\nx<|end|>{FINAL}Hi\n```", ("```\nx", "Hi\n```")),
        (f"{A}<|channel|>final Use `<|end|>` now", ("", "Use `<|end|>` now")),
        (f'{CALL}{{"a":"`"}}<|call|>{CALL}{{"a":"`"}}<|call|>', ("", "", [("tides", '{"a":"`"}')] * 2)),
        # Other spellings
        ("analysis2 ways.assistantcommentaryWait.assistantfinal json{}", ("2 ways.", "Wait.\n{}")),
        (
            'analysisGo.assistant to=functions.tidescommentary json{"a":"assistantfinal"}',
            ("Go.", "", [("tides", '{"a":"assistantfinal"}')]),
        ),
        ("analysis.py is a file", ("", "analysis.py is a file")),
        ("final**Four**", ("", "**Four**")),
        ("final## Sum", ("", "## Sum")),
        ("final| a |", ("", "| a |")),
        ("final1,200.5\n", ("", "1,200.5\n")),
        ("final#1 draft", ("", "final#1 draft")),
        ("final3rd", ("", "final3rd")),
        ("assistantfinalHi", ("", "Hi")),
        ("assistantanalysisSo.assistantfinalHi", ("So.", "Hi")),
        ("analysis to=functions.tides code{}", ("", "", TIDES)),
        ("to=functions.other {}", ("", "to=functions.other {}", [])),
        ("finalPrice is 3", ("", "finalPrice is 3")),
        ("<think>a</think>\n\nb <think>c</think>", ("a", "\n\nb <think>c</think>")),
        ("<think>never closed", ("never closed", "")),
        ("to=5 is fine <|message|>", ("", "to=5 is fine <|message|>")),
    ],
)
def test_rule(text, expected):
    check(text, expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{THINK}Maybe", ("Think.\nMaybe", "", [], "length")),
        (f"{THINK}{A}<|channel|>fin", ("Think.", "", [], "length")),
        (f"{THINK}{A}<|channel|>final<|mess", ("Think.", "", [], "length")),
        (f"{CALL}", ("", "", [], "length")),
        (f"{CALL}{{}}<|call|>", ("", "", TIDES, "tool_calls")),
        (f'{CALL}{{}}<|call|>{CALL}{{"a', ("", "", TIDES, "length")),
    ],
)
def test_when_the_budget_ran_out(text, expected):
    check(text, expected, finish="length")


def test_with_no_tools_a_call_is_reasoning_unless_it_is_on_final():
    check(f"{CALL}{{}}<|call|>", ("{}", "", [], "stop"), tools=())
    check("<|channel|>final to=functions.tides<|message|>{}<|call|>", ("", "{}", [], "stop"), tools=())


def test_text_flows_and_repairs_are_named():
    parser = HarmonyParser()
    assert parser.feed("<|channel|>analysis<|message|>a <") == [Reasoning("a ")]
    assert parser.feed("|end|><|channel|>final<|message|>b") == [Answer("b")]
    assert parser.finish() == [End("stop")]
    assert parser.repairs == {Repair.MISSING_MARKER}
    assert parser.feed("more") == parser.finish() == []


def test_a_limit_is_an_ending_and_not_an_exception():
    parser = HarmonyParser(["tides"])
    parser.feed(f"{CALL}{{}}<|call|>" * 129)
    assert "max_calls" in parser.finish()[-1].error


def test_text_before_a_first_boundary_is_reasoning_unless_it_has_gone_out():
    rest = f"<|end|>{CALL}{{}}<|call|>"
    assert parse([f"We look.{rest}"]) == ("We look.", "", TIDES, "tool_calls")
    assert parse(["<|", rest]) == ("<|", "", TIDES, "tool_calls")
    assert parse(["We ", f"look.{rest}"]) == ("", "We look.", TIDES, "tool_calls")


@pytest.mark.parametrize("terminator", ["<|end|>", "<|return|>", "<|call|>", "<|endoftext|>"])
def test_a_second_terminator_before_a_first_boundary_is_no_part_of_the_answer(terminator):
    rest = f"look.{terminator}<|end|>{CALL}{{}}<|call|>"
    for pieces in ([rest], list(rest)):
        assert parse(["We ", *pieces]) == ("", "We look.", TIDES, "tool_calls")


def test_words_between_a_recipient_and_its_arguments_are_reasoning():
    header = f"{THINK}{A}<|channel|>commentary to=functions.tides"
    check(f"{header} so here {{}}<|call|>", ("Think.\nso here", "", TIDES, "tool_calls"))


def test_an_answer_with_no_message_marker_keeps_what_stands_before_a_brace():
    check(f"{THINK}{A}<|channel|>final Use {{}} here.<|return|>", ("Think.", "Use {} here.", [], "stop"))


def test_a_role_alone_between_messages_is_no_text():
    check(f"{THINK}assistant<|end|>{FINAL}Hi", ("Think.", "Hi", [], "stop"))
    check(f"{THINK}assistant", ("Think.", ""))


def test_a_role_may_be_glued_to_a_misspelt_channel():
    check(f"{THINK}<|start|>assistantfina<|message|>Hi", ("Think.", "Hi", [], "stop"))


def test_a_fence_is_known_however_its_backticks_are_cut():
    answer = "So:\n````\n<|end|>\n```\n<|end|>\n````\nDone."
    text = f"{THINK}{FINAL}{answer}"
    for at in range(len(THINK + FINAL), len(text)):
        assert parse([text[:at], text[at:]])[1] == answer


def test_a_header_with_no_message_marker_keeps_text_from_each_of_its_parts():
    check(f"{THINK}{A}<|channel|>final One <|constrain|>json two<|return|>", ("Think.", "One two"))


def test_backticks_after_a_code_span_open_no_fence():
    check(f"{THINK}{FINAL}`a` ```\nb<|return|>junk", ("Think.", "`a` ```\nb", [], "stop"))


def test_white_space_around_whole_arguments_stays():
    check(f"{CALL} {{}} \n<|call|>", ("", "", [("tides", " {} \n")], "tool_calls"))


@pytest.mark.parametrize("segments", list(header._USUAL))
def test_the_usual_headers_are_what_reading_them_would_give(segments, monkeypatch):
    usual = header._USUAL[segments]
    monkeypatch.setattr(header, "_USUAL", {})
    assert header.read_header(segments, Tools(frozenset({"tides"}), True), closed=True, after_call=False) == usual
