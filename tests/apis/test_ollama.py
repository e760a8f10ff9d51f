"""Ollama's own API: on Ollama, and over the bridge to another engine."""

import json

import pytest
from prometheus_client import REGISTRY
from starlette.applications import Starlette

from harmony_sse import HarmonyMiddleware
from harmony_sse.base.ndjson import LineFramer
from tests.support.harness import (
    CALL,
    FINAL,
    NDJSON,
    RESPONSES,
    THINK,
    Body,
    Server,
    Upstream,
    call_delta,
    message,
    post,
    request_with,
    stream,
    tools,
    usage,
)
from tests.support.ollama import API_CHAT, CARDS, chat_lines, generated, generates, line, lines_of, native_turn

BOTH_FORMS = pytest.mark.parametrize("streamed", [True, False])
TURN = f"{THINK}{FINAL}Hi."
GOOD = ("Think.", "Hi.", [], "stop")
BREST = {"port": "Brest"}
CALLED = {"role": "assistant", "tool_calls": [{"function": {"name": "tides", "arguments": BREST}}]}
GO = {"role": "user", "content": "Go."}


def ask(*scripts, owner=CARDS, settings=None, **fields):
    server = Server(*scripts, owner=owner, **settings or {})
    return server.ask({"stream": None, **fields}, API_CHAT)


class TestOnOllama:
    @BOTH_FORMS
    def test_a_malformed_turn_is_repaired_and_keeps_its_counts(self, streamed):
        wrote = f'{THINK}<|channel|>commentary to=functions.tides<|message|>{{"port":\n"Brest"}}'
        result = ask(generates(wrote), stream=streamed, tools=tools("tides"))
        assert native_turn(result) == ("Think.", "", [("tides", BREST)], "stop")
        assert result.headers[b"content-type"] == (NDJSON if streamed else b"application/json")
        assert lines_of(result)[-1].items() >= {"prompt_eval_count": 9, "eval_duration": 4000}.items()
        assert [report.api for report in result.reports] == ["ollama"]

    def test_the_clients_options_reach_the_runner_as_they_are(self):
        fields = {"options": {"num_ctx": 9000, "top_k": 3}, "keep_alive": "1h", "think": "high"}
        upstream = ask(generates(TURN), **fields).upstream
        assert upstream.questions[0]["options"]["num_ctx"] == 9000
        assert upstream.questions[0]["think"] == "high"
        assert (upstream.requests[0]["options"], upstream.requests[0]["keep_alive"]) == (fields["options"], "1h")

    def test_a_resume_gets_what_is_left_of_the_budget(self):
        result = ask(generates(THINK), generates("Hi."), options={"num_predict": 100})
        assert native_turn(result) == GOOD
        assert 80 < result.upstream.requests[1]["options"]["num_predict"] < 100

    def test_stop_strings_leave_the_reasoning_alone(self):
        assert native_turn(ask(generates(TURN + "Think"), options={"stop": ["Think"]})) == GOOD

    @pytest.mark.parametrize("end", ["\x85", "\u2028", "\u2029"])
    def test_no_character_ends_a_line_for_any_client(self, end):
        answer = f"a b c d{end}e"
        assert native_turn(ask(generates(f"{THINK}{FINAL}{answer}")))[1] == answer
        assert native_turn(ask(stream(*answer), owner="Cerebras"))[1] == answer

    def test_a_healthy_stream_of_its_chat_route_keeps_its_bytes(self):
        call = {"tool_calls": [{"id": "call_1", "function": {"index": 0, "name": "tides", "arguments": BREST}}]}
        lines = chat_lines({"thinking": "So."}, "a", " <", " b", call)
        result = ask(Body(lines, kind=NDJSON), tools=tools("tides"), settings={"source": "chat"})
        assert result.body == b"".join(lines)
        assert not result.reports

    def test_calls_with_no_id_that_all_have_index_0_are_each_kept(self):
        calls = [{"tool_calls": [{"function": {"index": 0, "name": "tides", "arguments": {"a": a}}}]} for a in (1, 2)]
        result = ask(Body(chat_lines(*calls), kind=NDJSON), tools=tools("tides"), settings={"source": "chat"})
        assert native_turn(result)[2] == [("tides", {"a": 1}), ("tides", {"a": 2})]

    def test_a_parse_error_there_is_resumed(self):
        lines = [*chat_lines({"thinking": "Think."}, reason=None), line(error="error parsing tool call: raw='{'")]
        result = ask(Body(lines, kind=NDJSON), generates("Hi."), settings={"source": "chat"})
        assert native_turn(result) == GOOD

    @BOTH_FORMS
    @pytest.mark.parametrize("arguments", ["not JSON", "[1]"])
    def test_arguments_that_the_format_cannot_hold_are_an_error_that_names_them(self, streamed, arguments):
        result = ask(generates(THINK + CALL + arguments), generates(arguments), stream=streamed, tools=tools("tides"))
        *_, calls, error = native_turn(result)
        assert not calls
        assert "arguments" in error

    def test_a_refusal_keeps_its_status_and_its_words(self):
        server = Server(*[Body({"error": "model not found"}, 404)] * 2, owner=CARDS)
        server.upstream.shows_prompt = server.upstream.scripts[0]
        result = server.ask(path=API_CHAT)
        assert (result.status, result.json) == (404, {"error": "model not found"})

    @pytest.mark.parametrize("fields", [{"messages": []}, {"model": "ada/tides:7b"}])
    def test_a_load_and_another_model_pass(self, fields):
        lines = chat_lines("analysisSo.")
        result = ask(Body(lines, kind=NDJSON), **fields)
        assert result.body == b"".join(lines)
        assert (result.upstream.paths, result.upstream.questions) == ([API_CHAT], [])

    def test_generate_passes_and_is_counted(self, caplog):
        def count():
            return REGISTRY.get_sample_value("harmony_sse_unprotected_total", {"reason": "own_route"})

        server = Server(Body(generated(TURN), kind=NDJSON), owner=CARDS)
        before = count()
        assert server.ask({"prompt": "Go."}, "/api/generate").body == b"".join(generated(TURN))
        assert count() == before + 1
        assert "went on unprotected" in caplog.text

    def test_leaked_history_is_cleaned(self):
        history = [GO, {"role": "assistant", "content": f'{THINK}{CALL}{{"port":"Brest"}}<|call|>'}, GO]
        (question,) = ask(generates(TURN), messages=history, tools=tools("tides")).upstream.questions
        cleaned = question["messages"][1]
        assert (cleaned["thinking"], cleaned["tool_calls"][0]["function"]["arguments"]) == ("Think.", BREST)

    def test_responses_are_always_bridged_as_it_stores_none(self):
        server = Server(generates(TURN), owner=CARDS)
        result = server.ask({"messages": None, "input": "Go.", "stream": False}, RESPONSES)
        assert result.json["output"][-1]["content"][0]["text"] == "Hi."
        assert result.json["store"] is False


@pytest.mark.parametrize("owner", [CARDS, "Cerebras"], ids=["on Ollama", "bridged"])
def test_memory_works_for_a_client_that_replays_calls_with_no_id(owner):
    wrote = THINK + CALL + json.dumps(BREST)
    script = generates(wrote) if owner == CARDS else stream(wrote)
    server = Server(script, script, owner=owner, memory="local")
    server.ask({"tools": tools("tides")}, API_CHAT)
    server.ask({"tools": tools("tides"), "messages": [GO, CALLED, {"role": "tool", "content": "06:10"}]}, API_CHAT)
    replayed = (server.upstream.questions or server.upstream.requests)[-1]["messages"][1]
    assert "Think." in replayed.values()


class TestBridged:
    @BOTH_FORMS
    def test_a_turn_and_its_usage(self, streamed):
        script = stream(THINK, FINAL, "Hi.", used=usage(5, 7)) if streamed else message(content=TURN)
        result = ask(script, owner="Cerebras", stream=streamed)
        assert native_turn(result) == GOOD
        assert lines_of(result)[-1].items() >= {"prompt_eval_count": 5, "eval_count": 7}.items()

    def test_the_request(self):
        history = [GO, CALLED, {"role": "tool", "tool_name": "tides", "content": "06:10"}]
        options = {"num_predict": 9, "temperature": 0, "num_ctx": 4096}
        script = stream(call_delta("{}", "tides"), finish="tool_calls")
        result = ask(script, owner="Cerebras", messages=history, options=options, think="low", tools=tools("tides"))
        (sent,) = result.upstream.requests
        assert sent.items() >= {"max_tokens": 9, "temperature": 0, "reasoning_effort": "low"}.items()
        assert "num_ctx" not in sent
        assert sent["messages"][2]["tool_call_id"] == sent["messages"][1]["tool_calls"][0]["id"]
        assert native_turn(result)[2:] == ([("tides", {})], "stop")

    def test_errors_have_ollamas_shape(self):
        refused = ask(Body({"error": {"message": "no key"}}, 401), owner="Cerebras")
        assert (refused.status, refused.json) == (401, {"error": "no key"})
        malformed = ask(owner="Cerebras", messages=[{"role": "user", "content": 7}])
        assert (malformed.status, malformed.json["error"].split(":")[0]) == (400, "messages[0].content")

    def test_an_unknown_upstreams_own_route_comes_first(self):
        result = ask(Body({"detail": "Not Found"}, 404), stream(THINK, FINAL, "Hi."), owner="acme")
        assert native_turn(result) == GOOD
        assert result.upstream.paths == [API_CHAT, "chat/completions"]


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_an_apps_own_route_of_that_name_is_left_alone(anyio_backend):
    upstream = Upstream([[b'data: {"type":"text-delta","delta":"<|end|>"}\n\n']], "vllm")
    request = request_with({"messages": [{"role": "assistant", "content": TURN}]})
    app = Starlette()
    app.add_route(API_CHAT, upstream, methods=["POST"])
    result = await post(HarmonyMiddleware(app), request, API_CHAT)
    assert result.body == upstream.sent
    assert upstream.requests == [request]


@pytest.mark.parametrize("data", [b'{"a":1}\n{"b":2}\n', b'\xef\xbb\xbf{"a":1}\r\n\r\n {"b":2}'])
@pytest.mark.parametrize("size", [1, 5, 99])
def test_line_ends_and_a_bom_make_no_difference(data, size):
    framer = LineFramer(99)
    lines = [each for at in range(0, len(data), size) for each in framer.feed(data[at : at + size])]
    assert [json.loads(each) for each in (*lines, framer.finish()) if each] == [{"a": 1}, {"b": 2}]


def test_the_bridge_takes_a_role_in_any_case_as_ollama_does():
    server = Server(stream("Hi."), owner="Cerebras")
    server.ask({"messages": [{"role": "User", "content": "Go."}]}, API_CHAT)
    assert server.upstream.requests[0]["messages"] == [GO]
