"""How upstreams say that they could not parse the model's output, and what a recovery keeps."""

import contextvars
import json
import threading

import anyio
import anyio.to_thread
import pytest

from harmony_sse import HarmonyMiddleware
from tests.support import captures
from tests.support.harness import (
    DONE,
    FINAL,
    HEADER_ERROR,
    THINK,
    Body,
    HarmonyError,
    Result,
    Upstream,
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
from tests.support.tapped import FAIL, PROMPT, completion, tapped

TOOLS = {"tools": tools("tides")}
SECRET = "The plan is private"
OLLAMA = f"error parsing tool call: raw='{SECRET}', err=invalid character"
ERRORS = [
    {"message": OLLAMA},
    {"message": f"too many tokens remaining after extracting content-type and recipient: {SECRET}"},
    {"message": "The model produced output that does not match the expected peg-native format"},
    {"message": "The model produced output that does not match the expected Content-only format"},
    {"message": f"Expected special token (<|start|>), but got {SECRET}"},
    {"message": "Expected 2 output messages (reasoning and final), but got 1."},
    {"message": f"Failed to parse tool call: {SECRET}"},
    {"message": "Parsing failed.", "code": "output_parse_failed", "failed_generation": SECRET},
    {"message": "Failed to validate JSON.", "code": "json_validate_failed", "failed_generation": SECRET},
    {"message": "Provider returned error", "metadata": {"raw": json.dumps({"error": {"message": OLLAMA}})}},
]


def forms_of(error):
    return [Body({"error": error}, 400), Body({"error": error}, 500), [event({"error": error})]]


def groq(name, arguments='{ "port": "Brest" }'):
    generation = f'{{"name": "{name}", "arguments": {arguments}}}'
    return Body({"error": {"message": "No.", "code": "tool_use_failed", "failed_generation": generation}}, 400)


@pytest.mark.parametrize("error", ERRORS)
def test_each_wording_starts_a_recovery_at_any_status(error):
    for first in forms_of(error):
        result = run(first, stream("Hi"))
        assert result.brief[1] == "Hi"
        assert result.repairs == {"retried"}


@pytest.mark.parametrize("error", ERRORS)
def test_an_unrecovered_parse_error_reaches_the_client_as_it_came(error):
    result = run(Body({"error": error}, 400))
    assert result.status == 400
    assert result.json == {"error": error}


@pytest.mark.parametrize("error", ERRORS)
def test_an_unrecovered_parse_error_quotes_no_excluded_reasoning(error):
    for first in (*forms_of(error), HarmonyError(SECRET)):
        result = run(first, request={"include_reasoning": False})
        assert result.error
        assert SECRET.encode() not in result.body


@pytest.mark.parametrize(
    ("said", "complaint"),
    [
        ({"role": "king", "content": "Go."}, "Unknown role: king"),
        (
            {"role": "user", "content": ["Failed to parse input at pos 1: Hi"]},
            "Bad: Failed to parse input at pos 1: Hi",
        ),
    ],
)
def test_a_refusal_that_only_sounds_like_one_is_passed_on(said, complaint):
    result = run(Body({"error": {"message": complaint}}, 400), stream("Hi"), request={"messages": [said]})
    assert result.status == 400
    assert len(result.upstream.requests) == 1


@pytest.mark.parametrize("streamed", [True, False])
def test_a_call_that_was_refused_for_its_name_is_salvaged_with_its_own_bytes(streamed):
    result = run(groq("functions/tides"), request=TOOLS | {"stream": streamed})
    assert result.status == 200
    assert result.brief[2] == [("tides", '{ "port": "Brest" }')]


@pytest.mark.parametrize("first", [groq("tides"), groq("other<|channel|>x"), groq("tidesjson", '{"port":')])
def test_a_call_that_was_refused_for_more_than_its_name_is_not_salvaged(first):
    assert run(first, stream("Hi"), request=TOOLS).brief == ("", "Hi", [], "stop")


def test_a_salvaged_turn_has_the_usage_that_was_asked_for():
    asked = {"stream_options": {"include_usage": True}}
    error = (error_event("Unexpected token 200002 while expecting start token"), DONE)
    assert run(tapped(f"{FINAL}Hi<|end|>", error), request=asked, owner="vllm").turn["usage"] == usage(len(PROMPT), 7)
    assert run([*stream(FINAL, "Hi<|end|>", finish=None), *error], request=asked).turn["usage"] is None


@pytest.mark.parametrize("name", ["bad-arguments.stream", "bad-arguments.whole"])
def test_ollamas_failed_calls_are_retried(name):
    capture = captures.load("/chat/completions")[f"ollama-0.24.0/parsed.{name}"]
    assert captures.replay(capture, stream("Hi")).brief[1] == "Hi"


@pytest.mark.parametrize("name", ["repeat.stream", "repeat.whole"])
def test_an_answer_that_ollama_cut_is_an_error(name):
    assert captures.replay(captures.load("/chat/completions")[f"ollama-0.24.0/parsed.{name}"]).brief[3] == "error"


def test_a_server_that_never_gives_finish_reasons_is_not_taken_for_it():
    whole = message(content="Hi")
    del whole.content["choices"][0]["finish_reason"]
    assert run(whole, request={"stream": False}).brief == ("", "Hi", [], "stop")


@pytest.mark.parametrize("refusal", [Body({}, 404), Body({}, 400), Body({}, 503), KeyError(), [error_event("busy")]])
def test_a_resume_whose_request_fails_is_followed_by_a_retry(refusal):
    result = run(tapped(THINK, FAIL), refusal, stream("Hi"), owner="vllm")
    assert result.brief == ("Think.", "Hi", [], "stop")
    assert result.reports[0].recoveries == (("resume", "refused"), ("retry", "recovered"))


@pytest.mark.parametrize("budget", [20.0, "20", " 20 "])
def test_a_budget_counts_however_it_is_written(budget):
    result = run(tapped(THINK, FAIL), completion("Hi<|return|>"), request={"max_tokens": budget}, owner="vllm")
    assert result.upstream.requests[1]["max_tokens"] == 14


def test_a_retry_does_not_wait_for_the_hosts_threads():
    async def main():
        released = threading.Event()
        anyio.to_thread.current_default_thread_limiter().total_tokens = 1
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(anyio.to_thread.run_sync, released.wait, 30)
            with anyio.fail_after(20):
                result = await post(HarmonyMiddleware(Upstream([stream(), stream("Hi")])), request_with())
            released.set()
        return result

    assert anyio.run(main).brief[1] == "Hi"


@pytest.mark.parametrize(
    "first",
    [
        stream({"reasoning": "a"}),
        stream({"reasoning": "a"}, finish=None),
        Body({"error": {"message": HEADER_ERROR}}, 500),
    ],
)
def test_a_retry_does_not_wait_for_the_hosts_background_work_which_runs_to_its_end(first, backend):
    upstream = Upstream([first, first, stream("Hi")])
    result = Result()
    finished = []

    async def app(scope, receive, send):
        await upstream(scope, receive, send)
        while not result.ended:
            await anyio.sleep(0.01)
        finished.append(True)

    middleware = HarmonyMiddleware(app, engine="generic", retries=2)
    anyio.run(lambda: post(middleware, request_with(), result=result), backend=backend)
    assert result.brief[1] == "Hi"
    assert len(finished) == 3


@pytest.mark.parametrize(
    "scripts",
    [
        [Body(b"Internal Server Error", 500, b"text/plain"), completion("<|channel|>final<|message|>Hi<|return|>")],
        [tapped(THINK + FINAL + "H")[:-2], completion("i<|return|>")],
    ],
)
def test_an_exception_that_comes_late_still_explains_the_response(scripts):
    upstream = Upstream(list(scripts))

    async def app(scope, receive, send):
        await upstream(scope, receive, send)
        if len(upstream.requests) == 1 and not upstream.questions:
            await anyio.sleep(0.25)
            raise HarmonyError(HEADER_ERROR)

    result = anyio.run(post, HarmonyMiddleware(app, engine="vllm"), request_with())
    assert result.brief[1] == "Hi"
    assert result.raised is None


def test_a_retry_does_not_see_what_the_first_attempt_set_in_its_context():
    seen = []
    variable = contextvars.ContextVar("attempt", default="clean")
    upstream = Upstream([stream({"reasoning": "a"}), stream("Hi")])

    async def app(scope, receive, send):
        seen.append(variable.get())
        variable.set("used")
        await upstream(scope, receive, send)
        while len(seen) < 2:
            await anyio.sleep(0.01)

    result = anyio.run(post, HarmonyMiddleware(app, engine="generic"), request_with())
    assert result.brief[1] == "Hi"
    assert seen == ["clean", "clean"]


@pytest.mark.parametrize("script", [stream("Hi"), message(content="Hi")])
def test_an_outer_layer_sees_what_the_app_has_set_in_its_context(script, backend):
    variable = contextvars.ContextVar("user", default="nobody")

    async def app(scope, receive, send):
        variable.set("ada")
        await Upstream([script])(scope, receive, send)

    async def main():
        await post(HarmonyMiddleware(app, engine="generic"), request_with())
        return variable.get()

    assert anyio.run(main, backend=backend) == "ada"
