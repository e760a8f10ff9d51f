"""A scripted ASGI upstream, and a strict client for the middleware around it."""

import contextlib
import functools
import json
import os
import re
from dataclasses import dataclass, field

import anyio

from harmony_sse import HarmonyMiddleware
from harmony_sse.upstream.host import Forwarder
from tests.conformance import check
from tests.support.vocabulary import FOLDER

os.environ["TIKTOKEN_ENCODINGS_BASE"] = str(FOLDER)  # never a download

HarmonyError = check.HarmonyError
MODEL = "gpt-oss"
CHAT, RESPONSES = "/v1/chat/completions", "/v1/responses"
DONE = b"data: [DONE]\n\n"
SSE, JSON, NDJSON = b"text/event-stream", b"application/json", b"application/x-ndjson"
ENVELOPE = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": MODEL}
HEADER_ERROR = 'unexpected tokens remaining in message header: Some("to=functions.tides")'

THINK = "<|channel|>analysis<|message|>Think.<|end|>"
FINAL = "<|start|>assistant<|channel|>final<|message|>"
PREAMBLE = "<|start|>assistant<|channel|>commentary<|message|>"
CALL = "<|start|>assistant<|channel|>commentary to=functions.tides <|constrain|>json<|message|>"


@functools.cache
def encoding():
    import openai_harmony

    return openai_harmony.load_harmony_encoding("HarmonyGptOss")


def tokens(text):
    return encoding().encode(text, allowed_special="all")


def plain_tokens(text):
    return encoding().encode(text, disallowed_special=())


def tools(*names):
    return [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in names]


def event(payload):
    return b"data: %b\n\n" % json.dumps(payload, separators=(",", ":")).encode()


def chunk(delta, finish=None, top=None, **choice):
    return event(
        {**ENVELOPE, "choices": [{"index": 0, "delta": delta, "finish_reason": finish, **choice}], **(top or {})}
    )


def usage(prompt, generated):
    return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}


def stream(*deltas, finish="stop", used=None):
    """The packets of a whole chat stream. A string is content."""
    packets = [chunk({"role": "assistant"}), *(chunk({"content": d} if isinstance(d, str) else d) for d in deltas)]
    if finish is None:
        return packets
    return [*packets, chunk({}, finish), *([event({**ENVELOPE, "choices": [], "usage": used})] if used else []), DONE]


def message(finish="stop", used=None, **fields):
    choice = {"index": 0, "message": {"role": "assistant", "content": None, **fields}, "finish_reason": finish}
    return Body({**ENVELOPE, "object": "chat.completion", "choices": [choice], "usage": used or usage(5, 7)})


def call_delta(arguments, name=None, index=0, id=None):
    head = {"id": id or f"call_{index}", "type": "function"} if name else {"id": id} if id else {}
    return {
        "tool_calls": [
            {"index": index, **head, "function": {**({"name": name} if name else {}), "arguments": arguments}}
        ]
    }


def comparable(calls):
    """Engines respace JSON arguments, so they are compared by value where they have one."""
    calls = [dict(call) for call in calls]
    for call in calls:
        with contextlib.suppress(ValueError):
            call["arguments"] = json.loads(call["arguments"])
    return calls


def error_event(text):
    return event({"error": {"message": text, "type": "InternalServerError", "code": 500}})


@dataclass
class Body:
    """A response that is not an event stream, or one with unusual headers."""

    content: object  # JSON, bytes, or a list of packets
    status: int = 200
    kind: bytes = JSON
    headers: tuple = ()


def prompt_for(request):
    """By a template that, as gpt-oss's own, drops the reasoning."""
    messages = [{"content": "", **entry} for entry in request["messages"]]
    roles = {"tool": "functions.tool to=assistant"}
    parts = [f"<|start|>{roles.get(m['role'], m['role'])}<|message|>{m['content']}<|end|>" for m in messages]
    return tokens("".join(parts) + "<|start|>assistant")


def is_question(path, body):
    """Whether a request asks for nothing but its prompt."""
    if path.endswith(("/tokenize", "/apply-template")) or b'"_debug_render_only":true' in body:
        return True
    asks_for_prompt = re.search(rb"return_token_ids|annotations|return_input_ids", body)
    return b'"messages"' in body and asks_for_prompt and re.search(rb'"max_tokens":1\b', body)


def shown_prompt(path, request):
    """In the way that the request asks for."""
    ids = prompt_for(request)
    if path.endswith("/apply-template"):
        return Body({"prompt": encoding().decode(ids)})
    if request.get("_debug_render_only"):
        assert request["stream"] is False
        return Body({"_debug_info": {"rendered_template": encoding().decode(ids)}})
    if path.endswith("/tokenize"):
        return (
            Body({"object": "error", "message": "no streaming"}, 501)
            if request.get("stream")
            else Body({"tokens": ids})
        )
    assert request["stream"] is True
    assert request["max_tokens"] == 1
    first, *rest = stream(finish="length")
    if "token_ids" in request.get("nvext", {}).get("annotations", ()):
        return [b'event: token_ids\n: "%b"\n\n' % json.dumps(ids).encode(), first, *rest]
    if request.get("return_input_ids_in_sglext"):
        return [first, rest[0], event({**ENVELOPE, "choices": [], "sglext": {"input_ids": ids}}), DONE]
    return [
        chunk({"role": "assistant"}, None, {"prompt_token_ids": ids if request["return_token_ids"] else None}),
        *rest,
    ]


@dataclass
class Upstream:
    """Plays one script a request. In a list of packets an exception is raised, and a function is awaited."""

    scripts: list
    owner: object = None  # of the model in /v1/models, or the cards there, or the whole answer; None for a 404
    requests: list = field(default_factory=list)
    bodies: list = field(default_factory=list)
    scopes: list = field(default_factory=list)
    questions: list = field(default_factory=list)  # requests for nothing but the prompt, which take no script
    shows_prompt: object = True  # or the script that answers them
    context: int = 131072  # that Ollama's /api/ps gives
    sent: bytes = b""
    running: int = 0

    async def __call__(self, scope, receive, send):
        if scope["path"] == "/api/ps":
            loaded = {"name": "gpt-oss:latest", "details": {"family": "gptoss"}, "context_length": self.context}
            return await self.play(Body({"models": [loaded]}), send)
        if scope["method"] == "GET":
            if isinstance(self.owner, Body):
                return await self.play(self.owner, send)
            card = {"id": MODEL, "owned_by": self.owner, "max_model_len": 4096}
            listing = {"data": self.owner if isinstance(self.owner, list) else [card]}
            return await self.play(Body(listing) if self.owner else Body({}, 404), send)
        body, more = b"", True
        while more:
            part = await receive()
            body, more = body + part.get("body", b""), part.get("more_body")
        if is_question(scope["path"], body):
            self.questions.append(json.loads(body))
            shown = shown_prompt(scope["path"], self.questions[-1]) if self.shows_prompt is True else self.shows_prompt
            return await self.play(shown(self.questions[-1]) if callable(shown) else shown, send)
        self.bodies.append(body)
        self.scopes.append(scope)
        try:
            self.requests.append(json.loads(body))
        except (ValueError, RecursionError):
            self.requests.append(None)
        script = self.scripts.pop(0) if self.scripts else Body({"error": {"message": "busy"}}, 503)
        self.sent, self.running = b"", self.running + 1
        try:
            await self.play(script(self.requests[-1]) if callable(script) else script, send)
        finally:
            self.running -= 1

    @property
    def paths(self):
        return [scope["path"].removeprefix("/v1/") for scope in self.scopes]

    async def play(self, script, send):
        if isinstance(script, Exception):
            raise script
        script = script if isinstance(script, Body) else Body(script, kind=SSE)
        packets, headers = script.content, [(b"content-type", script.kind), *script.headers]
        if not isinstance(packets, list):
            packets = [packets if isinstance(packets, bytes) else json.dumps(packets).encode()]
            headers.append((b"content-length", b"%d" % len(packets[0])))
        await send({"type": "http.response.start", "status": script.status, "headers": headers})
        for packet in packets:
            if isinstance(packet, Exception):
                raise packet
            if callable(packet):
                await packet()
            else:
                self.sent += packet
                await send({"type": "http.response.body", "body": packet, "more_body": True})
                await anyio.lowlevel.checkpoint()
        await send({"type": "http.response.body", "body": b""})


class Proxied(Upstream, Forwarder):
    """The same, as the proxy reaches it."""


@dataclass
class Result:
    status: int = 0
    header_list: list = field(default_factory=list)
    packets: list = field(default_factory=list)
    ended: bool = False
    raised: Exception | None = None
    upstream: Upstream | None = None
    reports: list = field(default_factory=list)

    @property
    def headers(self):
        return dict(self.header_list)

    @property
    def body(self):
        return b"".join(self.packets)

    @property
    def json(self):
        return json.loads(self.body)

    @property
    def events(self):
        return [json.loads(data) for data in check.data_events(self.body) if data != "[DONE]"]

    @property
    def turn(self):
        """Assembled by the conformance client, which insists on the accepted shape."""
        assert self.ended
        streamed = self.headers[b"content-type"].startswith(SSE)
        return check.assemble_stream(self.body) if streamed else check.assemble_json(self.body)

    @property
    def brief(self):
        turn = self.turn
        calls = [(call["name"], call["arguments"]) for call in turn["tool_calls"]]
        return turn["reasoning"], turn["content"], calls, turn["finish_reason"]

    @property
    def error(self):
        streamed = self.headers[b"content-type"].startswith(SSE)
        return (self.events[-1] if streamed else self.json)["error"]["message"]

    @property
    def repairs(self):
        return {repair.value for report in self.reports for repair in report.repairs}


async def post(app, request, path=CHAT, headers=(), leave_after=None, result=None):
    """Call an app as a server would. The client leaves once it has `leave_after` packets."""
    body = request if isinstance(request, bytes) else json.dumps(request).encode()
    inbox, over, result = [{"type": "http.request", "body": body}], anyio.Event(), result or Result()

    async def receive():
        if inbox:
            return inbox.pop()
        await over.wait()
        return {"type": "http.disconnect"}

    async def send(part):
        assert not result.ended, "sent after the end"
        if part["type"] == "http.response.start":
            assert not result.status, "started twice"
            result.status, result.header_list = part["status"], list(part["headers"])
        elif not over.is_set():
            assert result.status, "a body before the start"
            result.packets += [part["body"]] if part.get("body") else []
            result.ended = not part.get("more_body")
        if result.ended or len(result.packets) == leave_after:
            over.set()

    sent = [(b"content-type", JSON), (b"content-length", b"%d" % len(body)), *headers]
    scope = {"type": "http", "asgi": {"spec_version": "2.3"}, "method": "POST", "path": path, "raw_path": path.encode()}
    with anyio.fail_after(60):
        try:
            await app({**scope, "headers": sent, "query_string": b"", "root_path": ""}, receive, send)
        except Exception as error:
            result.raised = error
    if result.ended and b"content-length" in result.headers:
        assert int(result.headers[b"content-length"]) == len(result.body)
    return result


def request_with(fields=None):
    return {"model": MODEL, "messages": [{"role": "user", "content": "Go."}], "stream": True, **(fields or {})}


def run(*scripts, request=None, owner=None, backend="asyncio", path=CHAT, headers=(), leave_after=None, **settings):
    """One request through a new middleware in front of these scripts, of which the first is for the chat route."""
    result = Result(upstream=Proxied(list(scripts), owner))
    on_chat = {"source": "chat"} if owner in ("sglang", "tensorrt_llm", "llamacpp", "library") else {}
    app = HarmonyMiddleware(result.upstream, **{"on_repair": result.reports.append, **on_chat, **settings})
    request = request if isinstance(request, bytes) else request_with(request)
    return anyio.run(post, app, request, path, headers, leave_after, result, backend=backend)


class Server:
    """One middleware for several requests, in front of a proxied upstream."""

    def __init__(self, *scripts, owner, **settings):
        self.upstream, self.reports = Proxied(list(scripts), owner), []
        self.app = HarmonyMiddleware(self.upstream, on_repair=self.reports.append, **settings)

    def ask(self, fields=None, path=CHAT, headers=()):
        self.reports.clear()
        result = Result(upstream=self.upstream, reports=self.reports)
        return anyio.run(post, self.app, request_with(fields), path, headers, None, result)
