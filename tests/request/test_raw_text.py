"""Ollama's and llama.cpp's raw routes, which take a prompt as text and give no token ids."""

import pytest

from harmony_sse.harmony.read import tokens
from tests.support import captures
from tests.support.harness import CALL, FINAL, NDJSON, THINK, Body, Server, call_delta, message, stream, tools
from tests.support.ollama import CARDS, completed, generated, generates, line

BOTH_FORMS = pytest.mark.parametrize("streamed", [True, False])
BOTH_ENGINES = pytest.mark.parametrize("engine", ["ollama", "llamacpp"])
PROMPT = "<|start|>user<|message|>Go.<|end|><|start|>assistant"
TURN = f"{THINK}{FINAL}Hi.<|return|>"
GOOD = ("Think.", "Hi.", [], "stop")
PORT = {"type": "object", "properties": {"port": {"type": "string"}}, "required": ["port"]}
TIDES = [{"type": "function", "function": {"name": "tides", "parameters": PORT}}]
BREST = '{"port":"Brest"}'


def server_of(engine, *scripts, **settings):
    """A string is what the model writes on the raw route."""
    raw = generates if engine == "ollama" else completed
    scripts = [raw(script) if isinstance(script, str) else script for script in scripts]
    return Server(*scripts, owner=CARDS if engine == "ollama" else "llamacpp", **settings)


@BOTH_ENGINES
@BOTH_FORMS
def test_a_healthy_turn_starts_from_the_engines_prompt_and_needs_no_vocabulary(engine, streamed, monkeypatch, caplog):
    server = server_of(engine, TURN)
    monkeypatch.setattr(server.app._shared.libraries, "any_library", None)
    result = server.ask({"stream": streamed})
    assert result.brief == GOOD
    assert [request["prompt"] for request in server.upstream.requests] == [PROMPT]
    assert not result.reports
    assert not caplog.text


@BOTH_ENGINES
@BOTH_FORMS
def test_a_marker_that_is_only_spelled_stays_text(engine, streamed):
    quoted = f"⟦<|end|>{CALL}{{}}<|call|>⟧"
    wrote = f"<|channel|>analysis<|message|>Not {quoted}<|end|>{FINAL}Use ⟦<|end|>⟧ to close 🦀 it.<|return|>"
    result = server_of(engine, wrote).ask({"stream": streamed, "tools": tools("tides")})
    assert result.brief == (f"Not {quoted[1:-1]}", "Use <|end|> to close 🦀 it.", [], "stop")


@BOTH_ENGINES
def test_a_spelled_marker_does_not_become_a_real_one_in_a_resume(engine):
    server = server_of(engine, "<|channel|>analysis<|message|>Say ⟦<|end|>⟧.<|return|>", "Hi.")
    assert server.ask().brief[1] == "Hi."
    turn = server.upstream.requests[1]["prompt"].removeprefix(PROMPT)
    assert turn.count("<|end|>") == 1
    assert turn.endswith(f"<|end|>{FINAL}")


@BOTH_ENGINES
def test_stop_strings_end_the_answer_alone_and_usage_has_the_prompt(engine):
    server = server_of(engine, f"{THINK}{FINAL}One. Think" + " more" * 400)
    result = server.ask({"stream": False, "stop": ["Think"]})
    assert result.brief == ("Think.", "One. ", [], "stop")
    assert "Think" not in str(server.upstream.requests)
    assert result.json["usage"]["prompt_tokens"] == 8


@BOTH_ENGINES
def test_a_cap_on_reasoning(engine):
    server = server_of(engine, "<|channel|>analysis<|message|>" + " so" * 600, "Hi.", max_reasoning_tokens=5)
    assert server.ask().brief[1:] == ("Hi.", [], "stop")


@pytest.mark.parametrize(("engine", "is_cancelled"), [("ollama", False), ("llamacpp", True)])
def test_ollama_is_left_to_stop_by_itself_where_that_is_soon(engine, is_cancelled):
    server = server_of(engine, f"{THINK}{FINAL}Hi. END" + " more" * 100)
    assert server.ask({"stop": [" END"]}).brief == GOOD
    assert (server.upstream.sent.count(b"more") < 100) == is_cancelled


@BOTH_ENGINES
def test_raw_output_with_no_markers_leaves_the_turn_to_chat_and_says_so_once(engine, caplog):
    server = server_of(engine, "analysisThink.assistantfinalHi.", *[stream({"reasoning": "Think."}, "Hi.")] * 2)
    assert server.ask().brief == server.ask().brief == GOOD
    assert server.upstream.paths[1:] == ["chat/completions"] * 2
    assert caplog.text.count("has no markers") == 1


@BOTH_ENGINES
def test_an_engine_that_will_not_show_its_prompt_is_served_from_chat(engine, caplog):
    server = server_of(engine, stream("Hi."), stream("Hi."))
    server.upstream.shows_prompt = Body({"error": {"message": "not found"}}, 404)
    assert server.ask().brief[1] == server.ask().brief[1] == "Hi."
    assert caplog.text.count("did not show its prompt") == 1


@BOTH_ENGINES
def test_the_numbered_tokens_have_a_cap(engine, monkeypatch):
    monkeypatch.setattr(tokens, "_MAX_NUMBERED_BYTES", 30)
    assert "exceeds the limit" in server_of(engine, f"{THINK}{FINAL}{'a b c d e f g h ' * 900}").ask().error


class TestOllama:
    def test_sampling_is_as_on_its_v1(self):
        server = server_of("ollama", TURN, TURN)
        server.ask()
        server.ask({"temperature": 0, "seed": 3, "top_k": 5, "max_completion_tokens": 50})
        usual, chosen = (request["options"] for request in server.upstream.requests)
        assert usual == {"temperature": 1, "top_p": 1}
        assert chosen == {"temperature": 0, "top_p": 1, "seed": 3, "num_predict": 50}

    @pytest.mark.parametrize(
        ("name", "shown"), [("tide-times", "tide_times"), ("2.tides", "_2_tides"), ("2x", "_2x"), ("a²:潮", "a潮")]
    )
    def test_a_name_that_it_has_respelled_for_the_model_is_the_clients_again(self, name, shown):
        result = server_of("ollama", THINK + CALL.replace("tides", shown) + "{}").ask({"tools": tools(name)})
        assert result.brief[2:] == ([(name, "{}")], "tool_calls")
        assert not result.reports

    def test_names_that_it_would_spell_alike_are_left_to_it(self):
        server = server_of("ollama", stream("Hi."))
        server.ask({"tools": tools("a-b", "a_b")})
        assert server.upstream.paths == ["chat/completions"]

    def test_a_cloud_model_has_only_chat(self, caplog):
        server = server_of("ollama", stream("Hi."), stream("Hi."))
        for _ in range(2):
            assert server.ask({"model": "gpt-oss:120b-cloud"}).brief[1] == "Hi."
        assert not server.upstream.questions
        assert caplog.text.count("a cloud model") == 1

    @BOTH_FORMS
    def test_a_call_that_the_budget_has_cut_is_withheld(self, streamed):
        server = server_of("ollama", generates(THINK + CALL + '{"port":"Br', "length"))
        assert server.ask({"stream": streamed, "tools": TIDES}).brief == ("Think.", "", [], "length")

    @pytest.mark.parametrize("end", [[], [b'{"response":"x'], [line(error="the runner died")], [b"<html>\n"]])
    def test_an_answer_that_stops_short_does_not_end_cleanly(self, end):
        lines = [*generated(f"{THINK}{FINAL}x x", None), *end]
        assert server_of("ollama", Body(lines, kind=NDJSON), retries=0).ask().brief[1:] == ("x x", [], "error")

    @BOTH_FORMS
    def test_an_answer_that_it_has_cut_goes_on_where_it_stopped(self, streamed):
        server = server_of("ollama", generates(f"{THINK}{FINAL}Row: 0 0 0", None), " 0 1.")
        assert server.ask({"stream": streamed}).brief == ("Think.", "Row: 0 0 0 0 1.", [], "stop")
        assert server.upstream.requests[1]["prompt"].endswith("Row: 0 0 0")

    def test_withheld_stop_strings_still_replace_the_modelfiles(self):
        server = server_of("ollama", TURN, TURN)
        server.ask({"stop": ["x"]})
        server.ask({"options": {"stop": ["x"]}}, "/api/chat")
        assert [request["options"]["stop"] for request in server.upstream.requests] == [[], []]

    def test_an_answer_to_go_on_with_may_have_been_whole(self):
        server = server_of("ollama", stream())
        server.upstream.shows_prompt = Body(
            {"_debug_info": {"rendered_template": f"{PROMPT}<|channel|>final<|message|>Hi"}}
        )
        assert server.ask().brief == ("", "", [], "stop")

    def test_a_line_has_a_limit(self):
        lines = [*generated(f"{THINK}{FINAL}a", None), line(response="x" * 2000)]
        assert "max_event_bytes=1000" in server_of("ollama", Body(lines, kind=NDJSON), max_event_bytes=1000).ask().error

    def test_bad_arguments_that_its_v1_stream_hides_are_named(self):
        saved = captures.load("/chat/completions")["ollama-0.24.0/parsed.bad-arguments.stream"]
        assert "arguments of the model's tool call are not JSON" in captures.replay(saved, retries=0).error


class TestLlamaCpp:
    @BOTH_FORMS
    def test_every_call_is_held_to_its_schema(self, streamed):
        server = server_of("llamacpp", f'{THINK}{CALL}{{"port":42}}<|call|>', BREST)
        assert server.ask({"stream": streamed, "tools": TIDES}).brief[2] == [("tides", BREST)]
        first, second = server.upstream.requests
        assert ("json_schema" in first, second["json_schema"]) == (False, PORT)
        assert "<|call|>" in first["preserved_tokens"]

    @pytest.mark.parametrize(
        ("parameters", "bad", "good"),
        [
            (PORT, '{"port":"a","zzz":1}', BREST),
            ({"properties": {}}, '{"":""}', "{}"),
            ({"properties": {"a": {"items": PORT}}}, '{"a":[{"port":"a","b":1}]}', '{"a":[]}'),
            ({"properties": {"day": {"format": "date"}}}, '{"day":"tomorrow"}', '{"day":"2026-01-02"}'),
        ],
    )
    def test_its_grammar_closes_objects_and_knows_dates(self, parameters, bad, good):
        offered = [{"type": "function", "function": {"name": "tides", "parameters": parameters}}]
        result = server_of("llamacpp", f"{THINK}{CALL}{bad}<|call|>", good).ask({"tools": offered})
        assert result.brief[2] == [("tides", good)]
        assert [report.outcome for report in result.reports] == ["repaired"]

    def test_also_once_the_retries_are_spent(self):
        scripts = f"{THINK}<|return|>", CALL.removeprefix("<|start|>assistant") + '{"port":42}<|call|>', BREST
        assert server_of("llamacpp", *scripts).ask({"tools": TIDES}).brief[2] == [("tides", BREST)]

    @pytest.mark.parametrize(
        ("fields", "settings"),
        [
            ({"tools": TIDES}, {"retries": 0}),
            ({"tools": TIDES}, {"tool_calls": "stream"}),
            ({"tools": TIDES, "tool_choice": "required"}, {}),
            ({"tools": [{"type": "function", "function": {"name": "tides", "parameters": {"$ref": "#"}}}]}, {}),
            ({"tools": TIDES, "grammar": "root ::= x"}, {}),
            ({"tools": TIDES, "logprobs": True}, {}),
        ],
    )
    def test_what_needs_its_chat_route_stays_there(self, fields, settings):
        server = server_of("llamacpp", stream(call_delta(BREST, "tides"), finish="tool_calls"), **settings)
        assert server.ask(fields).brief[2] == [("tides", BREST)]
        assert server.upstream.paths == ["chat/completions"]

    def test_a_prompt_that_is_too_long_gets_the_engines_own_refusal(self):
        refusal = Body({"error": {"message": "exceeds the available context size", "code": 400}}, 400)
        result = server_of("llamacpp", refusal, refusal).ask()
        assert (result.status, result.json) == (400, refusal.content)


def test_mlx_is_known_by_its_cards_and_gets_text_under_source_completions():
    cards = [{"id": "gpt-oss", "object": "model", "created": 1}]
    assert Server(message(content=TURN), owner=cards).ask({"stream": False}).brief == GOOD
    server = Server(completed(TURN), owner=cards, source="completions")
    assert server.ask().brief == GOOD
    assert server.upstream.requests[0]["prompt"].endswith(PROMPT)
