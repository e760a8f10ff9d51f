"""Scripted Responses streams, and a strict client for them."""

import json

from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.harness import MODEL, RESPONSES, Body, run

TIDES = {"type": "function", "name": "tides", "parameters": {"type": "object"}}
EVENT = TypeAdapter(ResponseStreamEvent)
BLANK = {"id": "resp_1", "object": "response", "created_at": 1, "model": MODEL, "status": "in_progress", "output": []}
BLANK |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
USAGE = {"input_tokens": 5, "output_tokens": 7, "total_tokens": 12, "output_tokens_details": {"reasoning_tokens": 1}}
USAGE["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}


def reasoning_item(*deltas):
    content = [{"type": "reasoning_text", "text": "".join(deltas)}]
    return {"type": "reasoning", "summary": [], "content": content}, "reasoning_text", deltas


def message_item(*deltas, **fields):
    content = [{"type": "output_text", "text": "".join(deltas), "annotations": []}]
    return {"type": "message", "role": "assistant", "content": content, **fields}, "output_text", deltas


def call_item(name, *deltas, **fields):
    item = {"type": "function_call", "name": name, "call_id": f"call_{len(name)}", "arguments": "".join(deltas)}
    return item | fields, "function_call_arguments", deltas


def finished(items, status, id):
    output = [{"id": f"{id}_{at}", "status": "completed", **item} for at, (item, _, _) in enumerate(items)]
    return {**BLANK, "id": id, "status": status, "output": output, "usage": USAGE}


def response_body(*items, status="completed", id="resp_1"):
    return Body(finished(items, status, id))


def response_stream(*items, status="completed", id="resp_1", number_first=False):
    final = finished(items, status, id)
    events = [(kind, {"response": {**BLANK, "id": id}}) for kind in ("created", "in_progress")]
    for at, (item, (_, kind, deltas)) in enumerate(zip(final["output"], items, strict=True)):
        part = next(iter(item.get("content", ())), None)
        place = {"item_id": item["id"], "output_index": at} | ({"content_index": 0} if part else {})
        extra = {"logprobs": []} if kind == "output_text" else {}
        empty = {"content": []} if part else {"arguments": ""} if kind else {}
        events.append(("output_item.added", {"output_index": at, "item": {**item, **empty, "status": "in_progress"}}))
        events += [("content_part.added", {**place, "part": {**part, "text": ""}})] if part else []
        events += [(f"{kind}.delta", {**place, "delta": delta, **extra}) for delta in deltas]
        if part:
            events.append((f"{kind}.done", {**place, "text": part["text"], **extra}))
            events.append(("content_part.done", {**place, "part": part}))
        elif kind:
            events.append((f"{kind}.done", {**place, "arguments": item["arguments"], "name": item["name"]}))
        events.append(("output_item.done", {"output_index": at, "item": item}))
    events.append((status, {"response": final}))
    packets = []
    for number, (kind, fields) in enumerate(events):
        head = {"type": f"response.{kind}", "sequence_number": number}
        packets.append(
            f"event: response.{kind}\ndata: {json.dumps(head | fields if number_first else fields | head)}\n\n".encode()
        )
    return packets


def text_of(item):
    return (
        item.get("arguments")
        or item.get("input")
        or "".join(part.get("text", "") for part in item.get("content") or ())
    )


def assemble_response(result):
    """(reasoning, answer, calls, status), after checking types, numbers, indices and sums."""
    assert result.ended
    if result.body.startswith(b"{"):
        if "output" not in result.json:
            return "", "", [], "failed"
        final = result.json
        Response.model_validate(final)
    else:
        events, texts, done = result.events, [], []
        for number, event in enumerate(events):
            if "reasoning_part" not in event["type"]:  # older vLLM's own
                EVENT.validate_python(event)
            assert event["sequence_number"] == number
            if event["type"] == "response.output_item.added":
                assert event["output_index"] == len(texts)
                texts.append("")
            elif event["type"].endswith(".delta"):
                texts[event["output_index"]] += event["delta"]
            elif event["type"] == "response.output_item.done":
                done.append(text_of(event["item"]))
        final = events[-1]["response"]
        assert events[0]["type"] == "response.created"
        assert events[-1]["type"] == f"response.{final['status']}"
        assert final["id"] == events[0]["response"]["id"]
        assert [text_of(item) for item in final["output"]] == texts == done
    output = final["output"]
    assert len({item["id"] for item in output}) == len(output)
    reasoning, answer = ("".join(text_of(i) for i in output if i["type"] == kind) for kind in ("reasoning", "message"))
    return (
        reasoning,
        answer,
        [(i["name"], i["arguments"]) for i in output if i["type"] == "function_call"],
        final["status"],
    )


def ask(*scripts, streamed=True, request=None, **options):
    request = {"messages": None, "input": "Go.", "tools": [TIDES], "stream": streamed, **(request or {})}
    return run(*scripts, path=RESPONSES, request=request, **options)


def output_of(result):
    """The finished response's items, once it has been checked."""
    assemble_response(result)
    return (result.json if result.body.startswith(b"{") else result.events[-1]["response"])["output"]
