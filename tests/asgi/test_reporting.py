"""Logs, the callback, metrics and observe mode."""

import anyio
import pytest
from prometheus_client import REGISTRY
from starlette.responses import StreamingResponse

from harmony_sse import HarmonyMiddleware, Repair, Report
from tests.support.harness import (
    FINAL,
    HEADER_ERROR,
    RESPONSES,
    THINK,
    HarmonyError,
    error_event,
    message,
    post,
    request_with,
    run,
    stream,
    usage,
)
from tests.support.responses import message_item, response_stream

RAW = stream(THINK, FINAL, "Hi")


def counted(name, **labels):
    return REGISTRY.get_sample_value(f"harmony_sse_{name}_total", labels) or 0


def test_one_log_line_with_no_text(caplog):
    result = run([packet.replace(b"chatcmpl-1", b"a\\nb") for packet in RAW])
    run(stream("Healthy"))
    assert caplog.messages == [
        "response a?b: outcome=repaired repairs=leaked_harmony cause=malformed_output model=gpt-oss engine=generic "
        "request_id=-"
    ]
    known = {"model": "gpt-oss", "engine": "generic", "cause": "malformed_output"}
    assert result.reports == [Report("a\nb", "chat", "repaired", (Repair.LEAKED_HARMONY,), **known)]


@pytest.mark.parametrize("is_async", [True, False])
def test_a_callback_that_raises_harms_nothing(caplog, is_async):
    async def later(report):
        raise KeyError

    result = run(RAW, on_repair=later if is_async else lambda report: 1 / 0)
    assert result.brief[1] == "Hi"
    assert result.raised is None
    assert "on_repair raised" in caplog.text


def test_metrics():
    def read():
        return [
            counted("responses", api="chat", mode="repair", outcome="repaired"),
            counted("responses", api="chat", mode="repair", outcome="empty"),
            counted("repairs", repair="retried"),
            counted("recoveries", step="retry", result="recovered"),
            counted("recoveries", step="retry", result="refused"),
            counted("extra_tokens"),
        ]

    before = read()
    run(stream({"reasoning": "a"}), stream("Hi", used=usage(1, 9)))
    run(stream({"reasoning": "a"}))
    run(RAW, metrics=False)
    assert [after - was for after, was in zip(read(), before, strict=True)] == [1, 1, 1, 1, 1, 9]


@pytest.mark.parametrize(
    ("script", "options", "repairs"),
    [
        ([*RAW[:-2], *stream("<|return|>", *["junk "] * 99)[1:]], {}, {"leaked_harmony", "run_on"}),
        (message(content=THINK), {}, {"leaked_harmony"}),
        (RAW, {"request": {"model": "house"}}, {"leaked_harmony"}),
        (
            stream("Hi"),
            {"request": {"messages": [{"role": "assistant", "content": THINK}], "include_reasoning": False}},
            {"history"},
        ),
        (response_stream(message_item(FINAL, "Hi")), {"path": RESPONSES, "responses": "bridge"}, {"leaked_harmony"}),
        (RAW, {"max_body_bytes": 10}, set()),
        (RAW, {"max_event_bytes": 10}, set()),
    ],
)
def test_observe_mode_changes_nothing_and_still_reports(script, options, repairs):
    result = run(script, stream("Hi"), mode="observe", owner="vllm", source="completions", **options)
    assert result.body == result.upstream.sent
    assert result.ended is True
    assert result.repairs == repairs
    assert not isinstance(script, list) or result.packets == script
    assert len(result.upstream.requests) == 1
    assert "return_token_ids" not in result.upstream.requests[0]
    assert all(report.observed for report in result.reports)


def test_observe_mode_lets_an_exception_through_and_counts_it():
    before = counted("responses", api="chat", mode="observe", outcome="error")
    result = run([*RAW[:2], HarmonyError(HEADER_ERROR)], mode="observe")
    assert type(result.raised) is HarmonyError
    assert result.ended is False
    assert counted("responses", api="chat", mode="observe", outcome="error") == before + 1


@pytest.mark.parametrize(
    ("packets", "options"),
    [
        (stream(FINAL, "Hi<|return|>", *["junk "] * 200), {}),
        (stream("a", "x" * 1000, *["word "] * 200), {"max_event_bytes": 500}),
        ([*RAW[:2], error_event(HEADER_ERROR), *RAW[2:]], {}),
    ],
)
def test_observe_mode_never_shortens_the_stream_of_an_app_that_listens_for_a_disconnect(packets, options, backend):
    async def events():
        for packet in packets:
            yield packet
            await anyio.sleep(0.001)

    app = HarmonyMiddleware(
        StreamingResponse(events(), media_type="text/event-stream"), mode="observe", engine="generic", **options
    )
    result = anyio.run(post, app, request_with(), backend=backend)
    assert result.packets == packets
    assert result.ended is True


@pytest.mark.parametrize("mode", ["repair", "observe"])
@pytest.mark.parametrize("how", ["disconnect", "OSError"])
def test_a_client_that_leaves_is_reported_as_that_and_with_the_responses_id(mode, how):
    async def events():
        for packet in stream(THINK, FINAL, *["word "] * 500):
            yield packet
            await anyio.sleep(0.001)

    reports = []
    response = StreamingResponse(events(), media_type="text/event-stream")
    middleware = HarmonyMiddleware(response, mode=mode, engine="generic", on_repair=reports.append)

    async def server(scope, receive, send):
        sent = []

        async def closing(message):
            sent.append(message)
            if len(sent) > 20:
                raise OSError
            await send(message)

        await middleware(scope, receive, closing if how == "OSError" else send)

    anyio.run(lambda: post(server, request_with(), leave_after=20 if how == "disconnect" else None))
    assert [(report.id, report.outcome) for report in reports] == [("chatcmpl-1", "disconnected")]
