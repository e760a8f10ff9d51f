"""What must hold for any bytes. `python -m tests.fuzz TARGET` runs one under atheris."""

import json
import logging
from functools import partial

from msgspec.structs import replace

from harmony_sse import Settings
from harmony_sse.apis import APIS, chat, messages, ollama, responses
from harmony_sse.apis.api import Context, NeedsRoute
from harmony_sse.asgi.response import Response
from harmony_sse.base.codec import dumps, load_object
from harmony_sse.base.errors import OwnFailure
from harmony_sse.base.ndjson import LineFramer, lines_in
from harmony_sse.base.sse import Framer, data_of, is_done
from harmony_sse.engines import ENGINES, OLLAMA_GENERATE, Model
from harmony_sse.harmony.grammar.header import opens_with_header
from harmony_sse.harmony.markers import MARKERS
from harmony_sse.harmony.read.ending import OnEmpty
from harmony_sse.harmony.read.spellings import spelling_of
from harmony_sse.harmony.read.tokens import Numbering
from harmony_sse.request.conversation import Options
from harmony_sse.request.plan import Plan
from harmony_sse.request.recall import Notes
from harmony_sse.request.refusals import Change
from harmony_sse.request.routing import Routing
from harmony_sse.request.upstream_request import UpstreamRequest
from harmony_sse.stream.filters import FILTERS
from harmony_sse.stream.protocols import Parts, Setup
from harmony_sse.stream.reply import Reply
from harmony_sse.stream.usage import Usage
from tests.support import corpus
from tests.support.harness import CALL, FINAL, NDJSON, SSE, THINK, call_delta, request_with, stream, tools, usage
from tests.support.ollama import chat_lines, generated
from tests.support.responses import call_item, message_item, reasoning_item, response_stream

logging.getLogger("harmony_sse").setLevel(logging.ERROR)
SETTINGS = Settings(keepalive=0)
OPTIONS = Options(stream=True, tools=corpus.TOOLS)
# One byte stands for a whole word, so that the fuzzer finds the grammar quickly.
WORDS = [*MARKERS, "assistant", "analysis", "commentary", "final", " to=functions.tides", "json", "```", FINAL, CALL]
WORDS += ["<think>", "</think>", "user", "x" * 100, "潮"]
HISTORY = [
    {"role": "assistant", "content": THINK + CALL + "{}", "reasoning": "a"},
    {"role": "tool", "name": "t", "content": "x"},
]
ITEMS = [message_item(THINK)[0], reasoning_item("a")[0], call_item("tides", "{}")[0]]
NATIVE = [wire for wire in APIS if wire.native]
OLLAMAS_HISTORY = [
    {"role": "system", "content": "a"},
    {"role": "user", "content": "a", "images": ["a"]},
    {"role": "assistant", "thinking": "a", "tool_calls": [{"function": {"name": "tides", "arguments": {}}}]},
    {"role": "tool", "tool_name": "tides", "content": "x"},
]
AS_OLLAMAS_CLIENT = {"model": "m", "messages": OLLAMAS_HISTORY, "tools": tools("tides"), "options": {"stop": ["a"]}}
OLLAMAS_CALL = {"tool_calls": [{"id": "a", "function": {"index": 0, "name": "tides", "arguments": {"a": 1}}}]}
AS_CODEX = {
    "model": "m",
    "previous_response_id": None,
    "input": [
        *ITEMS,
        {"type": "custom_tool_call", "call_id": "a", "name": "p", "input": "x"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image"}]},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "description": "d", "tools": [{"type": "function", "name": "tides"}]},
        {"type": "custom", "name": "p", "format": {"syntax": "lark", "definition": "a"}},
        {"type": "web_search"},
    ],
    "tool_choice": {"type": "custom", "name": "p"},
    "text": {"verbosity": "low", "format": {"type": "json_schema", "name": "n", "schema": {}}},
    "reasoning": {"effort": "low"},
}
USES = [{"type": "thinking", "thinking": "a"}, {"type": "tool_use", "id": "a", "name": "tides", "input": {}}]
AS_CLAUDE = {
    "model": "m",
    "max_tokens": 9,
    "system": [{"type": "text", "text": "a"}],
    "messages": [
        {"role": "assistant", "content": USES},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "image"}]}]},
    ],
    "tools": [{"name": "tides", "input_schema": {}}],
    "tool_choice": {"type": "tool", "name": "tides"},
    "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": {}}},
    "thinking": {"type": "enabled", "budget_tokens": 9},
}
SEEDS = {
    "responses": [json.dumps(AS_CODEX | {"stream": stream}).encode() for stream in (True, False)],
    "messages": [json.dumps(AS_CLAUDE | {"stream": stream}).encode() for stream in (True, False)],
    "ollama": [json.dumps(AS_OLLAMAS_CLIENT | {"stream": stream}).encode() for stream in (True, False)],
    "ndjson": [
        b"".join(chat_lines({"thinking": "a"}, "b", "c", "d<", OLLAMAS_CALL)),
        b"".join(generated(f"{THINK}{FINAL}a b c<|end|>{CALL}{{}}")),
    ],
    "sse": [
        b"".join(
            stream({"reasoning": "a"}, "b", "c", "d<", call_delta("{", "tides"), call_delta("}"), used=usage(1, 2))
        ),
        b"".join(
            response_stream(reasoning_item("a", "b", "c"), message_item(FINAL, "b"), call_item("tides", "{", "}"))
        ),
    ],
    "parser": [(THINK + FINAL + "a `b`").encode(), b"analysisA.assistantfinalB"],
    "request": [json.dumps(request_with({"messages": HISTORY, "input": ITEMS, "tools": tools("tides")})).encode()],
}


def ending_of(reply, route, events, **request):
    response = Response(reply, UpstreamRequest(route, made=frozenset([Change.STREAM]), **request), None)
    kind = NDJSON if response.request.gets_ndjson else SSE
    response.read({"type": "http.response.start", "status": 200, "headers": [(b"content-type", kind)]})
    response.read({"type": "http.response.body", "body": events})
    response.conclude(None)
    return response.ending


def sse(data):
    """Any cut gives the same events, and no stream makes a reply raise or end without an ending."""
    whole, framer, size = Framer(1 << 20).feed(data), Framer(1 << 20), len(data) % 13 + 1
    cut = [event for at in range(0, len(data), size) for event in framer.feed(data[at : at + size])]
    assert [d for d in map(data_of, cut) if d] == [d for d in map(data_of, whole) if d]
    for wire in (chat.API, chat.INVOCATIONS, responses.API):
        parts = Parts(wire.name, wire.native.sources, FILTERS, wire.native.sink_for({}), OnEmpty.ERROR, False)
        options = replace(OPTIONS, excludes_reasoning=len(data) % 5 == 0)
        reply = Reply(parts, Setup(options, SETTINGS, Model(), set(), {}, Usage()))
        rest, final = reply.end_choices(ending_of(reply, wire.native.request.route, data))
        ending = rest + reply.end_response(final)
        last = [d for d in map(data_of, Framer(1 << 30).feed(ending + b"\n")) if d][-1]
        assert is_done(last) or load_object(last)["type"].startswith("response.")


def ndjson(data):
    """The same for Ollama's two routes. Every line that a client gets is JSON, wherever it ends lines."""
    whole, framer, size = LineFramer(1 << 20).feed(data), LineFramer(1 << 20), len(data) % 13 + 1
    assert [line for at in range(0, len(data), size) for line in framer.feed(data[at : at + size])] == whole
    native = ollama.API.native
    options = replace(OPTIONS, tools=OPTIONS.tools._replace(needs_objects=True))
    for route in native.sources:
        vocabulary = Numbering().vocabulary
        parts = Parts("ollama", native.sources, FILTERS, native.sink_for({}), OnEmpty.ERROR, False)
        reply = Reply(parts, Setup(options, SETTINGS, Model(ENGINES["ollama"]), set(), {}, Usage(), None, vocabulary))
        request = {"vocabulary": vocabulary, "is_our_choice": bool(len(data) % 2)} if route == OLLAMA_GENERATE else {}
        rest, final = reply.end_choices(ending_of(reply, route, data, **request))
        *_, last = map(load_object, lines_in(rest + reply.end_response(final)))
        assert last.get("done") or last["error"]


def parser(data):
    """Any cut gives the same turn, but for text with no opening header, whose start may have gone out as the answer."""
    text = "".join(chr(byte) if byte < 128 else WORDS[byte % len(WORDS)] for byte in data)
    size, finish = len(data) % 7 + 1, ("stop", "length", None)[len(data) % 3]
    pieces = [text[at : at + size] for at in range(0, len(text), size)]
    is_raw = len(data) % 2
    has_late_header = ("<|start|>assistant" in text or "<|channel|>" in text) and not opens_with_header(text)
    has_stripped_one = "assistantfinal" in text and spelling_of(text) == "plain" and not opens_with_header(text)
    may_be_headless = not is_raw and (has_late_header or has_stripped_one)
    try:
        cut, whole = (corpus.read(each, finish, raw=is_raw) for each in (pieces, [text]))
        assert cut == whole or may_be_headless
    except OwnFailure as refusal:
        assert "max_calls" in str(refusal)


def request(data):
    """Cleaning raises nothing but a refusal, never touches the text of another role, and changes only a copy."""

    def others(asked):
        messages = asked["messages"] if isinstance(asked.get("messages"), list) else []
        entries = [entry for entry in messages if isinstance(entry, dict)]
        # Ollama takes a role in any case.
        return dumps([entry.get("content") for entry in entries if str(entry.get("role")).lower() != "assistant"])

    try:
        if asked := load_object(data):
            before = dumps(asked)
            for format in (wire.native.request for wire in NATIVE):
                options, model = format.options(asked), Model(ENGINES["sglang"])
                ways = Routing(options, SETTINGS, model.engine, frozenset(), has_library=False)
                plan = Plan(data, format, options, SETTINGS, model, None, ways, None)
                assert others(load_object(plan.first(plan.read(asked)).take_body())) == others(asked)
            assert dumps(asked) == before
    except OwnFailure:
        pass


def bridged(wire, data):
    """A request is translated or refused by name, and what is translated can be answered."""
    engine = ENGINES["sglang" if len(data) % 2 else "vllm"]
    try:
        asked = load_object(data) or {}
        before = dumps(asked)
        recalled = dict.fromkeys(wire.bridge.references(asked, {})) if len(data) % 3 else None
        translation = wire.bridge.translate(asked, Context(engine, recalled))
    except (OwnFailure, NeedsRoute):
        return
    options = translation.added_to(chat.NATIVE.request.options(load_object(dumps(translation.chat))))
    parts = Parts(wire.name, chat.NATIVE.sources, FILTERS, translation.sink, OnEmpty.ERROR, True)
    reply = Reply(parts, Setup(options, SETTINGS, Model(), set(), {}, Usage(), Notes("")))
    _, final = reply.end_choices(ending_of(reply, chat.API.route, SEEDS["sse"][0]))
    assert reply.end_response(final)
    assert dumps(asked) == before


TARGETS = {"sse": sse, "ndjson": ndjson, "parser": parser, "request": request}
TARGETS |= {wire.name: partial(bridged, wire) for wire in (responses.API, messages.API, ollama.API)}
