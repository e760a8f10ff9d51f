"""What is claimed, what passes untouched, and the shape of what is rewritten."""

import gzip
import json

import anyio
import pytest

from harmony_sse import HarmonyMiddleware
from tests.support.harness import (
    CALL,
    DONE,
    ENVELOPE,
    FINAL,
    SSE,
    THINK,
    Body,
    Result,
    Upstream,
    chunk,
    event,
    message,
    post,
    request_with,
    run,
    stream,
    tools,
    usage,
)  # fmt: skip

RAW = (THINK, FINAL, "Hi")
GZIP = ((b"content-encoding", b"gzip"),)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_a_healthy_stream_keeps_its_bytes(newline, backend):
    deltas = [{"reasoning": "a <"}, {"reasoning": " `<|end|>` "}, "analysis", " of <", "|", "end|> x", "\ud83c", "<"]
    packets = stream(*deltas, used=usage(1, 2))
    packets[1:1] = [b": ping\n\n", b"data: not json\n\n", b"data: \xff\n\n", b'data: {"x":NaN}\n\n']
    script = [packet.replace(b"\n", newline) for packet in packets]
    result = run(script, backend=backend)
    assert result.body == b"".join(script)
    assert not result.reports


@pytest.mark.parametrize("opening", [(), (THINK, FINAL)])
def test_plain_text_leaves_in_the_send_that_brought_it(opening):
    result, seen = Result(), []

    async def look():
        seen.append(result.body.count(b"word"))

    script = stream(*opening, finish=None) + [chunk({"content": "word "}), look] * 5 + [chunk({}, "stop"), DONE]
    anyio.run(lambda: post(HarmonyMiddleware(Upstream([script])), request_with(), result=result))
    assert seen == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "scope",
    [
        {"type": "websocket"},
        {"type": "lifespan"},
        {"type": "http", "method": "GET"},
        {"type": "http", "method": "POST", "path": "/v1/completions"},
    ],
)
def test_other_traffic_gets_the_servers_own_callables(scope):
    got = []

    async def app(*arguments):
        got.extend(arguments)

    anyio.run(HarmonyMiddleware(app), scope, "receive", "send")
    assert got == [scope, "receive", "send"]


@pytest.mark.parametrize("model", ["openai/gpt-oss-120b", "GPT_OSS", "gptoss:20b", "gpt oss"])
def test_any_spelling_of_gpt_oss_is_claimed(model):
    assert run(stream("Hi<|return|>"), request={"model": model}).brief[1] == "Hi"


@pytest.mark.parametrize(
    "script",
    [
        stream("<", "b>", "<|channel|>final<|message|>x"),
        stream("<think>a</think>b"),
        [chunk({"role": "assistant"}), b"\xef\xbb\xbf junk"],
        message(content="analysisGo <|end|>"),
        Body({"error": {"message": "Unknown role"}}, 500),
        Body(gzip.compress(b"{}"), headers=GZIP),
    ],
)
def test_another_models_response_passes_untouched(script):
    result = run(script, request={"model": "llama"})
    assert result.body == result.upstream.sent
    assert len(result.upstream.requests) == 1
    assert result.ended is True
    assert result.reports == []


def test_another_model_is_claimed_when_it_opens_with_a_marker():
    assert run(stream(*"".join(RAW)), request={"model": "house"}).brief == ("Think.", "Hi", [], "stop")
    assert run(message(content="".join(RAW)), request={"model": "house", "stream": False}).brief[1] == "Hi"


@pytest.mark.parametrize(
    "first",
    [chunk({}), chunk({"role": "assistant"}, None, {"prompt_token_ids": [7] * 40_000})],
    ids=["no role", "large"],
)
def test_such_a_claim_still_sends_the_role_once_and_first(first):
    assert run([first, *stream(*RAW)[1:]], request={"model": "house"}).brief[1] == "Hi"


def test_an_end_in_the_reasoning_field_does_not_drop_the_answer():
    assert run(stream({"reasoning": THINK + "<|return|>"}, "Hi")).brief[:2] == ("Think.", "Hi")


def test_unknown_fields_logprobs_and_headers_survive():
    logprobs = {"content": [{"token": "x", "logprob": float("-inf")}]}
    packets = [chunk({"content": text, "mood": "calm"}, None, {"trace": 2**70}, logprobs=logprobs) for text in RAW]
    result = run(Body([*packets, chunk({}, "stop", stop_reason=7), DONE], kind=SSE, headers=((b"x-id", b"1"),)))
    assert result.brief == ("Think.", "Hi", [], "stop")
    assert [result.body.count(text) for text in (b"calm", b"%d" % 2**70, b"-Infinity", b'"stop_reason":7')] == [
        3,
        3,
        3,
        1,
    ]
    assert result.headers[b"x-id"] == b"1"


def test_minimal_chunks_get_a_role_an_envelope_and_an_ending():
    result = run([event({"choices": [{"delta": {"content": text}}]}) for text in "Hi"] + [DONE])
    assert result.brief == ("", "Hi", [], "stop")


def test_text_after_an_early_finish_chunk_is_not_lost():
    assert run([*stream("It ", finish=None), chunk({}, "stop"), *stream("is.")[1:]]).brief[1] == "It is."


@pytest.mark.parametrize(
    ("deltas", "options", "keys"),
    [
        (RAW, {}, ["reasoning_content"]),
        (RAW, {"engine": "lmstudio"}, ["reasoning"]),
        (({"reasoning": "So", "reasoning_content": ""}, "Hi"), {}, ["reasoning"]),
        (({"reasoning": "So"}, "Hi"), {"reasoning_field": "both"}, ["reasoning", "reasoning_content"]),
        (
            ({"reasoning": "So"}, "Hi"),
            {"headers": [(b"x-harmony-reasoning-field", b"reasoning_content")]},
            ["reasoning_content"],
        ),
    ],
)
def test_the_reasoning_field(deltas, options, keys):
    assert list(run(stream(*deltas), **options).events[1]["choices"][0]["delta"]) == keys


def test_held_reasoning_is_not_overtaken_by_the_answer():
    body = run(stream({"reasoning": "a"}, "Hi"), reasoning_field="both").body
    assert body.index(b"reasoning") < body.index(b"Hi")


def test_a_wrong_reasoning_field_header_is_refused():
    result = run(headers=[(b"x-harmony-reasoning-field", b"thinking")])
    assert result.status == 400
    assert "reasoning_content" in result.error


@pytest.mark.parametrize("asked", [{"include_reasoning": False}, {"reasoning": {"exclude": True}}])
def test_excluded_reasoning_is_gone_from_logprobs_and_ids_too(asked):
    def scored(*texts):
        return {"content": [{"token": text, "logprob": -1} for text in texts]}

    packets = [chunk({"reasoning": "Secret"}, logprobs=scored("Secret"), token_ids=[111])]
    packets += [chunk({"content": "Hi"}, logprobs=scored("Hi"), token_ids=[222]), chunk({}, "stop"), DONE]
    whole = message(content="Hi", reasoning="Secret")
    whole.content["choices"][0] |= {
        "logprobs": scored("Secret", "<|end|>", "Hi", "<|return|>"),
        "token_ids": [111, 222],
    }
    for result in (run(packets, request=asked), run(whole, request=asked | {"stream": False})):
        assert result.brief[:2] == ("", "Hi")
        assert b'"token":"Hi"' in result.body.replace(b" ", b"")
        assert b"Secret" not in result.body
        assert b"111" not in result.body
        assert not {"include_reasoning", "reasoning"} & set(result.upstream.requests[0])


def test_each_choice_has_its_own_state_and_none_is_retried():
    turns = [["<|channel|>analysis<|message|>", "a", "b"], [THINK, FINAL, "Hi"]]
    packets = [chunk({"content": turn[step]}, index=index) for step in range(3) for index, turn in enumerate(turns)]
    both = event({**ENVELOPE, "choices": [{"index": n, "delta": {}, "finish_reason": "stop"} for n in range(2)]})
    result = run([*packets, both, DONE], request={"n": 2}, owner="vllm")
    choices = [choice for sent in result.events for choice in sent["choices"]]
    for index, expected in enumerate([("assistant", "ab", "", 1), ("assistant", "Think.", "Hi", 1)]):
        own = [choice for choice in choices if choice["index"] == index]
        texts = ("".join(c["delta"].get(key, "") for c in own) for key in ("role", "reasoning", "content"))
        assert (*texts, sum(bool(choice["finish_reason"]) for choice in own)) == expected
    assert result.upstream.requests == [request_with({"n": 2})]


def test_an_empty_delta_goes_out_while_text_is_held(monkeypatch):
    clock = iter(range(1000))
    monkeypatch.setattr("harmony_sse.stream.generation.monotonic", lambda: next(clock))
    result = run(stream(CALL, '{"a":"', *"x" * 12, '"}'), request={"tools": tools("tides")})
    assert [sent["choices"][0]["delta"] for sent in result.events[1:5]] == [{}] * 4
    assert result.brief[3] == "tool_calls"


def test_a_turn_that_runs_on_is_finished_and_its_upstream_stopped():
    script = stream(*RAW, "<|return|>", *["junk "] * 500, finish="length", used=usage(1, 2))
    stopped, kept = run(list(script)), run(list(script), request={"ignore_eos": True})
    assert stopped.brief == kept.brief == ("Think.", "Hi", [], "stop")
    assert stopped.upstream.sent.count(b"junk") < 60
    assert kept.turn["usage"] == usage(1, 2)


def test_compressed_and_mislabelled_responses_are_read():
    wire, whole = b"".join(stream(*RAW)), json.dumps(message(content="".join(RAW)).content).encode()
    assert run(Body([gzip.compress(wire)], kind=SSE, headers=GZIP)).brief[1] == "Hi"
    assert run(Body(wire, kind=b"text/plain")).brief[1] == "Hi"
    result = run(Body(gzip.compress(whole), headers=GZIP), headers=[(b"accept-encoding", b"br, gzip")])
    assert result.brief[1] == "Hi"
    assert (b"accept-encoding", b"gzip") in result.upstream.scopes[0]["headers"]
    healthy = gzip.compress(json.dumps(message(content="Hi").content).encode())
    assert run(Body(healthy, headers=GZIP)).body == healthy


def test_unlabelled_text_in_a_reasoning_field_never_becomes_the_answer():
    assert run(stream({"reasoning": THINK + "Still thinking."})).brief[:2] == ("Think.\nStill thinking.", "")


@pytest.mark.parametrize(
    "thought",
    [
        'Write "<|channel|>final<|message|>Hi" next.',
        "Write '<|start|>assistant<|channel|>final<|message|>' next.",
        "Like so:\n```\n<|channel|>final<|message|>Hi\n```\n",
        "So <|channel|>analysis<|message|>more",
        "So <|channel|>final to=functions.tides<|message|>{}",
        "The <|channel|>final header comes last.",
    ],
)
def test_only_an_unquoted_final_header_in_parsed_reasoning_starts_the_answer(thought):
    for pieces in ([thought], thought):
        assert run(stream(*({"reasoning": piece} for piece in pieces), "Yes.")).brief[:2] == (thought, "Yes.")


@pytest.mark.parametrize("streamed", [True, False])
@pytest.mark.parametrize(
    "script",
    [
        Body({"status": "accepted"}),
        Body({"choices": []}),
        Body(b"<html>Sign in</html>", kind=b"text/html"),
        Body(b""),
        Body(b"\x8b\x03\x80", headers=((b"content-encoding", b"br"),)),
    ],
)
def test_a_200_that_is_no_turn_goes_out_as_it_came(script, streamed):
    result = run(script, request={"stream": streamed})
    assert result.status == 200
    assert result.body == result.upstream.sent
    assert len(result.upstream.requests) == 1
    assert not result.reports


def test_logprobs_on_the_last_chunk_survive_a_repair():
    logprobs = {"content": [{"token": "Hi", "logprob": -1}]}
    result = run([chunk({"role": "assistant"}), chunk({"content": FINAL + "Hi"}, "stop", logprobs=logprobs), DONE])
    assert result.brief[1] == "Hi"
    assert [choice["logprobs"] for event in result.events for choice in event["choices"] if choice.get("logprobs")] == [
        logprobs
    ]


def test_a_rewritten_body_has_one_type_and_one_length():
    result = run(message(content=FINAL + "Hi"), request={"stream": False})
    size = b"%d" % len(result.body)
    assert sorted(result.header_list) == [(b"content-length", size), (b"content-type", b"application/json")]


@pytest.mark.parametrize("choice", [{"index": 0, "message": {"content": "b"}}, {"delta": {"content": "b"}}])
def test_a_chunk_of_the_wrong_shape_is_written_again(choice):
    script = stream("a")
    script.insert(2, event({**ENVELOPE, "choices": [choice]}))
    assert run(script).events[2]["choices"] == [{"index": 0, "delta": {"content": "b"}, "finish_reason": None}]


def test_a_stream_with_the_wrong_type_gets_the_right_one_alone():
    assert run(Body(stream(*RAW), kind=b"text/plain")).header_list == [(b"content-type", SSE)]


def test_a_changed_finish_reason_is_named():
    result = run(stream("Hi", finish="tool_calls"))
    assert result.brief[3] == "stop"
    assert result.repairs == {"finish_reason"}


@pytest.mark.parametrize(("offered", "sent"), [(b"br, gzip", b"gzip"), (b"br, zstd", b"identity")])
def test_the_upstream_is_offered_only_an_encoding_that_both_can_read(offered, sent):
    result = run(stream("Hi"), headers=[(b"accept-encoding", offered)])
    assert dict(result.upstream.scopes[0]["headers"])[b"accept-encoding"] == sent


def test_a_usage_chunk_with_no_envelope_gets_one():
    script = stream("Hi")
    script.insert(-1, event({"choices": [], "usage": usage(1, 2)}))
    assert run(script).events[-1] == {**ENVELOPE, "choices": [], "usage": usage(1, 2)}


def test_reasoning_that_ends_like_the_start_of_a_closing_tag_is_kept():
    assert run(stream("<think>So </th", finish="length")).brief == ("So </th", "", [], "length")


def test_usage_on_every_chunk_keeps_its_counts_when_it_repeats():
    script = stream()
    script[1:1] = [chunk({"content": text}, top={"usage": usage(1, 2)}) for text in (FINAL, *"abcdefgh")]
    assert [one["usage"] for one in run(script).events if one["choices"][0]["delta"].get("content")] == [
        usage(1, 2)
    ] * 8


def test_a_finished_choice_does_not_wait_for_the_others():
    first = [chunk({"role": "assistant", "content": "Hi"}), chunk({}, "stop")]
    second = [chunk({"role": "assistant", "content": "Ho"}, index=1), chunk({}, "stop", index=1), DONE]
    result = run([*first, *second], request={"n": 2})
    assert result.body == result.upstream.sent
