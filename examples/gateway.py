"""A FastAPI gateway that calls an engine with OpenAI's SDK, and streams the repaired reply on.

Run it: ENGINE_URL=http://127.0.0.1:8000/v1 uvicorn examples.gateway:app --port 8080
"""

import json
import os

import openai
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from sse_starlette import EventSourceResponse

from harmony_sse import AsyncHarmonyTransport

engine = openai.AsyncOpenAI(
    base_url=os.environ.get("ENGINE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("ENGINE_KEY", "none"),
    http_client=openai.DefaultAsyncHttpxClient(transport=AsyncHarmonyTransport()),  # the one line
    max_retries=0,  # a failed turn has been tried again already
)
app = FastAPI()


@app.post("/v1/chat/completions")
async def chat(request: Request):
    fields = await request.json()
    named = {name: fields.pop(name, None) for name in ("model", "messages", "stream")}
    try:
        reply = await engine.chat.completions.create(**named, extra_body=fields)
    except openai.APIError as error:
        return JSONResponse(body_of(error), getattr(error, "status_code", 502))
    return EventSourceResponse(events(reply)) if named["stream"] else JSONResponse(reply.to_dict())


async def events(chunks):
    async with chunks:
        try:
            async for chunk in chunks:
                yield chunk.to_json(indent=None)
        except openai.APIError as error:
            yield json.dumps(body_of(error))
    yield "[DONE]"


def body_of(error):
    return {"error": error.body if isinstance(error.body, dict) else {"message": error.message}}
