"""`harmony-sse demo`: each scene over a real socket, without and with the middleware."""

from __future__ import annotations

import contextlib
import http.client
import json
import socket
import threading
from collections import deque
from dataclasses import replace

import uvicorn
from rich.console import Console

from ..repairs import Report
from .demo_engine import MODEL, SCENES, TOOLS, build
from .display import Seen, assemble, comparison

_MAX_SHOWN = 65  # characters of reasoning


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
