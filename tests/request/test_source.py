"""Which route serves chat, and what is asked of /v1/completions."""

import anyio
import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from harmony_sse import HarmonyMiddleware
from harmony_sse.upstream import limits
from tests.support import captures
from tests.support.harness import (
    CALL,
    DONE,
    Body,
    Server,
    Upstream,
    encoding,
    error_event,
    event,
    message,
    post,
    request_with,
    run,
    stream,
    tools,
    usage,
)
from tests.support.ollama import generates
from tests.support.tapped import TURN, completion, limited, tapped

GOOD = ("Think.", "Hi.", [], "stop")
PARSED = stream({"reasoning_content": "Think."}, "Hi.")
LOST = stream({"reasoning_content": "Think."})
ON_CHAT, ON_COMPLETIONS = "chat/completions", "completions"


def either(request):
    if request.get("raw"):
        return generates(TURN)(request)
    return completion(TURN, with_ids=False)(request) if "prompt" in request else PARSED


def prompt_of(server):
    return encoding().decode(server.upstream.requests[-1]["prompt"])


@pytest.mark.parametrize(
    ("owner", "settings", "route"),
    [
        ("sglang", {}, ON_COMPLETIONS),
        ("tensorrt_llm", {}, ON_COMPLETIONS),
        ("sglang", {"retries": 0}, ON_COMPLETIONS),
        ("sglang", {"tap": False}, ON_COMPLETIONS),
        ("sglang", {"source": "chat"}, ON_CHAT),
        ("sglang", {"resume": False}, ON_CHAT),
        ("sglang", {"mode": "observe"}, ON_CHAT),
        *((owner, {}, ON_CHAT) for owner in ("vllm", "nvidia", "organization_owner", "Cerebras", None)),
        ("llamacpp", {}, ON_COMPLETIONS),
        ("library", {}, "/api/generate"),
        *((owner, {"resume": False}, ON_CHAT) for owner in ("llamacpp", "library")),
    ],
)
def test_each_engine_gets_the_route_that_loses_least(owner, settings, route):
    server = Server(either, owner=owner, **settings)
    result = server.ask()
    assert result.brief == GOOD
    assert server.upstream.paths == [route]
    assert not result.reports


def test_without_the_vocabulary_it_is_chat(monkeypatch, tmp_path):
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(tmp_path))
    server = Server(either, owner="sglang")
    assert server.ask().brief == GOOD
    assert server.upstream.paths == [ON_CHAT]


@pytest.mark.parametrize("is_added", [True, False])
@pytest.mark.parametrize(("module", "route"), [("sglang.srt.http_server", ON_COMPLETIONS), ("gateway", ON_CHAT)])
def test_mounted_only_the_engines_own_chat_route_is_skipped(is_added, module, route):
    upstream = Upstream([either], "sglang")
    upstream.__module__ = module
    paths = ("/v1/tokenize", "/v1/models", "/v1/chat/completions", "/v1/completions")
    app = Starlette(routes=[Route(path, upstream) for path in paths])
    if is_added:
        app.add_middleware(HarmonyMiddleware)
    result = anyio.run(post, app if is_added else HarmonyMiddleware(app), request_with())
    assert result.brief == GOOD
    assert upstream.paths == [route]


@pytest.mark.parametrize(
    ("owner", "fields"),
    [
        ("tensorrt_llm", {"cache_salt": "tenant-7"}),
        ("sglang", {"return_output_ids_in_sglext": True}),
        ("sglang", {"chat_template_kwargs": {"persona": "pirate"}}),
        ("sglang", {"response_format": {"type": "structural_tag"}}),
        ("sglang", {"tools": [{"type": "function", "function": {"name": "tides", "strict": True}}]}),
        ("sglang", {"logprobs": True}),
        ("sglang", {"return_token_ids": True}),
        ("sglang", {"max_tokens": 0}),
        ("sglang", {"max_tokens": "many"}),
        ("tensorrt_llm", {"reasoning_effort": "extreme"}),
    ],
)
def test_what_only_the_chat_route_can_do_goes_there(owner, fields):
    server = Server(either, owner=owner)
    assert server.ask(fields).brief == GOOD
    assert server.upstream.paths == [ON_CHAT]


@pytest.mark.parametrize(
    ("owner", "fields", "effort"),
    [
        ("tensorrt_llm", {}, "low"),
        ("tensorrt_llm", {"reasoning_effort": None}, "low"),
        ("tensorrt_llm", {"reasoning_effort": "high"}, "high"),
        ("tensorrt_llm", {"chat_template_kwargs": {"reasoning_effort": "high", "enable_thinking": True}}, "high"),
    ],
)
def test_the_engines_default_effort_is_kept(owner, fields, effort):
    server = Server(either, owner=owner)
    server.ask(fields)
    assert f"Reasoning: {effort}\n" in prompt_of(server)


@pytest.mark.parametrize(("owner", "is_shown"), [("sglang", False), ("vllm", True)])
def test_forbidden_tools_stand_in_the_prompt_as_they_would_have(owner, is_shown):
    server = Server(either, owner=owner, source="completions")
    server.ask({"tools": tools("tides"), "tool_choice": "none"})
    assert ("tides" in prompt_of(server)) == is_shown


@pytest.mark.parametrize(("owner", "joined"), [("sglang", "one two"), ("nvidia", "one\ntwo"), ("vllm", "onetwo")])
def test_the_parts_of_a_message_are_joined_as_the_engine_joins_them(owner, joined):
    server = Server(either, owner=owner, source="completions")
    server.ask({"messages": [{"role": "user", "content": [{"type": "text", "text": t} for t in ("one", "two")]}]})
    assert f"user<|message|>{joined}<|end|>" in prompt_of(server)


FAILURES = [
    *(Body({"error": {"message": "no"}}, status) for status in (400, 401, 403, 404, 429, 500, 503)),
    Body({"queued": True}),
    RuntimeError(),
    [error_event("out of memory"), DONE],
    [],
]


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("streamed", [True, False])
def test_completions_that_fail_before_any_output_cost_the_client_nothing(failure, streamed):
    answer = PARSED if streamed else message(content="Hi.", reasoning_content="Think.")
    server = Server(failure, answer, owner="sglang", retries=0)
    assert server.ask({"stream": streamed}).brief == GOOD
    assert server.upstream.paths == [ON_COMPLETIONS, ON_CHAT]
    assert server.upstream.requests[-1] == request_with({"stream": streamed, "return_input_ids_in_sglext": True})


def test_the_chat_turn_that_stands_in_can_be_recovered_itself():
    server = Server([error_event("out of memory"), DONE], LOST, Body({}, 500), PARSED, owner="sglang")
    assert server.ask().brief[1] == "Hi."


def test_after_some_output_an_error_is_an_error():
    def fails(request):
        return [*either(request)[:-4], error_event("out of memory"), DONE]

    server = Server(fails, PARSED, owner="sglang")
    assert server.ask().error == "out of memory"
    assert server.upstream.paths == [ON_COMPLETIONS]


@pytest.mark.parametrize(("failure", "said"), [(Body({}, 500), "500"), ([error_event("no"), DONE], "with no output")])
def test_falling_back_is_said_once_and_a_route_that_keeps_failing_is_left_alone(caplog, failure, said):
    server = Server(*[failure, PARSED] * 3, PARSED, owner="sglang")
    assert [server.ask().brief for _ in range(4)] == [GOOD] * 4
    assert caplog.text.count(f"sglang answered {said} on /v1/completions") == 1


def test_the_chat_turn_has_its_own_usage_and_ending():
    failure = [error_event("no"), DONE]
    assert Server(failure, stream("Hi", used=usage(5, 7)), owner="sglang").ask().events[-1]["usage"] == usage(5, 7)
    assert Server(failure, LOST, owner="sglang", retries=0).ask().brief == ("Think.", "", [], "error")


@pytest.mark.parametrize(
    "failure", [Body({}, 504), [event({"error": {"message": "slow", "code": "upstream_timeout"}})]]
)
def test_an_engine_that_was_too_slow_is_not_asked_again(failure):
    server = Server(failure, PARSED, owner="sglang")
    server.ask()
    assert server.upstream.paths == [ON_COMPLETIONS]


def test_a_call_that_a_stop_pattern_has_cut_is_withheld():
    result = Server(completion(CALL + '{"a":"x', with_ids=False), owner="sglang").ask(
        {"stop_regex": "x", "tools": tools("tides")}
    )
    assert result.brief[2:] == ([], "error")


def test_an_engine_that_was_down_keeps_its_route():
    server = Server(*[Body({}, 502)] * 8, either, owner="sglang")
    assert [server.ask().status for _ in range(5)] == [502, 502, 502, 502, 200]
    assert server.upstream.paths[-1] == ON_COMPLETIONS


def test_a_dynamo_with_no_ids_is_served_from_completions_until_it_has_some(caplog, monkeypatch):
    server = Server(either, either, either, tapped(TURN), tapped(TURN), owner="nvidia")
    now = limits.monotonic()
    for hours in range(5):
        monkeypatch.setattr(limits, "monotonic", lambda hours=hours: now + 3600 * hours)
        if hours == 3:
            server.upstream.shows_prompt = tapped("<|channel|>")
        assert server.ask().brief == GOOD
    assert server.upstream.paths == [ON_CHAT, *[ON_COMPLETIONS] * 2, ON_CHAT, ON_CHAT]
    assert len(server.upstream.questions) == 3
    assert caplog.text.count("sends no token ids") == 2
    assert "set source" not in caplog.text


def test_a_vllm_with_no_ids_stays_on_chat_and_the_cure_is_named(caplog):
    server = Server(either, either, owner="vllm")
    assert [server.ask().brief, server.ask().brief] == [GOOD, GOOD]
    assert server.upstream.paths == [ON_CHAT, ON_CHAT]
    assert caplog.text.count("set source=completions") == 1


@pytest.mark.parametrize(
    ("engine", "room"),
    [
        (limited(4096, 4), 4092),
        (limited(1000, 0), 1000),
        (limited(1000, 4, "Requested token count exceeds the model's maximum context length of {} tokens."), 996),
    ],
)
def test_the_engine_is_asked_for_what_it_will_accept(engine, room, caplog):
    server = Server(engine, engine, engine, owner="sglang")
    assert [server.ask().brief, server.ask().brief] == [GOOD, GOOD]
    assert [len(sent["prompt"]) + sent["max_tokens"] for sent in server.upstream.requests] == [4096, room, room]
    assert caplog.text.count(f"takes at most {room} tokens") == 1


def test_a_resume_asks_the_engine_for_what_it_will_accept():
    engine = limited(1000, 4, wrote="Hi.<|return|>")
    server = Server(LOST, engine, engine, owner="sglang", source="chat")
    result = server.ask()
    assert result.brief == GOOD
    assert result.reports[0].recoveries == (("resume", "recovered"),)


def test_the_recorded_refusal_is_understood():
    refusal = captures.load("/v1/completions")["sglang-1.0.1/completions-eagle3-whole-context.answer.stream"]
    server = Server(captures.script_of(refusal), either, owner=[{"id": "gpt-oss", "owned_by": "sglang"}])
    assert server.ask().brief == GOOD
    assert [len(sent["prompt"]) + sent["max_tokens"] for sent in server.upstream.requests] == [131072, 131068]


def test_a_limit_that_a_client_has_put_into_a_refusal_is_not_learnt():
    echo = Body({"error": {"message": "bad seed: maximum context length is 200 tokens"}}, 400)
    server = Server(echo, echo, echo, either, owner="sglang")
    assert [server.ask().status, server.ask().status] == [400, 200]
    assert server.upstream.requests[-1]["max_tokens"] > 4000


def test_a_prompt_past_the_limit_is_left_for_the_chat_route_to_refuse():
    server = Server(limited(5, 0), Body({"error": {"message": "too long"}}, 400), owner="sglang")
    assert server.ask().error == "too long"


def test_the_clients_stop_string_is_not_delivered():
    recorded = captures.load("/v1/completions")

    def sglang(request):
        kept = "-notrim" if request.get("no_stop_trim") else ""
        return captures.script_of(recorded[f"sglang-1.0.1/completions-keep{kept}-stop.answer.stream"])

    assert Server(sglang, owner="sglang").ask({"stop": ["capital"]}).brief[1] == "Oslo is the "


@pytest.mark.parametrize(
    "fields",
    [
        {"logprobs": True, "top_logprobs": 20},
        {"chat_template_args": {"reasoning_effort": "high", "other": 1}},
        {"thinking": {"type": "enabled"}},
        {"thinking_token_budget": 500},
        {"prediction": {"type": "content", "content": "Hi."}},
        {"mm_processor_kwargs": {"a": 1}},
    ],
)
def test_a_chat_only_field_does_not_turn_a_resume_into_a_retry(fields):
    def dynamo(request):
        refused = request.keys() & fields.keys() - {"logprobs"} or request.get("logprobs", 0) > 5
        return Body({"message": "Unsupported parameter"}, 400) if refused else completion("Hi.<|return|>")(request)

    result = run(LOST, dynamo, request=fields, owner="nvidia")
    assert result.brief == GOOD
    assert result.upstream.paths == [ON_CHAT, ON_COMPLETIONS]
