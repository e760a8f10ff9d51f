"""`harmony-sse demo`: an engine that plays scripted output, over a real socket, without and with the middleware."""

from __future__ import annotations

import contextlib
import http.client
import json
import re
import socket
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

import anyio
import uvicorn
from rich.console import Console
from sse_starlette import EventSourceResponse
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.types import Receive, Scope, Send

from ..base.codec import Json, as_objects, as_text, load_object
from ..engines import Tap, engine_with
from ..harmony.markers import ID_OF
from ..harmony.read.tokens import NO_TEXT, Vocabulary
from ..middleware import HarmonyMiddleware
from ..repairs import Report
from ..request.prompt import Library
from ..settings import Settings
from .display import Seen, assemble, comparison

MODEL = "gpt-oss-20b"
TOOLS = [{"type": "function", "function": {"name": "tide_times", "parameters": {"type": "object"}}}]
_CALL = "<|channel|>commentary to=functions.tide_times <|constrain|>json<|message|>" + '{"port":"Brest"}<|call|>'
_MAX_SHOWN = 65  # characters of reasoning


class HarmonyError(RuntimeError):
    """Stands in for the Harmony library's, which the demo does without."""


@dataclass(frozen=True)
class Script:
    reasoning: str = ""
    content: str = ""
    raises: str = ""
    wrote: str = ""  # what the model wrote, for an engine that sends token ids
    finish: str = "stop"


@dataclass(frozen=True)
class Scene:
    title: str
    scripts: tuple[Script, ...]  # a second one is what a retry gets
    tool_choice: str = "auto"


SCENES = {
    "raw": Scene(
        "Raw <|channel|> text that runs on past its end",
        (
            Script(
                content="<|channel|>analysis<|message|>Twelve twelves.<|end|><|start|>assistant<|channel|>final"
                "<|message|>It is 144.<|return|><|start|>user<|message|>Thanks!"
            ),
        ),
    ),
    "empty": Scene("Reasoning with no content", (Script("Twelve twelves."), Script("That is a gross.", "It is 144."))),
    "error": Scene(
        "A duplicated to= raises HarmonyError mid-stream",
        (
            Script(
                "Look it up.", raises='unexpected tokens remaining in message header: Some("to=functions.tide_times")'
            ),
            Script(content=_CALL),
        ),
    ),
    "lost": Scene(
        "The engine drops a call, and its token ids bring it back",
        (Script("Look it up.", wrote=f"<|channel|>analysis<|message|>Look it up.<|end|>{_CALL}"),),
    ),
    "loop": Scene(
        "Reasoning that loops until the budget is spent",
        (
            Script("Twelve twelves. " + "Wait, let me check that. " * 1600, finish="length"),
            Script(content="It is 144."),
        ),
    ),
    "contract": Scene(
        'Prose, where tool_choice is "required"',
        (Script("Brest, then.", "The tide is high."), Script(content=_CALL)),
        tool_choice="required",
    ),
    "healthy": Scene("A healthy stream, unchanged", (Script("Twelve twelves.", "It is 144."),)),
}


def build(on_repair: Callable[[Report], object]) -> Starlette:
    """The engine under /bare/v1, and the same engine behind the middleware under /v1."""
    engine = Starlette(routes=[Route("/chat/completions", _chat, methods=["POST"]), Route("/models", _models)])
    repaired = _Offline(engine, Settings(engine=engine_with(Tap.TOKEN_IDS).name, resume=False, on_repair=on_repair))

    async def with_attempts(scope: Scope, receive: Receive, send: Send) -> None:
        await repaired({**scope, "attempts": []}, receive, send)

    return Starlette(routes=[Mount("/bare/v1", engine), Mount("/v1", with_attempts)])


class _Offline(HarmonyMiddleware):
    @staticmethod
    def _load_library() -> Library:
        """One token a byte, which keeps the tap offline."""
        single_bytes = {token: bytes([token]) for token in range(256)}
        return Library(None, Vocabulary(single_bytes | dict.fromkeys(ID_OF.values(), NO_TEXT), _encode))


def _words(text: str) -> list[str]:
    return re.findall(r"<\|\w+\|>| ?\w+|.", text, re.DOTALL)


def _encode(text: str) -> list[int]:
    tokens = []
    for word in _words(text):
        if word in ID_OF:
            tokens.append(ID_OF[word])
        else:
            tokens.extend(word.encode())
    return tokens


async def _models(request: Request) -> Response:
    model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "demo"}
    return JSONResponse({"object": "list", "data": [model]})


async def _chat(request: Request) -> Response:
    body = load_object(await request.body()) or {}
    scene = _scene_named_in(body)
    attempts = request.scope.get("attempts", [])
    script = scene.scripts[min(len(attempts), len(scene.scripts) - 1)]
    attempts.append(script)
    ids = {"token_ids": _encode(script.wrote)} if script.wrote and body.get("return_token_ids") else {}
    if body.get("stream"):
        return EventSourceResponse(_stream(script, ids))
    if script.raises:
        raise HarmonyError(script.raises)
    message = {"role": "assistant", "reasoning": script.reasoning or None, "content": script.content or None}
    return JSONResponse(_envelope("chat.completion", {"message": message, "finish_reason": script.finish, **ids}))


def _scene_named_in(body: Json) -> Scene:
    messages = as_objects(body.get("messages"))
    last_message = as_text(messages[-1].get("content")) if messages else ""
    for name, scene in SCENES.items():
        if name in last_message.lower():
            return scene
    return SCENES["raw"]


async def _stream(script: Script, ids: Json) -> AsyncIterator[str]:
    deltas = [{"role": "assistant"}]
    deltas += [{"reasoning": word} for word in _words(script.reasoning)]
    deltas += [{"content": word} for word in _words(script.content)]
    for delta in deltas:
        yield json.dumps(_envelope("chat.completion.chunk", {"delta": delta, "finish_reason": None, **ids}))
        ids = {}
        await anyio.sleep(0.005 if len(deltas) < 100 else 0)
    if script.raises:
        raise HarmonyError(script.raises)
    yield json.dumps(_envelope("chat.completion.chunk", {"delta": {}, "finish_reason": script.finish}))
    yield "[DONE]"


def _envelope(kind: str, choice: Json) -> Json:
    return {"id": "chatcmpl-demo", "object": kind, "created": 1, "model": MODEL, "choices": [{"index": 0, **choice}]}


def run(serve: bool, port: int, console: Console | None = None) -> None:
    console = console or Console()
    reports = deque[Report](maxlen=1)
    listener = socket.create_server(("127.0.0.1", port))
    port = listener.getsockname()[1]
    # The scripted HarmonyError would fill the screen with a traceback.
    config = uvicorn.Config(build(reports.append), log_level="critical", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        console.print("What a client receives from an engine that plays scripted gpt-oss output:\n")
        for name, scene in SCENES.items():
            reports.clear()
            before = _ask(port, "/bare/v1", name)
            after = _ask(port, "/v1", name)
            repairs = reports[0].repairs if reports else ()
            console.print(comparison(scene.title, _shortened(before), _shortened(after), repairs), "")
        if serve:
            console.print(_invitation(port), markup=False, soft_wrap=True)
            with contextlib.suppress(KeyboardInterrupt):
                thread.join()
    finally:
        server.should_exit = True
        thread.join()


def _shortened(seen: Seen) -> Seen:
    size = len(seen.reasoning)
    if size <= _MAX_SHOWN:
        return seen
    return replace(seen, reasoning=f"{seen.reasoning[:_MAX_SHOWN]}… ({size:,} characters)")


def _ask(port: int, prefix: str, scene: str) -> Seen:
    request = {"model": MODEL, "stream": True, "tools": TOOLS, "messages": [{"role": "user", "content": scene}]}
    request["tool_choice"] = SCENES[scene].tool_choice
    headers = {"content-type": "application/json"}
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("POST", f"{prefix}/chat/completions", json.dumps(request), headers)
        try:
            return assemble(connection.getresponse().read())
        except http.client.IncompleteRead as cut:
            return replace(assemble(cut.partial), error="the connection was cut")


def _invitation(port: int) -> str:
    request = {"model": MODEL, "stream": True, "messages": [{"role": "user", "content": "raw"}]}
    return (
        f"Serving http://127.0.0.1:{port}/v1 (repaired) and /bare/v1 (as it was). Ctrl-C stops it.\n"
        f"The user's message picks the scene: {', '.join(SCENES)}. Offer a tool to get calls.\n\n"
        f"  curl -N http://127.0.0.1:{port}/v1/chat/completions -d '{json.dumps(request)}'"
    )
