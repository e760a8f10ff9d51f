"""The general path is the definition, and the fast path gives the same events at the same moments."""

import itertools
import json
from unittest import mock

import anyio
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harmony_sse import HarmonyMiddleware
from harmony_sse.harmony.markers import CHANNELS
from harmony_sse.stream.fast_path import FastPath
from tests.support import ollama, streams
from tests.support.harness import (
    CALL,
    DONE,
    ENVELOPE,
    FINAL,
    HEADER_ERROR,
    NDJSON,
    RESPONSES,
    THINK,
    Body,
    HarmonyError,
    Proxied,
    call_delta,
    chunk,
    encoding,
    event,
    plain_tokens,
    post,
    request_with,
    run,
    stream,
    tokens,
    tools,
    usage,
)
from tests.support.messages import TIDES as TOOL
from tests.support.responses import TIDES, message_item, reasoning_item, response_stream
from tests.support.tapped import completion, in_step, said

AWKWARD = [
    "<",
    " <",
    "<",
    "|",
    "%b",
    "\ufffd",
    "\nO",
    "<|",
    "|>",
    "<b>",
    '"',
    "\\",
    "\n",
    "\u2028",
    "é",
    "🌊",
    "\x00",
    "\ud83c",
    "`",
    "",
    "x" * 600,
    "<|end|>",
]
AWKWARD += ['"content":"x"', '"},"finish_reason":null}]}\n\ndata: ', '"token_ids":[1]', '"sequence_number":3']
PLAIN = ["a", " b", " c", " d"]  # enough in a row for the fast path to begin
EXTRAS = {
    "none": lambda text, at: ({}, {}),
    "envelope": lambda text, at: ({"created": 2, "text": "a", "note": "100%"}, {}),
    "nested text": lambda text, at: ({"extra": {"content": " b"}}, {}),
    "padding": lambda text, at: ({"obfuscation": "x" * at}, {}),
    "usage": lambda text, at: ({"usage": usage(1, at)}, {}),
    "logprobs": lambda text, at: ({}, {"logprobs": {"content": [{"token": text, "logprob": -at / 7}]}}),
}
TOOLS = {"tools": tools("tides"), "stream_options": {"include_usage": True}}
BRIDGED = {"input": "Go.", "messages": None, "tools": [TIDES], "store": False}
CLIENTS = {
    "chat": {},
    "renamed": {"reasoning_field": "reasoning_content"},
    "excluded": {"request": TOOLS | {"include_reasoning": False}},
    "stop strings": {"request": TOOLS | {"stop": ["\nOb", "<b>x", " d\\"]}},
    "streamed calls": {"tool_calls": "stream"},
    "Responses": {"path": RESPONSES, "request": BRIDGED},
    "Ollama": {"path": ollama.API_CHAT},
    "Messages": {"path": "/v1/messages", "request": {"max_tokens": 9000, "tools": [TOOL]}},
}
TAPPED = ("tapped", "only ids in calls", "own ids")

texts = st.lists(st.sampled_from([*PLAIN * 8, *AWKWARD]), max_size=30)
runs = st.lists(st.tuples(st.sampled_from(list(EXTRAS)), texts), max_size=3)


def both_paths(script, **options):
    """The response with the fast path and without it, and how many events the fast path took."""
    taken = []
    enter = FastPath.enter

    def counting(*arguments):
        splice = enter(*arguments)
        return splice and (lambda raw: (out := splice(raw), taken.append(out is not None))[0])

    options = {"request": TOOLS, "keepalive": 0, **options}
    with mock.patch("os.urandom", bytes), mock.patch("time.time", lambda: 1):  # the same made-up ids both times
        with mock.patch.object(FastPath, "enter", counting):
            fast = run(script, **options)
        with mock.patch.object(FastPath, "enter", lambda *_: None):
            return fast, run(script, **options), sum(taken)


def events_in(packet):
    end = b"\n" if packet.startswith(b"{") else b"\n\n"
    return [part + end for part in packet.split(end)[:-1]]


def value_of(sent):
    if sent.startswith(b"{"):
        return json.loads(sent)
    name, _, data = sent.partition(b"data: ")
    return sent if sent == DONE else (name, json.loads(data))


def check_both_paths(script, **options):
    """The fast path copies a value as the upstream spelled it, where the general one may spell it anew."""
    fast, general, taken = both_paths(script, **options)
    ours, theirs = ([list(map(value_of, events_in(packet))) for packet in r.packets] for r in (fast, general))
    assert ours == theirs
    assert fast.reports == general.reports
    assert set(events_in(general.body)) & set(events_in(general.upstream.sent)) <= set(events_in(fast.body))
    return taken


@pytest.mark.parametrize("form", ["parsed", "both", "raw", *TAPPED])
@settings(max_examples=settings.default.max_examples * 2 // 3)
@given(st.sampled_from(list(CLIENTS)), runs, runs, st.booleans(), st.sampled_from([(",", ":"), (", ", ": ")]))
def test_chat(form, client, thought, rest, calls, separators):
    def packet(delta, finish=None, ids=None, extra=({}, {})):
        top, own = extra
        choice = {"index": 0, "delta": delta, "finish_reason": finish, **own}
        choice |= {"token_ids": ids} if form in TAPPED else {}
        return b"data: %b\n\n" % json.dumps({**ENVELOPE, **top, "choices": [choice]}, separators=separators).encode()

    def body(runs, delta_of):
        for extra, texts in [("none", PLAIN), *runs]:
            for at, text in enumerate(texts):
                ids = plain_tokens(text.encode(errors="replace").decode())
                yield packet(delta_of(text), ids=ids, extra=EXTRAS[extra](text, at))

    def header(text):
        return packet({"content": text} if form == "raw" else {}, ids=tokens(text))

    def arguments(text):
        return {"raw": {"content": text}, "only ids in calls": {}}.get(form, call_delta(text))

    keys = {"raw": ["content"], "both": ["reasoning", "reasoning_content"]}.get(form, ["reasoning"])
    script = [packet({"role": "assistant"}), header(THINK[:-13]), *body(thought, lambda t: dict.fromkeys(keys, t))]
    if calls:
        opening = arguments('{"a":"') if form in ("raw", "only ids in calls") else call_delta('{"a":"', "tides")
        script += [header("<|end|>" + CALL), packet(opening, ids=tokens('{"a":"')), *body(rest, arguments)]
        script.append(packet(arguments('"}'), ids=tokens('"}')))
    else:
        script += [header("<|end|>" + FINAL), *body(rest, lambda text: {"content": text})]
    script += [packet({}, "stop", [200012 if calls else 200002]), DONE]
    options = {"request": TOOLS, **CLIENTS[client], "owner": "vllm" if form in TAPPED else "Cerebras"}
    if form == "own ids" and "path" not in options:
        options["request"] = options["request"] | {"return_token_ids": True}
    assert check_both_paths(script, **options) or client == "excluded"


@settings(max_examples=settings.default.max_examples // 2)
@given(st.sampled_from(["chat", "stop strings", "Messages", "Ollama"]), st.booleans(), texts, texts)
def test_a_raw_route_that_sends_text(client, is_ollama, thought, answer):
    def spelled(texts):
        return "⟦" + "".join([*PLAIN, *texts]).encode(errors="replace").decode() + "⟧"

    wrote = f"{THINK[:-13]}{spelled(thought)}<|end|>{FINAL}{spelled(answer)}<|return|>"
    script = ollama.generates(wrote) if is_ollama else ollama.completed(wrote)
    options = {"owner": ollama.CARDS if is_ollama else "llamacpp", "source": "auto", **CLIENTS[client]}
    assert check_both_paths(script, **options)


@settings(max_examples=settings.default.max_examples // 2)
@given(texts, texts)
def test_ollamas_own_chat_route(thought, answer):
    thought, answer = ([text.encode(errors="replace").decode() for text in each] for each in (thought, answer))
    lines = ollama.chat_lines(*({"thinking": text} for text in [*PLAIN, *thought]), *PLAIN, *answer)
    assert check_both_paths(Body(lines, kind=NDJSON), owner=ollama.CARDS, source="chat", **CLIENTS["Ollama"])


@settings(max_examples=settings.default.max_examples // 2)
@given(texts, texts, st.sampled_from(["", THINK[:-7]]), st.booleans())
def test_responses(thought, answer, leak, number_first):
    items = reasoning_item(*PLAIN, *thought), message_item(leak, *PLAIN, *answer, FINAL, "a")
    check_both_paths(response_stream(*items, number_first=number_first), path=RESPONSES)


NEXT = "<|end|><|start|>assistant"
HEADERS = [
    *(f"{front}<|channel|>{channel}<|message|>" for front in ("", NEXT) for channel in CHANNELS),
    f"{NEXT}<|channel|>commentary to=functions.tides <|constrain|>json<|message|>",
    f"{NEXT} to=functions.tides<|channel|>commentary json<|message|>",
    f"{NEXT}<|channel|>commentary to=functions.tides",
    f"{NEXT}<|channel|>final we should say more than a header holds<|message|>",
    f"{NEXT}<|channel|>" + "word " * 60,
    f"{NEXT}<|channel|><|message|>final",
    "<|end|><|start|>user<|message|>", "<|end|><|channel|>final<|message|>", "<|end|><|start|>", "<|channel|>",
    "<|end|>", "<|call|>", "<|return|>",
]  # fmt: skip
BODIES = ["", "a b c d", " ", '{"a": 1}', '{"a": "', "a `", "`b", "a <", "🌊"]


def one_token_an_event(text, form):
    """The engine that is tapped has made nothing of any of it."""
    for id in tokens(text):
        piece = encoding().decode([id], errors="replace")
        yield chunk({"content": piece}) if form == "raw" else chunk({}, token_ids=[id])


@pytest.mark.parametrize("form", ["raw", "tapped"])
@given(
    st.sampled_from([client for client in CLIENTS if client != "excluded"]),
    st.lists(st.tuples(st.sampled_from(HEADERS), st.sampled_from(BODIES)).map("".join), max_size=4).map("".join),
    st.sampled_from([[chunk({}, "stop"), DONE], [chunk({}, "length"), DONE], [HarmonyError(HEADER_ERROR)], []]),
)
def test_headers_that_come_one_token_an_event(form, client, rest, end):
    script = [chunk({"role": "assistant"}), *one_token_an_event(THINK[:-7] + rest, form), *end]
    check_both_paths(script, owner="vllm" if form == "tapped" else None, retries=0, **CLIENTS[client])


OPENINGS = st.lists(st.sampled_from(["a", "l", "final", "\n", " ", "\ufffd", " b"]), min_size=1, max_size=5)


@given(OPENINGS, OPENINGS, st.sampled_from(["<|channel|>final<|message|>", "<|message|>", ""]), st.booleans())
def test_a_body_that_opens_with_white_space_or_part_of_its_header(thought, answer, header, has_a_stop_token):
    """The engine's white space proves nothing of its ids, and an `a` could be the one in `assistant`."""
    steps = [*said("reasoning", *thought), "<|end|>", "<|start|>", "assistant", header, *said("content", *answer)]
    script = in_step("<|channel|>", "analysis", "<|message|>", *steps, *["<|return|>"] * has_a_stop_token)
    check_both_paths(script, owner="vllm", retries=0)


def test_a_first_word_after_white_space_goes_out_once():
    script = in_step(THINK[:-13], *said("reasoning", "a"), "<|end|>", FINAL, *said("content", "\n", "a"), "<|return|>")
    assert run(script, owner="vllm").brief[:2] == ("a", "\na")


@pytest.mark.parametrize("wrote", ["a b c d e f", "Hi<|end|><|start|>assistant<|channel|>final"])
def test_the_tokens_of_a_recovery_count_where_the_client_leaves(wrote):
    reports, has_written = [], []

    async def hang():
        has_written.append(True)
        await anyio.sleep(5)

    def resumed(request):
        return [*completion(wrote, with_ids=False)(request)[:-3], hang]

    async def leaving(scope, receive, send):
        inbox = [await receive()]

        async def receive_until_written():
            while not inbox and not has_written:
                await anyio.sleep(0.001)
            return inbox.pop() if inbox else {"type": "http.disconnect"}

        upstream = Proxied([stream({"reasoning": "Think."}), resumed], "vllm")
        await HarmonyMiddleware(upstream, on_report=reports.append, tap=False)(scope, receive_until_written, send)

    anyio.run(post, leaving, request_with())
    has_written.clear()
    with mock.patch.object(FastPath, "enter", lambda *_: None):
        anyio.run(post, leaving, request_with())
    fast, general = reports
    assert fast.outcome == "disconnected"
    assert fast.extra_tokens == general.extra_tokens
    assert general.extra_tokens >= len(tokens(wrote))


def test_a_slow_header_keeps_the_client_alive():
    script = [chunk({"role": "assistant"}), *one_token_an_event(THINK + CALL + "{}<|call|>", "raw"), DONE]
    with mock.patch("harmony_sse.stream.generation.monotonic", itertools.count().__next__):
        deltas = [sent["choices"][0]["delta"] for sent in run(script, request=TOOLS, keepalive=2).events[:-1]]
    assert deltas.count({}) >= len(tokens(CALL)) // 2


ANGLES = st.lists(st.sampled_from([" x <", "<", "td><", "/td", "", "|", "\n", "y" * 250]), max_size=8)


@given(ANGLES, st.sampled_from(["parsed", "raw", "Responses"]), st.sampled_from(["stop", None]))
def test_text_that_keeps_ending_like_a_marker(texts, form, finish):
    if form == "Responses":
        check_both_paths(response_stream(reasoning_item("a"), message_item(*PLAIN, *texts)), path=RESPONSES)
    else:
        opening = THINK + FINAL if form == "raw" else {"reasoning": "a"}
        check_both_paths(stream(opening, *PLAIN, *texts, finish=finish))


TAGS = ["<think>", "</think>", "<reasoning>", "</reasoning>", "<", "</", "think", ">", "`", "\n", "assistantfinal"]
TAGGED = st.lists(st.sampled_from([*PLAIN * 3, *TAGS]), max_size=20)


@given(
    st.sampled_from(["chat", "stop strings", "Messages"]), st.sampled_from(["<think>", "<reasoning>"]), TAGGED, TAGGED
)
def test_reasoning_between_tags(client, tag, thought, answer):
    script = stream(tag, *PLAIN, *thought, tag.replace("<", "</"), *PLAIN, *answer)
    check_both_paths(script, retries=0, **CLIENTS[client])


@settings(max_examples=settings.default.max_examples // 4)
@given(st.sampled_from(["<think>", "<think>a</think>", {"reasoning": "a"}, THINK + FINAL, THINK + CALL]), ANGLES)
def test_a_stream_that_stalls(opening, texts):
    script = [*stream(opening, *PLAIN, *texts, finish=None), anyio.sleep_forever]
    with mock.patch("harmony_sse.asgi.attempt._DISCONNECT_GRACE", 0):
        fast, general, _ = both_paths(script, stall_timeout=0.03, retries=0)
    assert fast.events == general.events
    assert fast.reports == general.reports
    assert "stall_timeout" in fast.error


def test_logprobs_from_completions_are_respelled_in_every_chunk():
    def piece(text):
        scores = {"tokens": [text], "token_logprobs": [-1.0]}
        return event({"id": "cmpl-1", "choices": [{"index": 0, "text": text, "logprobs": scores}]})

    script = [*map(piece, ["<|channel|>final<|message|>", *PLAIN * 5]), DONE]
    result = run(script, request={"logprobs": True}, source="completions")
    scores = [sent["choices"][0]["logprobs"]["content"][0]["token"] for sent in result.events[1:-1]]
    assert scores == PLAIN * 5


def test_a_cap_holds_where_a_character_takes_several_tokens():
    script = in_step(THINK[:-13], *said("reasoning", *"🦩" * 600), finish="length")
    fast, general, taken = both_paths(script, owner="vllm", max_reasoning_tokens=600, retries=0)
    assert fast.brief[0] == general.brief[0]
    assert taken > 0


def test_reasoning_in_two_fields_takes_the_fast_path():
    script = stream(*({"reasoning": text, "reasoning_content": text} for text in PLAIN * 10), "Hi")
    assert both_paths(script)[2] > 30


@pytest.mark.parametrize("engine", streams.ENGINES)
def test_real_text_keeps_its_bytes_and_takes_the_fast_path(engine):
    packets = streams.chat(engine, "parsed").packets
    fast, _, taken = both_paths(packets)
    assert fast.body == b"".join(packets)
    assert taken > 0.95 * len(packets)


@pytest.mark.parametrize("form", ["parsed", "raw", "tapped"])
@pytest.mark.parametrize("turn", ["COMPARISONS", "HTML", "ARGUMENTS"])
def test_what_agents_send_takes_the_fast_path(turn, form):
    played = streams.chat("vLLM", form, getattr(streams, turn))
    fast, general, taken = both_paths(played.packets, owner=played.cards)
    assert fast.body == general.body
    assert taken > 0.98 * len(played.packets)


@pytest.mark.parametrize(
    ("make", "fields"),
    [
        (lambda: streams.chat("vLLM", "tapped", streams.HTML, "usage"), {}),
        (lambda: streams.chat("vLLM", "tapped", streams.HTML, "logprobs"), {"logprobs": True}),
        (lambda: streams.chat("vLLM", "tapped", streams.HTML), {"stop": ["\nObservation:", "</answer>"]}),
        (lambda: streams.chat("Dynamo", "tapped", streams.ARGUMENTS), {}),
        (lambda: streams.from_ollama(streams.HTML), {}),
        (lambda: streams.from_llamacpp(streams.HTML), {}),
    ],
)
def test_counters_scores_and_stop_strings_take_the_fast_path(make, fields):
    played = make()
    fast, general, taken = both_paths(
        Body(played.packets, kind=played.kind), owner=played.cards, request=TOOLS | fields
    )
    assert fast.events == general.events
    assert taken > 0.97 * len(played.packets)


@pytest.mark.parametrize("form", ["parsed", "tapped"])
def test_a_json_answer_keeps_its_bytes_and_takes_the_fast_path(form):
    pieces = ["{", '"a"', ":", ' "', *PLAIN * 50, " <", '"}']
    steps = "<|channel|>final<|message|>", *said("content", *pieces), "<|return|>"
    script = stream(*pieces) if form == "parsed" else in_step(*steps)
    owner = "vllm" if form == "tapped" else None
    request = {"return_token_ids": True}
    *_, as_prose = both_paths(script, request=request, owner=owner)
    fast, _, taken = both_paths(script, request=request | {"response_format": {"type": "json_object"}}, owner=owner)
    assert fast.body == b"".join(script)
    assert taken == as_prose > 150


def test_held_arguments_keep_the_client_alive_and_their_limit():
    script = stream(call_delta('{"a":"', "tides"), *[call_delta("abcd")] * 5000, call_delta('"}'), finish="tool_calls")
    assert "max_arguments_bytes=9000" in run(script, request=TOOLS, max_arguments_bytes=9000).error
    with mock.patch("harmony_sse.stream.generation.monotonic", itertools.count().__next__):
        assert 45 < len(run(script, request=TOOLS, keepalive=100).events) < 55


def test_events_that_share_a_packet_take_the_fast_path_too():
    packet = b"".join(stream({"reasoning": "So."}, *PLAIN * 10))
    fast, _, taken = both_paths([packet])
    assert fast.body == packet
    assert taken > 30


@given(st.lists(st.sampled_from([*PLAIN * 3, ".", '."', "ass", "istant", "assistant", "final", "`", "A"]), max_size=30))
def test_an_answer_that_may_turn_out_to_have_been_reasoning(pieces):
    check_both_paths(stream(*[" b"] * 5, *pieces))


@pytest.mark.parametrize("opening", ["<think>Hm.</think>", {"reasoning": "Hm."}, THINK + FINAL])
@pytest.mark.parametrize(
    ("fault", "options"),
    [(anyio.sleep_forever, {"stall_timeout": 0.05}), (b"x" * 40_000, {"max_event_bytes": 20_000})],
    ids=["stall", "limit"],
)
def test_an_event_that_waits_goes_out_when_the_stream_is_given_up(opening, fault, options):
    script = [*stream(opening, "It", " holds", " when", " price <", finish=None), fault]
    assert run(script, **options).brief == (
        "Hm." if opening != THINK + FINAL else "Think.",
        "It holds when price <",
        [],
        "error",
    )
