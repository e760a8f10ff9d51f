"""A strict client for the Messages API, by the Anthropic SDK's own types."""

import json

from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from pydantic import TypeAdapter

from tests.support.harness import run

MESSAGES = "/v1/messages"
TIDES = {"name": "tides", "description": "Tide times.", "input_schema": {"type": "object"}}
EVENT = TypeAdapter(RawMessageStreamEvent)
DELTA_KEYS = {"text": "text", "thinking": "thinking", "signature": "signature", "input_json": "partial_json"}


def ask(*scripts, streamed=True, request=None, path=MESSAGES, **options):
    request = {"max_tokens": 1000, "tools": [TIDES], "stream": streamed, **(request or {})}
    return run(*scripts, path=path, request=request, **options)


def events_in(body):
    events = []
    for block in filter(None, body.decode().split("\n\n")):
        name, data = block.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return [event for event in events if event["type"] != "ping"]


def _add_block_event(blocks, event):
    if event["type"] == "content_block_start":
        assert event["index"] == len(blocks)
        assert not any(block.get("open") for block in blocks)
        blocks.append({**event["content_block"], "open": True})
        return
    block = blocks[-1]
    assert event["index"] == len(blocks) - 1
    assert block["open"] is True
    if event["type"] == "content_block_delta":
        key = DELTA_KEYS[event["delta"]["type"].removesuffix("_delta")]
        block[key] = block.get(key, "") + event["delta"][key]
    else:
        del block["open"]
        if block["type"] == "tool_use":
            block["input"] = json.loads(block.pop("partial_json"))


def message_in(result):
    """The whole message. After an error, its blocks so far and that error."""
    assert result.ended
    if result.body.startswith(b"{"):
        (Message if result.status == 200 else ErrorResponse).model_validate(result.json)
        return {"content": [], "stop_reason": "error", **result.json}
    *events, last = events_in(result.body)
    message = {"content": [], "stop_reason": None}
    for at, event in enumerate(events):
        EVENT.validate_python(event)
        assert (event["type"] == "message_start") == (at == 0)
        if at == 0:
            message = event["message"]
        elif event["type"] == "message_delta":
            message |= event["delta"] | {"usage": event["usage"]}
        else:
            _add_block_event(message["content"], event)
    if last["type"] == "error":
        ErrorResponse.model_validate(last)
        return message | last | {"stop_reason": "error"}
    assert events[-1]["type"] == "message_delta"
    assert last == {"type": "message_stop"}
    assert not any(block.get("open") for block in message["content"])
    Message.model_validate(message)
    return message


def brief(result):
    """(thinking, text, calls, stop reason)"""
    message = message_in(result)
    thinking, text = ("".join(block.get(key, "") for block in message["content"]) for key in ("thinking", "text"))
    calls = [(block["name"], block["input"]) for block in message["content"] if block["type"] == "tool_use"]
    return thinking, text, calls, message["stop_reason"]
