"""Plays each before and after in the docs."""

import json
import re

import pytest

from harmony_sse import Repair
from tests.support import messages
from tests.support.harness import CHAT, RESPONSES, Server, call_delta, error_event, stream, tools
from tests.support.servers import ROOT
from tests.support.tapped import completion, tapped, with_prompt

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [text for page in PAGES for text in re.findall(r"(?ms)^```text\n(.*?)^```", page.read_text()) if "→" in text]
NAMED = re.findall(r"(?ms)^`(\w+)`: .*?^```text\n(.*?)^```", (ROOT / "docs/repairs.md").read_text())
USER = {"role": "user", "content": "Go."}


def spelled_out(text):
    """`(words)*N` stands for the words N times."""
    return re.sub(r"\(([^()]*)\)\*(\d+)", lambda found: found[1] * int(found[2]), text)


def first_turn(before):
    if "ids" in before:
        return tapped(before["ids"])
    deltas = [{key: piece} for key in ("reasoning", "content") for piece in before.get(key, "").split("¦") if piece]
    deltas += [json.loads(before["delta"])] if "delta" in before else []
    deltas += [call_delta(*before["call"].split(" ", 1)[::-1])] if "call" in before else []
    if "error" in before:
        return [*stream(*deltas, finish=None), error_event(before["error"])]
    finish = before.get("finish", "stop")
    return stream(*deltas or ["Hi"], finish=None if finish == "none" else finish)


def request_of(before):
    if "responses" in before:
        return RESPONSES, {"messages": None, "input": "Go.", "store": False, **json.loads(before["responses"])}
    if "messages" in before:
        return messages.MESSAGES, {"max_tokens": 99, "tools": [messages.TIDES], **json.loads(before["messages"])}
    request = {} if "tools" in before else {"tools": tools("tides")}
    if "history" in before:
        request["messages"] = [{"role": "assistant", "content": before["history"]}]
    if "effort" in before:
        request["reasoning_effort"] = before["effort"]
    return CHAT, request | json.loads(before.get("request", "{}"))


def after_an_earlier_call(server, wrote, request):
    server.upstream.scripts.insert(0, stream(wrote))
    calls = server.ask(request).events[-2]["choices"][0]["delta"]["tool_calls"]
    return request | {"messages": [USER, {"role": "assistant", "tool_calls": calls}]}


def check(result, path, after):
    sent = result.upstream.requests[-1]
    if "history" in after:
        assert sent["messages"][0]["content"].strip() == after["history"]
    elif "effort" in after:
        assert sent["reasoning_effort"] == after["effort"]
    elif "restored" in after:
        assert sent["messages"][1]["reasoning_content"] == after["restored"]
    elif "sent" in after:
        assert all(sent.get(key) == value for key, value in json.loads(after["sent"]).items())
    else:
        reasoning, content, calls, ending = result.brief if path == CHAT else messages.brief(result)
        calls = [f"{name} {text if path == CHAT else json.dumps(text)}" for name, text in calls]
        assert reasoning.replace("\n", "⏎") == after.get("reasoning", "")
        assert content == after.get("content", "")
        assert calls == ([after["call"]] if "call" in after else [])
        assert ending.replace("_use", "_calls") == after.get("finish", "tool_calls" if calls else "stop")


def play(example):
    """Runs an example in the notation of docs/repairs.md, and checks what follows its arrow."""
    parts = spelled_out(example).split("→")
    before, after = (dict(line.split(None, 1) for line in part.strip().splitlines()) for part in parts)
    second = completion(before["resumed"], False) if "resumed" in before else stream(before.get("retried", "Hi"))
    settings = json.loads(before.get("settings", "{}")) | ({"memory": "local"} if "earlier" in before else {})
    owner = "vllm" if {"ids", "resumed", "responses"} & set(before) else None
    first = with_prompt(first_turn(before)) if "resumed" in before else first_turn(before)
    server = Server(first, second, owner=owner, **settings)
    path, request = request_of(before)
    if "earlier" in before:
        request = after_an_earlier_call(server, before["earlier"], request)
    result = server.ask(request, path)
    check(result, path, after)
    return result


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_before_and_after(example):
    assert play(example).ended


def test_each_repair_is_shown_by_an_example_that_causes_it():
    assert sorted(name for name, example in NAMED if name in play(example).repairs) == sorted(Repair)
