"""The relay, in front of an upstream that speaks HTTP by hand, so that it can hang up when real ones do."""

import asyncio
import gc
import weakref

from harmony_sse.proxy.relay import Relay
from harmony_sse.upstream.calls import fetch, local_scope
from tests.support.harness import CHAT

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}"
STREAM = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
ENDLESS = STREAM + b"5\r\n: a\n\n\r\n"
HANG_UP = b""


def relayed(answers, use, **options):
    """Runs `use(relay)`. Returns its result, and the number of the connection on which each request came."""
    seen, connections = [], []

    async def serve(reader, writer):
        connections.append(writer)
        number = len(connections)
        while not reader.at_eof() and answers:
            try:
                await reader.readuntil(b"\r\n\r\n{}")
            except asyncio.IncompleteReadError:
                break
            seen.append(number)
            answer = answers.pop(0)
            if isinstance(answer, float):
                await asyncio.sleep(answer)
                break
            writer.write(answer)
            if answer == ENDLESS:
                await reader.read()
            if answer != OK:
                break
        writer.close()

    async def main():
        async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
            relay = Relay(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", 5, 5, **options)
            try:
                return await use(relay), seen
            finally:
                await relay.close()

    return asyncio.run(main())


def asking(times, path=CHAT):
    async def ask(relay):
        return [(await fetch(relay, local_scope("POST", path, []), b"{}", 1000))[0] for _ in range(times)]

    return ask


def test_requests_for_a_model_share_a_connection():
    assert relayed([OK] * 3, asking(3)) == ([200] * 3, [1, 1, 1])


def test_a_request_that_finds_its_connection_dead_is_sent_again_on_a_new_one():
    assert relayed([OK, HANG_UP, OK], asking(2)) == ([200, 200], [1, 1, 2])


def test_a_request_is_sent_again_only_once_and_never_after_a_new_connection():
    assert relayed([OK, HANG_UP, HANG_UP, HANG_UP, OK], asking(3)) == ([200, 502, 502], [1, 1, 2, 3])


def test_a_request_is_not_sent_again_where_the_upstream_has_had_time_to_work_on_it():
    assert relayed([OK, 1.2, OK], asking(2)) == ([200, 502], [1, 1])


def test_a_request_is_not_sent_again_where_the_upstream_had_begun_to_answer():
    assert relayed([OK, b"HTTP/1.1 200 OK\r\ncontent-ty", OK], asking(2)) == ([200, 502], [1, 1])


def test_a_request_that_the_upstream_may_store_gets_a_new_connection():
    assert relayed([OK] * 2, asking(2, "/v1/responses")) == ([200] * 2, [1, 2])


def test_observe_mode_never_sends_a_request_twice():
    assert relayed([OK] * 2, asking(2), transparent=True) == ([200] * 2, [1, 2])


def test_a_slow_client_gets_all_that_came_before_the_upstream_died():
    async def read_slowly(relay):
        parts, inbox = [], [{"type": "http.request", "body": b"{}"}]

        async def receive():
            return inbox.pop() if inbox else await asyncio.Future()

        async def send(message):
            await asyncio.sleep(0.1)
            parts.append(message.get("body", b""))

        await relay(local_scope("POST", CHAT, []), receive, send)
        return b"".join(parts)

    body, _ = relayed([STREAM + b"9\r\ndata: 1\n\n\r\n" * 50], read_slowly)
    assert body.count(b"data: 1\n\n") == 50
    assert b"closed the connection" in body


def test_nothing_is_kept_of_a_request_whose_client_has_left():
    async def leave(relay):
        inbox, has_text = [{"type": "http.request", "body": b"{}"}], asyncio.Event()

        async def receive():
            if inbox:
                return inbox.pop()
            await has_text.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            if message.get("body"):
                has_text.set()

        await relay(local_scope("POST", CHAT, []), receive, send)
        return weakref.ref(send)

    send, _ = relayed([ENDLESS], leave)
    gc.collect()
    assert send() is None
