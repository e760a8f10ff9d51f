"""Causes, honest counts, and spans."""

import logging

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from prometheus_client import REGISTRY

from harmony_sse.telemetry import metrics
from tests.support import captures, messages, responses
from tests.support.harness import (
    CALL,
    DONE,
    FINAL,
    THINK,
    Body,
    Server,
    call_delta,
    error_event,
    message,
    run,
    stream,
    tools,
)
from tests.support.tapped import FAIL, TURN, completion, in_step, said, tapped

TOOLS = {"tools": tools("tides")}
HI, LOST = stream("Hi"), stream({"reasoning": "a"})


def value(name, **labels):
    return REGISTRY.get_sample_value(f"harmony_sse_{name}", labels)


def reported(*scripts, **options):
    reports = []
    run(*scripts, on_report=reports.append, **options)
    return [(report.outcome, report.cause) for report in reports]


@pytest.mark.parametrize(
    ("scripts", "options", "outcome", "cause"),
    [
        ([stream(THINK, FINAL, "Hi")], {}, "repaired", "malformed_output"),
        ([LOST, HI], {}, "repaired", "empty_turn"),
        ([[*stream(finish=None), *FAIL], HI], {}, "repaired", "parse_error"),
        ([[*stream(f"{FINAL}Hi<|end|>", finish=None), *FAIL]], {}, "repaired", "parse_error"),
        ([stream({"reasoning": "ab" * 20_000}), HI], {}, "repaired", "loop"),
        ([LOST], {}, "empty", "empty_turn"),
        ([LOST], {"mode": "observe"}, "empty", "empty_turn"),
        ([HI], {"request": TOOLS | {"tool_choice": "required"}}, "empty", "no_call"),
        ([stream(call_delta("{a}", "tides"))], {"request": TOOLS, "on_bad_call": "recover"}, "empty", "bad_call"),
        ([tapped(CALL + "{")], {"request": TOOLS, "owner": "vllm"}, "error", "cut_call"),
        ([stream("Hi", finish=None)], {}, "error", "unfinished_stream"),
        ([[*stream("Hi", finish=None), error_event("out of memory"), DONE]], {}, "error", "upstream_error"),
        ([Body({"error": {"message": "a", "cause": ["b"]}}, 500)], {}, "error", "upstream_error"),
        ([Body({}, 503)], {"mode": "observe"}, "error", "upstream_error"),
        ([RuntimeError()], {}, "error", "upstream_error"),
        ([stream("a" * 999)], {"max_event_bytes": 500}, "error", "limit_exceeded"),
        ([stream(*["a"] * 50)], {"leave_after": 2}, "disconnected", "client_left"),
    ],
)
def test_every_outcome_but_healthy_has_a_cause(scripts, options, outcome, cause):
    assert reported(*scripts, **options) == [(outcome, cause)]


@pytest.mark.parametrize(
    ("headers", "answered", "id"), [([(b"x-request-id", b"ours")], b"theirs", "ours"), ([], b"their id", "their?id")]
)
def test_a_report_and_its_log_line_say_which_request_it_was(caplog, headers, answered, id):
    script = Body(stream(FINAL, "Hi"), kind=b"text/event-stream", headers=[(b"x-request-id", answered)])
    report = run(script, headers=headers, owner="llamacpp").reports[0]
    assert report.model == "gpt-oss"
    assert report.engine == "llamacpp"
    assert report.request_id == id.replace("?", " ")
    assert caplog.messages[-1].endswith(f"model=gpt-oss engine=llamacpp request_id={id}")
    assert caplog.records[-1].harmony_sse["request_id"] == id


def test_an_async_on_report_that_raises_harms_nothing(caplog):
    async def fails(report):
        raise KeyError

    assert run(LOST, HI, on_report=fails).brief[1] == "Hi"
    assert "on_report raised" in caplog.text


OLLAMA = captures.script_of(captures.load("/chat/completions")["ollama-0.24.0/parsed.answer.stream"])
THOUGHTS = tapped("<|channel|>analysis<|message|>One two three four five")


@pytest.mark.parametrize(
    ("ask", "repair"),
    [
        (lambda: run(OLLAMA), "response_shape"),
        (lambda: run(stream("Hi", finish="eos")), "finish_reason"),
        (lambda: run(HI, request={"reasoning_effort": "max"}), "reasoning_effort"),
        (lambda: run(HI, request={"stop": "i"}), "stop_string"),
        (lambda: run(HI, request={"messages": [{"role": "assistant", "content": FINAL + "a"}]}), "history"),
        (lambda: run(THOUGHTS, completion("Hi<|return|>"), owner="vllm", max_reasoning_tokens=5), "reasoning_cap"),
        (
            lambda: responses.ask(HI, request={"store": False, "tools": [{"type": "web_search"}]}, owner="llamacpp"),
            "hosted_tool",
        ),
    ],
)
def test_what_only_adapts_leaves_a_turn_healthy_and_is_still_counted(ask, repair, caplog):
    caplog.set_level(logging.WARNING)
    run(HI)
    before = value("repairs_total", repair=repair)
    report = ask().reports[0]
    assert report.outcome == "healthy"
    assert report.cause is None
    assert repair in report.repairs
    assert value("repairs_total", repair=repair) == before + 1
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("reason", "ask"),
    [
        ("not_claimed", lambda: run(HI, request={"model": "llama"})),
        ("not_claimed", lambda: run(HI, request={"model": "llama"}, mode="observe")),
        ("not_json", lambda: run(HI, request=b"{")),
        ("too_large", lambda: run(HI, request={"model": "llama", "a": [0] * 300_000})),
        ("own_route", lambda: messages.ask(HI, request={"mcp_servers": [{}]})),
        ("no_tap", lambda: run(message(content="Hi"), request={"n": 2, "stream": False}, owner="vllm")),
        ("no_token_ids", lambda: run(HI, owner="vllm")),
    ],
)
def test_requests_that_went_unprotected_are_counted_by_reason(reason, ask):
    run(HI)
    before = value("unprotected_total", reason=reason)
    ask()
    assert value("unprotected_total", reason=reason) == before + 1


def test_whether_tap_and_resume_are_on(monkeypatch, tmp_path):
    def protection(script, **options):
        run(script, owner="vllm", **options)
        return [value("protection", engine="vllm", step=step) for step in ("tap", "resume")]

    assert protection(tapped(TURN)) == [1, 1]
    assert protection(HI, request={"echo": True}) == [1, 1]
    assert protection(HI) == [0, 1]
    assert protection(tapped(TURN), resume=False) == [1, 0]
    assert protection(HI, mode="observe") == [0, 0]
    before = value("unprotected_total", reason="no_vocabulary")
    monkeypatch.setenv("TIKTOKEN_ENCODINGS_BASE", str(tmp_path))
    assert protection(HI) == [0, 0]
    assert value("unprotected_total", reason="no_vocabulary") == before + 1


def test_series_start_at_zero_and_models_are_bounded(monkeypatch):
    server = Server(Body({}, 500), HI, HI, owner=None)
    assert value("responses_total", api="messages", mode="observe", outcome="disconnected") == 0
    monkeypatch.setattr(metrics, "_MAX_MODELS", len(metrics.shared_metrics()._models))
    before = value("turns_total", model="other", cause="none")
    for name in ("gpt-oss-made-up", 'gpt-oss "one"', "gpt-oss-two"):
        server.ask({"model": name})
    assert [value("turns_total", model="gpt-oss??one?", cause=cause) for cause in ("none", "loop")] == [1, 0]
    assert value("turns_total", model="gpt-oss-made-up", cause="upstream_error") is None
    assert value("turns_total", model="other", cause="none") == before + 1


@pytest.mark.parametrize("mode", ["repair", "observe"])
def test_open_streams_and_times(mode):
    run(HI)
    names, during = ("open_streams", "added_seconds_count", "recovery_seconds_count"), []
    before = list(map(value, names))

    async def look():
        during.append(value("open_streams"))

    run([LOST[0], look, *LOST[1:]], HI, mode=mode)
    assert during == [before[0] + 1]
    assert list(map(value, names)) == [before[0], before[1] + 1, before[2] + (mode == "repair")]


def test_the_current_span_gets_the_outcome_and_a_child_for_each_recovery():
    spans, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    trace.set_tracer_provider(provider)
    with provider.get_tracer("host").start_as_current_span("request"):
        run(tapped(THINK, FAIL), Body({}, 500), HI, owner="vllm")
    *children, request = spans.get_finished_spans()
    provider.shutdown()
    assert [(span.name, span.parent.span_id) for span in children] == [
        (f"harmony_sse.{step}", request.context.span_id) for step in ("resume", "retry")
    ]
    assert dict(request.attributes) == {
        "harmony_sse.outcome": "repaired",
        "harmony_sse.repairs": ("retried",),
        "harmony_sse.cause": "parse_error",
    }


def test_raw_harmony_from_the_chat_route_is_a_repair_also_where_its_ids_are_read():
    result = run(in_step(*said("content", "<|channel|>", "final", "<|message|>", "Hi")), owner="vllm")
    assert result.brief[1] == "Hi"
    assert result.repairs == {"leaked_harmony"}
    assert result.reports[0].outcome == "repaired"
