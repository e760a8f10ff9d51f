"""An upstream over a socket, for the proxy's tests. The user's message, or the path, says what it does."""

import anyio
from starlette.applications import Starlette
from starlette.responses import JSONResponse, RedirectResponse, StreamingResponse
from starlette.routing import Route

from tests.support.harness import CALL, FINAL, THINK, chunk, message, stream

METHODS = ["GET", "POST", "PUT", "OPTIONS"]


def build(log):
    """`log` gets each chat request, "sent" for each megabyte of /flood, and "stopped" for each that was ended."""

    async def events(packets, pause=0.0, then_die=False):
        try:
            for packet in packets:
                yield packet
                await anyio.sleep(pause)
        finally:
            log.append("stopped")
        if then_die:
            raise RuntimeError

    async def chat(request):
        asked = await request.json()
        log.append({**asked, "authorization": request.headers.get("authorization")})
        said = asked["messages"][-1]["content"]
        if said.isdigit():
            return JSONResponse({"error": {"message": f"refused with {said}"}}, int(said))
        if said == "hang":
            await request.receive()
            log.append("stopped")
        if not asked.get("stream"):
            reply = message(content=THINK + (CALL + "{}" if said == "call" else FINAL + said)).content
            reply["choices"][0] |= {
                "stop_reason": 200012,
                "logprobs": {"content": [{"token": "a", "logprob": -1.5, "bytes": None}]},
            }
            return JSONResponse(reply)
        plays = {
            "slow": events(stream(FINAL, *"0123456789"), 0.1),
            "endless": events(stream(FINAL, *["a"] * 600), 0.1),
            "die": events(stream(FINAL, *"0123456789", finish=None), then_die=True),
        }
        return StreamingResponse(plays.get(said) or events(stream(THINK, FINAL, said)), media_type="text/event-stream")

    async def completions(request):
        log.append(await request.json())
        scores = {"tokens": ["x"], "token_logprobs": [-2.0], "text_offset": [0], "top_logprobs": [None]}
        prompt = [None, {"7": {"logprob": -0.5, "rank": 1, "decoded_token": "b"}}]
        return JSONResponse({"choices": [{"index": 0, "text": THINK, "logprobs": scores, "prompt_logprobs": prompt}]})

    async def flood(request):
        def megabytes():
            for _ in range(300):
                log.append("sent")
                yield chunk({"content": "x" * 10**6})

        return StreamingResponse(megabytes())

    async def redirect(request):
        response = RedirectResponse("/elsewhere")
        response.set_cookie("session", "first-user")
        return response

    async def echo(request):
        seen = {
            "path": request.scope["raw_path"].decode(),
            "query": request.url.query,
            "size": len(await request.body()),
        }
        return JSONResponse(
            seen | {"headers": dict(request.headers), "port": request.client.port}, headers={"keep-alive": "1"}
        )

    routes = {"/v1/chat/completions": chat, "/v1/completions": completions, "/flood": flood, "/redirect": redirect}
    return Starlette(
        routes=[Route(path, route, methods=METHODS) for path, route in (routes | {"/{rest:path}": echo}).items()]
    )
