"""Reasoning that a client has dropped is restored."""

import json

import pytest

from harmony_sse import Settings
from harmony_sse.memory import stores
from tests.support.harness import CALL, THINK, Body, Server, call_delta, message, stream, tools
from tests.support.messages import MESSAGES, TIDES, message_in

USER = {"role": "user", "content": "Go."}
KEY = [(b"authorization", b"Bearer a")]
ARGUMENTS = '{"port": "Brest", "days": 1.0}'


def calling(reasoning="Think.", id="call_0", arguments=ARGUMENTS):
    return stream({"reasoning": reasoning}, call_delta(arguments, "tides", id=id), finish="tool_calls")


def step(id="call_0", arguments=ARGUMENTS, name="tides", **more):
    call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": None, "tool_calls": [call], **more},
        {"role": "tool", "tool_call_id": id, "content": "06:10"},
    ]


def ask(server, *messages, script=None, headers=KEY, **fields):
    server.upstream.scripts.append(script or stream("Hi"))
    return server.ask({"messages": list(messages), "tools": tools("tides"), **fields}, headers=headers)


def restored(server, field="reasoning_content"):
    return [entry.get(field) for entry in server.upstream.requests[-1]["messages"] if entry["role"] == "assistant"]


def after_a_call(script=None, owner=None, fields=None, **settings):
    server = Server(owner=owner, **{"memory": "local", **settings})
    ask(server, USER, script=script or calling(), **(fields or {}))
    return server


@pytest.mark.parametrize(("owner", "field"), [(None, "reasoning_content"), ("vllm", "reasoning")])
@pytest.mark.parametrize("arguments", [ARGUMENTS, '{"days":1,"port":"Brest"}'])
def test_remembered_reasoning_goes_where_the_engine_reads_it(owner, field, arguments):
    server = after_a_call(owner=owner)
    assert ask(server, USER, *step(arguments=arguments)).repairs == {"restored_reasoning"}
    assert restored(server, field) == ["Think."]


@pytest.mark.parametrize("settings", [{"memory": "off"}, {"mode": "observe"}])
def test_memory_is_off_by_default_and_while_observing(settings):
    server = after_a_call(**settings)
    ask(server, USER, *step())
    assert restored(server) == [None]
    assert Settings().memory == "off"


def test_what_the_client_has_sent_stays():
    server = after_a_call()
    assert not ask(server, USER, *step(reasoning_content="Mine.")).repairs
    assert restored(server) == ["Mine."]


def test_each_call_has_its_own_though_the_engine_reuses_its_ids():
    server = after_a_call()
    ask(server, USER, *step(), script=calling("Again."))
    ask(server, USER, *step(), *step())
    assert restored(server) == ["Think.", "Again."]


@pytest.mark.parametrize(
    ("history", "headers"),
    [
        ([USER, *step()], [(b"authorization", b"Bearer b")]),
        ([USER, *step()], []),
        ([{**USER, "content": "Stop."}, *step()], KEY),
        ([{"role": "system", "content": "Be brief."}, USER, *step()], KEY),
        ([USER, *step(id="call_1")], KEY),
        ([USER, *step(name="moon")], KEY),
        ([USER, *step(arguments="{}")], KEY),
    ],
)
def test_reasoning_belongs_to_one_key_one_history_and_one_call(history, headers):
    server = after_a_call()
    ask(server, *history, headers=headers)
    assert restored(server) == [None]


@pytest.mark.parametrize(
    ("script", "fields", "settings"),
    [
        (calling(), {"include_reasoning": False}, {}),
        (message("tool_calls", reasoning="Think.", **call_delta(ARGUMENTS, "tides")), {"stream": False}, {}),
        (
            stream(
                *({"reasoning": c} for c in "Think."), call_delta(ARGUMENTS[:5], "tides"), call_delta(ARGUMENTS[5:])
            ),
            {},
            {"tool_calls": "stream"},
        ),
    ],
)
def test_reasoning_is_remembered_however_the_turn_went_out(script, fields, settings):
    server = after_a_call(script, fields=fields, **settings)
    ask(server, USER, *step())
    assert restored(server) == ["Think."]


def test_reasoning_is_remembered_for_the_messages_api():
    server = Server(stream(THINK, CALL, '{"a": 1}'), stream("Hi"), owner=None, memory="local")
    request = {"max_tokens": 9, "tools": [TIDES], "messages": [USER]}
    use = message_in(server.ask(request, MESSAGES, [(b"x-api-key", b"a")]))["content"][-1]
    result = {"type": "tool_result", "tool_use_id": use["id"], "content": "06:10"}
    request["messages"] += [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    server.ask(request, MESSAGES, [(b"x-api-key", b"a")])
    assert restored(server) == ["Think."]


@pytest.mark.parametrize("said", ["reasoning_content is not supported", "the context length is exceeded"])
def test_an_upstream_that_refuses_it_gets_the_clients_own_request(said):
    server = after_a_call(Body(calling(), kind=b"text/event-stream"))
    server.upstream.scripts.append(Body({"error": {"message": said}}, 400))
    assert ask(server, USER, *step()).brief[1] == "Hi"
    assert "Think." not in json.dumps(server.upstream.requests[-1])


def test_an_entry_expires_a_while_after_its_last_use(monkeypatch):
    server, now = after_a_call(memory_seconds=100), stores.monotonic()
    for seconds, expected in [(90, "Think."), (180, "Think."), (290, None)]:
        monkeypatch.setattr(stores, "monotonic", lambda seconds=seconds: now + seconds)
        ask(server, USER, *step())
        assert restored(server) == [expected]


def test_the_oldest_make_room():
    server = Server(owner=None, memory="local", max_memory_bytes=3000)
    for id in "abc":
        ask(server, USER, script=calling(id * 1000, id))
    for id, expected in [("a", None), ("b", "b" * 1000), ("c", "c" * 1000)]:
        ask(server, USER, *step(id))
        assert restored(server) == [expected]


def test_one_that_is_too_large_is_not_kept_in_part(caplog):
    long = stream(*[{"reasoning": "a" * 90}] * 20, call_delta(ARGUMENTS, "tides"))
    server = after_a_call(long, max_entry_bytes=500)
    ask(server, USER, *step())
    assert restored(server) == [None]
    assert "over max_entry_bytes=500" in caplog.text


@pytest.mark.parametrize("value", ["disk", "http://:secret@127.0.0.1", "redis://:secret@127.0.0.1:port"])
def test_a_wrong_value_is_named_and_no_password_is_shown(value):
    with pytest.raises(ValueError, match="HARMONY_SSE_MEMORY") as raised:
        Settings(memory=value)
    assert "secret" not in str(raised.value) + repr(Settings(memory="redis://:secret@127.0.0.1"))
