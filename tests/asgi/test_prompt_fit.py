"""Ollama drops old messages to fit its context, and cuts a prompt, without a word."""

import pytest
from prometheus_client import REGISTRY

from tests.support.harness import CHAT, FINAL, RESPONSES, THINK, Body, Server, encoding, prompt_for
from tests.support.ollama import API_CHAT, CARDS, generates

TURN = generates(f"{THINK}{FINAL}Hi.")
LONG = "The tide is high. " * 300
OLD = [{"role": "user", "content": LONG}, {"role": "assistant", "content": "So it is."}]
TASK = {"role": "user", "content": "Go."}
CALLED = {"role": "assistant", "content": "", "tool_calls": [{"id": "a", "function": {"name": "tides"}}]}
RESULT = {"role": "tool", "tool_call_id": "a", "content": LONG}


def ollama_that_keeps(messages, script=TURN, **settings):
    server = Server(script, owner=CARDS, **settings)
    server.upstream.context = 1000
    prompt = encoding().decode(prompt_for({"messages": messages}))
    server.upstream.shows_prompt = Body({"_debug_info": {"rendered_template": prompt}})
    return server


def dropped():
    return REGISTRY.get_sample_value("harmony_sse_unprotected_total", {"reason": "dropped_messages"})


def check_refused(result):
    assert result.status == 400
    assert b"1000 tokens" in result.body
    assert b"OLLAMA_CONTEXT_LENGTH" in result.body


@pytest.mark.parametrize("path", [CHAT, API_CHAT])
def test_a_chat_may_lose_old_messages_and_that_is_counted(path, caplog):
    server = ollama_that_keeps([TASK])
    before = dropped()
    assert server.ask({"messages": [*OLD, TASK]}, path).status == 200
    assert dropped() == before + 1
    assert "dropped old messages" in caplog.text


@pytest.mark.parametrize("source", ["auto", "chat"])
@pytest.mark.parametrize("path", [CHAT, API_CHAT])
def test_it_may_not_lose_its_task(path, source):
    server = ollama_that_keeps([RESULT], source=source)
    check_refused(server.ask({"messages": [TASK, CALLED, RESULT]}, path))
    assert not server.upstream.requests


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (RESPONSES, {"messages": None, "input": [*OLD, TASK]}),
        ("/v1/messages", {"messages": [*OLD, TASK], "max_tokens": 9}),
    ],
)
def test_an_agents_api_may_lose_nothing(path, fields):
    check_refused(ollama_that_keeps([TASK]).ask(fields, path))


@pytest.mark.parametrize("text", [LONG, "潮" * 2000], ids=["words", "no words"])
def test_one_message_that_does_not_fit(text):
    messages = [{"role": "user", "content": text}]
    check_refused(ollama_that_keeps(messages).ask({"messages": messages}))


def test_one_that_fits_in_tokens_though_not_in_bytes():
    messages = [{"role": "user", "content": LONG[:2000]}]
    assert ollama_that_keeps(messages).ask({"messages": messages}).brief[1] == "Hi."


def test_a_runner_that_refuses_the_prompt_is_not_asked_on_chat_where_it_would_cut_it():
    server = ollama_that_keeps([TASK], Body({"error": "the input length exceeds the context length"}, 400))
    check_refused(server.ask())
    assert server.upstream.paths == ["/api/generate"]


def test_text_that_a_gateway_has_redacted_is_no_sign_of_a_cut():
    assert ollama_that_keeps([{"role": "user", "content": "XXX"}]).ask().brief[1] == "Hi."


def test_nor_is_half_a_character():
    task = {"role": "user", "content": "the " * 300 + "cut \ud83d"}
    server = ollama_that_keeps([TASK, OLD[1], {"role": "user", "content": "the " * 300 + "cut \ufffd"}])
    assert server.ask({"messages": [TASK, OLD[1], task], "max_tokens": 99}, "/v1/messages").status == 200


def test_a_model_that_was_loaded_under_another_tag():
    check_refused(ollama_that_keeps([RESULT]).ask({"model": "gpt-oss:20b", "messages": [TASK, CALLED, RESULT]}))


def test_a_lost_task_is_refused_also_where_the_context_is_not_told():
    server = ollama_that_keeps([RESULT])
    server.upstream.context = None
    assert server.ask({"messages": [TASK, CALLED, RESULT]}).status == 400


def test_a_last_message_that_does_not_fit_after_a_result():
    check_refused(ollama_that_keeps(OLD[:1]).ask({"messages": [TASK, CALLED, RESULT, OLD[0]]}))


def test_reasoning_that_only_we_would_bring_into_the_prompt_gives_way():
    short = {**RESULT, "content": "06:10"}

    def shown(request):
        kept = [short] if "reasoning" in request["messages"][1] else request["messages"]
        return Body({"_debug_info": {"rendered_template": encoding().decode(prompt_for({"messages": kept}))}})

    server = ollama_that_keeps([])
    server.upstream.shows_prompt = shown
    assert server.ask({"messages": [TASK, {**CALLED, "reasoning_content": LONG}, short]}).brief[1] == "Hi."
    assert "Go." in server.upstream.requests[0]["prompt"]


def test_a_web_page_can_read_the_refusal():
    server = ollama_that_keeps(OLD[:1])
    server.upstream.shows_prompt.headers = [(b"Access-Control-Allow-Origin", b"*")]
    assert server.ask({"messages": OLD[:1]}).headers[b"Access-Control-Allow-Origin"] == b"*"
