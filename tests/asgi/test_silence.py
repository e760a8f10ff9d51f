"""Keep-alives and stalls. An upstream here waits for what the client gets, and no test measures a time."""

import anyio
import pytest

from harmony_sse import HarmonyMiddleware
from tests.support import messages, responses
from tests.support.harness import (
    CHAT,
    DONE,
    FINAL,
    RESPONSES,
    THINK,
    Result,
    Upstream,
    call_delta,
    chunk,
    post,
    request_with,
    run,
    stream,
    tools,
)
from tests.support.tapped import completion, tapped

BACKENDS = pytest.mark.parametrize("backend", ["asyncio", "trio"])
HI = stream("Hi", " a", " b", " c")
PATIENT = {"keepalive": 0.02, "stall_timeout": 50}


def silent_at(position, path=CHAT, fields=None, backend="asyncio"):
    """The upstream goes on once the client has had two more packets."""
    result = Result()

    async def wait_for_two():
        enough = len(result.packets) + 2
        while len(result.packets) < enough:
            await anyio.sleep(0.005)

    app = HarmonyMiddleware(Upstream([[*HI[:position], wait_for_two, *HI[position:]]]), **PATIENT)
    return anyio.run(post, app, request_with(fields), path, (), None, result, backend=backend)


def pause(seconds=0.15):
    return lambda: anyio.sleep(seconds)


@BACKENDS
@pytest.mark.parametrize(
    ("position", "sign"), [(0, b": keep-alive"), (1, b'"delta":{}'), (4, b'"delta":{}'), (6, b'"delta":{}')]
)
def test_under_a_stall_timeout_a_silent_stream_gets_signs_of_life(position, sign, backend):
    result = silent_at(position, backend=backend)
    assert result.brief == ("", "Hi a b c", [], "stop")
    assert sign in result.packets[min(position, 5)]


@pytest.mark.parametrize("position", [0, 4])
def test_each_format_has_its_sign_of_life(position):
    result = silent_at(position, messages.MESSAGES, {"max_tokens": 99})
    assert messages.brief(result)[1] == "Hi a b c"
    assert b"event: ping" in result.body
    result = silent_at(position, RESPONSES, {"messages": None, "input": "Go.", "store": False})
    assert responses.assemble_response(result)[1] == "Hi a b c"
    assert b": keep-alive" in result.body


def test_signs_of_life_go_on_while_a_retry_has_not_answered():
    result, upstream = Result(), Upstream([stream({"reasoning": "a"}), HI])

    async def slow_second(scope, receive, send):
        while upstream.requests and len(result.packets) < 4:
            await anyio.sleep(0.005)
        await upstream(scope, receive, send)

    anyio.run(post, HarmonyMiddleware(slow_second, **PATIENT), request_with(), CHAT, (), None, result)
    assert result.brief == ("a", "Hi a b c", [], "stop")


@pytest.mark.parametrize("options", [{"mode": "observe"}, {"request": {"model": "llama"}}, {"keepalive": 0}])
def test_no_sign_of_life_while_observing_or_for_another_model(options):
    assert run([HI[0], pause(), *HI[1:]], **PATIENT | options).body == b"".join(HI)


def test_no_sign_of_life_before_the_upstreams_status():
    async def refuses_late(scope, receive, send):
        await anyio.sleep(0.15)
        await Upstream([])(scope, receive, send)

    assert anyio.run(post, HarmonyMiddleware(refuses_late, **PATIENT, engine="generic"), request_with()).status == 503


@BACKENDS
def test_a_stall_is_a_failed_turn(backend):
    stalls, reports = [*stream({"reasoning": "a"}, finish=None), anyio.sleep_forever], []
    assert run(stalls, HI, stall_timeout=0.05, backend=backend).brief == ("a", "Hi a b c", [], "stop")
    result = run(stalls, stall_timeout=0.05, backend=backend, on_report=reports.append)
    assert "stall_timeout=0.05" in result.error
    assert reports[0].cause == "stalled"
    assert result.upstream.running == 0


def test_with_ids_it_is_resumed_in_mid_answer():
    stalls = tapped(f"{THINK}{FINAL}Hi", [anyio.sleep_forever])
    assert run(stalls, completion(" you<|return|>"), owner="vllm", stall_timeout=0.3).brief[1:] == (
        "Hi you",
        [],
        "stop",
    )


@pytest.mark.parametrize("said", [stream("Hi")[:-1], stream(f"{FINAL}Hi<|return|>", finish=None)])
def test_a_turn_that_is_whole_has_not_failed(said):
    assert run([*said, anyio.sleep_forever], stall_timeout=0.05).brief == ("", "Hi", [], "stop")


def test_a_slow_client_is_no_silent_upstream():
    middleware = HarmonyMiddleware(
        Upstream([[*stream("Hi", "!", finish=None), chunk({}, "stop"), DONE]]), stall_timeout=0.1
    )

    async def app(scope, receive, send):
        async def slowly(message):
            await anyio.sleep(0.3 if b'"!"' in message.get("body", b"") else 0)
            await send(message)

        await middleware(scope, receive, slowly)

    assert anyio.run(post, app, request_with()).brief == ("", "Hi!", [], "stop")


@pytest.mark.parametrize("position", range(len(HI)))
def test_without_a_stall_timeout_a_silent_engine_looks_silent(position):
    assert run([*HI[:position], pause(0.1), *HI[position:]], keepalive=0.01).body == b"".join(HI)


def test_a_silent_engine_looks_silent_in_responses_and_messages():
    script = [*HI[:2], pause(0.1), *HI[2:]]
    assert b"ping" not in messages.ask(script, keepalive=0.01).body
    assert b"keep-alive" not in responses.ask(script, request={"store": False}, keepalive=0.01).body


def test_an_engines_pings_are_not_made_into_deltas():
    """Some clients time the gaps between deltas, and pings outlive a hung engine."""
    *held, finish, done = stream(call_delta('{"a":', "tides"), call_delta("1"))
    pings = [pause(0.03), b": ping\n\n"] * 3
    result = run([*held, *pings, finish, done], request={"tools": tools("tides")}, keepalive=0.02)
    assert b": ping\n\n" * 3 in result.body


def test_a_recovery_that_never_answers_stalls_too():
    upstream = Upstream([stream({"reasoning": "a"})])

    async def hangs_the_second_time(scope, receive, send):
        await (anyio.sleep_forever() if upstream.requests else upstream(scope, receive, send))

    result = anyio.run(post, HarmonyMiddleware(hangs_the_second_time, stall_timeout=0.05), request_with())
    assert result.brief == ("a", "", [], "error")


def test_a_stream_that_is_read_for_an_unstreamed_client_can_stall():
    stalls = [*stream({"reasoning": "a"}, finish=None), anyio.sleep_forever]
    result = run(stalls, request={"stream": False, "stop": ["x"]}, stall_timeout=0.05)
    assert result.status == 504
    assert "stall_timeout" in result.error
